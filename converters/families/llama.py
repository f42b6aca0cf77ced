"""Llama 2 and 3, and the models laid out like them."""

from converters.checkpoint.config import Config
from converters.families.family import Family
from converters.families.rope import read_rope
from quantizers.decoder import Decoder

WIDEST = 1 << 17


def describe(config: Config) -> Decoder:
    relu = config.values.get("hidden_act") == "relu"
    config.require(hidden_act="relu" if relu else "silu", attention_bias=False, mlp_bias=False)
    hidden = config.count("hidden_size", most=WIDEST)
    heads = config.count("num_attention_heads")
    head_size = config.count("head_dim", hidden // heads, WIDEST)
    context = config.count("max_position_embeddings")
    return Decoder(
        vocab=config.count("vocab_size"),
        hidden=hidden,
        ffn=config.count("intermediate_size"),
        blocks=config.count("num_hidden_layers"),
        heads=heads,
        kv_heads=config.count("num_key_value_heads", heads),
        head_size=head_size,
        context=context,
        epsilon=config.number("rms_norm_eps"),
        rope=read_rope(config, head_size, context),
        tied=config.flag("tie_word_embeddings", False),
        relu=relu,
    )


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
