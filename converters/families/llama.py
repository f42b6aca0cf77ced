"""Llama 2 and 3, and the models laid out like them."""

from converters.config import Config
from converters.families.family import MOST_BLOCKS, Family
from converters.families.rope import read_rope
from quantizers.model.description import BlockSpec, Decoder

WIDEST = 1 << 17


def describe(config: Config) -> Decoder:
    activation = "relu" if config.values.get("hidden_act") == "relu" else "silu"
    config.require(hidden_act=activation, attention_bias=False, mlp_bias=False)
    hidden = config.count("hidden_size", most=WIDEST)
    heads = config.count("num_attention_heads")
    head_size = config.count("head_dim", hidden // heads, WIDEST)
    context = config.count("max_position_embeddings")
    spec = BlockSpec(
        hidden=hidden,
        epsilon=config.number("rms_norm_eps"),
        heads=heads,
        kv_heads=config.count("num_key_value_heads", heads),
        head_size=head_size,
        rope=read_rope(config, head_size, context),
        ffn=config.count("intermediate_size"),
        activation=activation,
    )
    blocks = (spec,) * config.count("num_hidden_layers", most=MOST_BLOCKS)
    tied = config.flag("tie_word_embeddings", False)
    return Decoder(config.count("vocab_size"), context, blocks, tied)


SHARED_TENSORS = {
    "model.embed_tokens.weight": ("embedding",),
    "model.layers.{}.input_layernorm.weight": ("attn_norm",),
    "model.layers.{}.self_attn.o_proj.weight": ("o",),
    "model.layers.{}.post_attention_layernorm.weight": ("ffn_norm",),
    "model.layers.{}.mlp.down_proj.weight": ("down",),
    "model.norm.weight": ("final_norm",),
    "lm_head.weight": ("head",),
}

LLAMA = Family(
    name="llama",
    model_type="llama",
    describe=describe,
    tensors={
        **SHARED_TENSORS,
        "model.layers.{}.self_attn.q_proj.weight": ("q",),
        "model.layers.{}.self_attn.k_proj.weight": ("k",),
        "model.layers.{}.self_attn.v_proj.weight": ("v",),
        "model.layers.{}.mlp.gate_proj.weight": ("gate",),
        "model.layers.{}.mlp.up_proj.weight": ("up",),
    },
    architecture="llama",
    stop_tokens=("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "</s>"),
)
