"""This describes Llama 2 and 3, and has the helpers for the families that derive from them."""

from collections.abc import Sequence
from typing import Any

from converters.config import MAX_COUNT, Config
from converters.families.family import MAX_BLOCKS, Family, size_defaults
from converters.families.rope import read_rope
from quantizers.model.decoder import Decoder, map_layers, with_layers
from quantizers.model.layers import MLP, Attention, MoE

MAX_WIDTH = 1 << 17
MAX_EXPERTS = 1024
MOE_KEYS = ("num_experts", "num_local_experts", "num_experts_per_tok")
SLIDING, FULL = "sliding_attention", "full_attention"


def describe_base(config: Config) -> Decoder:
    """Describe a Llama with no biases, which most families start from."""
    activation = "relu" if config.values.get("hidden_act") == "relu" else "silu"
    config.require(hidden_act=activation)
    hidden = config.count("hidden_size", maximum=MAX_WIDTH)
    heads = config.count("num_attention_heads")
    head_size = config.count("head_dim", hidden // heads, MAX_WIDTH)
    context = config.count("max_position_embeddings")
    epsilon = config.number("rms_norm_eps")
    attention = Attention(
        hidden=hidden,
        epsilon=epsilon,
        heads=heads,
        kv_heads=config.count("num_key_value_heads", heads),
        head_size=head_size,
        rope=read_rope(config, head_size, context),
    )
    intermediate = config.count("intermediate_size")
    mlp = MLP(hidden=hidden, epsilon=epsilon, intermediate=intermediate, activation=activation)
    if attention.rope.yarn:  # users add YaRN to a config, and leave its context length unchanged
        factor, original = attention.rope.yarn
        context = max(context, min(int(factor * original), MAX_COUNT))
    blocks = ((attention, mlp),) * config.count("num_hidden_layers", maximum=MAX_BLOCKS)
    tied = config.flag("tie_word_embeddings", False)
    return Decoder(config.count("vocab_size"), context, blocks, tied)


def describe(config: Config) -> Decoder:
    bias = config.flag("attention_bias", False)
    decoder = with_layers(describe_base(config), Attention, qkv_bias=bias, o_bias=bias)
    return with_layers(decoder, MLP, ffn_bias=config.flag("mlp_bias", False))


def sliding_blocks(config: Config, default: Sequence[object]) -> list[bool]:
    """Return whether each block has a sliding window. `layer_types` overrides the default."""
    types = [SLIDING if slides else FULL for slides in default]
    return [each == SLIDING for each in config.per_block("layer_types", (SLIDING, FULL), types)]


def with_window(decoder: Decoder, config: Config, where: Sequence[bool] = ()) -> Decoder:
    """Apply `sliding_window` in the blocks for which `where` is true, or by default in all."""
    window = config.count("sliding_window", decoder.context)
    if window >= decoder.context:
        return decoder
    return with_layers(decoder, Attention, where or [True] * len(decoder.blocks), window=window)


def with_experts(decoder: Decoder, config: Config, **changes: Any) -> Decoder:
    """Turn every MLP into a mixture of experts. `changes` are further fields of `MoE`."""
    key = "num_experts" if config.has("num_experts") else "num_local_experts"
    count = config.count(key, maximum=MAX_EXPERTS)
    changes |= {"num_experts": count, "top_k": config.count("num_experts_per_tok", maximum=count)}
    return map_layers(decoder, MLP, lambda mlp: MoE(**vars(mlp) | changes))


def layer_tensors(**modules: str) -> dict[str, tuple[str, ...]]:
    """Return entries of `Family.tensors`, given each role's module within a block.

    Every module gets an entry for its bias too, which is unused where the model has none.
    """
    return {
        f"model.layers.{{}}.{module}.{parameter}": (role + suffix,)
        for role, module in modules.items()
        for parameter, suffix in (("weight", ""), ("bias", "_bias"))
    }


def moe_tensors(
    module: str, gate: str, up: str, down: str, router: str = "gate"
) -> dict[str, tuple[str, ...]]:
    """Return `Family.tensors` for a model of experts, given the names of its modules."""
    expert = module + ".experts.{}."
    experts = layer_tensors(gate=expert + gate, up=expert + up, down=expert + down)
    return ATTENTION_TENSORS | layer_tensors(router=f"{module}.{router}") | experts


SHARED_TENSORS = {
    "model.embed_tokens.weight": ("embedding",),
    **layer_tensors(attn_norm="input_layernorm", o="self_attn.o_proj"),
    **layer_tensors(ffn_norm="post_attention_layernorm"),
    "model.norm.weight": ("final_norm",),
    "lm_head.weight": ("head",),
}
ATTENTION_TENSORS = {
    **SHARED_TENSORS,
    **layer_tensors(q="self_attn.q_proj", k="self_attn.k_proj", v="self_attn.v_proj"),
    **layer_tensors(q_norm="self_attn.q_norm", k_norm="self_attn.k_norm"),
}
_DOWN = layer_tensors(down="mlp.down_proj")
FUSED_MLP_TENSORS = {"model.layers.{}.mlp.gate_up_proj.weight": ("gate", "up")} | _DOWN
TENSORS = ATTENTION_TENSORS | layer_tensors(gate="mlp.gate_proj", up="mlp.up_proj") | _DOWN

LLAMA = Family(
    name="llama",
    model_type="llama",
    describe=describe,
    tensors=TENSORS,
    hf_class="Llama",
    defaults=size_defaults(32000, 4096, 11008, 32, 32, 2048, 1e-6),
    stop_tokens=("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "</s>"),
)
