"""Gemma 4 has Gemma 3's four norms, as plain weights, and wider heads in its global blocks.

The small models add per-layer embeddings, and their last blocks reuse earlier keys and values. One
model has experts.
"""

from dataclasses import replace
from typing import Any

from converters.config import Config
from converters.families import gemma, llama
from converters.families.family import Family, size_defaults
from converters.families.rope import read_rope
from quantizers.model.decoder import Block, Decoder
from quantizers.model.layers import MLP, MLP_ROLES, Attention, per_layer_input
from quantizers.model.layers.parallel_moe import ParallelMoE, SharedExpert
from quantizers.model.layers.per_layer_input import PerLayerInput

PERIOD = 6
ROPES = {
    llama.SLIDING: {"rope_theta": 1e4},
    llama.FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}
DEFAULTS = {"head_dim": 256, "sliding_window": 512, "hidden_size_per_layer_input": 256}
DEFAULTS |= {"tie_word_embeddings": True}


def describe(config: Config) -> Decoder:
    config = config.with_defaults(**DEFAULTS)
    config.require(hidden_activation=gemma.GELU, attention_bias=False)
    if config.values.get("use_bidirectional_attention") != "vision":
        config.require(use_bidirectional_attention=False)
    plain = {**config.values, "hidden_act": None, "rope_parameters": None, "rope_scaling": None}
    decoder = llama.describe_base(replace(config, values=plain))
    count = len(decoder.blocks)
    local = llama.sliding_blocks(config, [(i + 1) % PERIOD for i in range(count)])
    local[-1] = False  # as transformers makes it
    own = count - config.count_or_zero("num_kv_shared_layers", maximum=count - 1)
    if not set(local[own:]) <= set(local[:own]):
        raise config.error("a block shares keys and values that no earlier block of its kind has")

    def block(index: int) -> Block:
        attention, mlp = decoder.blocks[index]
        assert isinstance(attention, Attention) and isinstance(mlp, MLP)
        attention = _attention(config, attention, index, local[index], decoder.context)
        last_of_kind = index < own and local[index] not in local[index + 1 : own]
        if index >= own:
            attention = replace(attention, reuses_kv=True, k_eq_v=False, v_norm=False)
        elif last_of_kind and local[index] in local[own:]:
            attention = replace(attention, shares_kv=True)
        factor = 2 if index >= own and config.flag("use_double_wide_mlp", False) else 1
        mlp = replace(mlp, intermediate=factor * mlp.intermediate, activation=gemma.GELU)
        layers = [attention, *_feed_forward(config, mlp), *_per_layer_input(config, decoder)]
        *others, last = (replace(layer, post_norm=True) for layer in layers)
        return *others, replace(last, output_scale=True)

    cap = gemma.soft_cap(config, "final_logit_softcapping")
    blocks = tuple(map(block, range(count)))
    return replace(decoder, blocks=blocks, embedding_scale=decoder.hidden**0.5, logit_cap=cap)


def describe_unified(config: Config) -> Decoder:
    """Describe the 12B, whose class has neither experts nor per-layer embeddings."""
    unread = dict.fromkeys(("hidden_size_per_layer_input", "enable_moe_block"))
    return describe(Config(config.origin, {"sliding_window": 1024, **config.values, **unread}))


def _attention(config: Config, base: Attention, index: int, local: bool, context: int) -> Attention:
    k_eq_v = config.flag("attention_k_eq_v", False) and not local
    head_size, kv_heads = base.head_size, base.kv_heads
    if by_block := config.section("per_layer_config"):  # newer releases of transformers save this
        keys = (key for key in by_block.values if key.lstrip("0") == str(index).lstrip("0"))
        own = by_block.section(next(keys, "")) or replace(config, values={})
        if others := own.values.keys() - {"head_dim", "num_key_value_heads"}:
            raise config.error(f"per_layer_config sets {min(others):.60}, which is not supported")
        head_size = own.count("head_dim", head_size, llama.MAX_WIDTH)
        kv_heads = own.count("num_key_value_heads", kv_heads)
    elif not local:
        head_size = config.count("global_head_dim", 512, llama.MAX_WIDTH)
        kv_heads = config.count("num_global_key_value_heads", kv_heads) if k_eq_v else kv_heads
    ropes = config.section("rope_parameters") or replace(config, values=ROPES)
    if not (rope := ropes.section(kind := llama.SLIDING if local else llama.FULL)):
        raise config.error(f"rope_parameters has no {kind}")
    return replace(
        base,
        head_size=head_size,
        kv_heads=kv_heads,
        rope=read_rope(Config(config.origin, {"rope_parameters": rope.values}), head_size, context),
        window=min(config.count("sliding_window"), context) if local else None,
        attention_scale=1.0,
        qk_norm=True,
        v_norm=True,
        k_eq_v=k_eq_v,
    )


def _feed_forward(config: Config, mlp: MLP) -> Block:
    if not config.flag("enable_moe_block", False):
        return (mlp,)
    count = config.count("num_experts", maximum=llama.MAX_EXPERTS)
    routed: dict[str, Any] = vars(mlp) | {"intermediate": config.count("moe_intermediate_size")}
    return (
        SharedExpert(hidden=mlp.hidden, epsilon=mlp.epsilon, intermediate=mlp.intermediate),
        ParallelMoE(**routed, num_experts=count, top_k=config.count("top_k_experts", None, count)),
    )


def _per_layer_input(config: Config, decoder: Decoder) -> Block:
    if not (width := config.count_or_zero("hidden_size_per_layer_input", llama.MAX_WIDTH)):
        return ()
    if config.count("vocab_size_per_layer_input", 262144) != decoder.vocab:
        raise config.error("vocab_size_per_layer_input differs from vocab_size")
    hidden, epsilon = decoder.hidden, decoder.epsilon
    return (PerLayerInput(hidden=hidden, epsilon=epsilon, vocab=decoder.vocab, width=width),)


def _exported_keys(decoder: Decoder) -> dict[str, Any]:
    """State the blocks' differences in the keys that every release of transformers reads."""
    layers, full = decoder.layers(Attention), decoder.global_attention
    local = next((layer for layer in layers if layer.window), full)
    return {
        "head_dim": local.head_size,
        "global_head_dim": full.head_size,
        "num_key_value_heads": local.kv_heads,
        "num_global_key_value_heads": full.kv_heads,
        "attention_k_eq_v": full.k_eq_v,
        "layer_types": [llama.SLIDING if layer.window else llama.FULL for layer in layers],
        "sliding_window": local.window or decoder.context,
        "hidden_size_per_layer_input": 0,
    }


_BLOCK_TENSORS = {
    "model.layers.{}.layer_scalar": ("output_scale",),
    "model.embed_tokens_per_layer.weight": (per_layer_input.TABLE,),
    "model.per_layer_model_projection.weight": (per_layer_input.PROJECTION,),
    "model.per_layer_projection_norm.weight": (per_layer_input.NORM_WEIGHT,),
    **llama.layer_tensors(per_layer_gate="per_layer_input_gate"),
    **llama.layer_tensors(per_layer_out="per_layer_projection"),
    **llama.layer_tensors(per_layer_post_norm="post_per_layer_input_norm"),
}
GEMMA4 = Family(
    name="gemma4",
    model_type="gemma4_text",
    describe=describe,
    tensors={**gemma.GEMMA3.tensors, **_BLOCK_TENSORS},
    hf_class="Gemma4",
    defaults=size_defaults(262144, 2304, 9216, 30, 8, 131072, 1e-6, num_key_value_heads=4),
    own_keys=("rope_parameters", "final_logit_softcapping"),
    exported_keys=_exported_keys,
    stop_tokens=("<eos>", "<turn|>", "<|tool_response>"),
    prefix=("<bos>",),  # llama.cpp adds it whatever a file says
    chat_only=True,
)
GEMMA4_UNIFIED = replace(
    GEMMA4,
    name="gemma4-unified",
    model_type="gemma4_unified_text",
    describe=describe_unified,
    plain_type=GEMMA4.model_type,
    defaults={**GEMMA4.defaults, "max_position_embeddings": 262144},
)
_MOE_MODULES = {
    **{f"shared_{role}": f"mlp.{role}_proj" for role in MLP_ROLES},
    **{role: f"experts.{{}}.{role}_proj" for role in MLP_ROLES},
    "shared_norm": "pre_feedforward_layernorm",
    "shared_post_norm": "post_feedforward_layernorm_1",
    "ffn_norm": "pre_feedforward_layernorm_2",
    "ffn_post_norm": "post_feedforward_layernorm_2",
    "sum_norm": "post_feedforward_layernorm",
    "router": "router.proj",
}
GEMMA4_MOE = replace(
    GEMMA4,
    name="gemma4-moe",
    tensors={
        **GEMMA4.tensors,
        **llama.layer_tensors(**_MOE_MODULES),
        "model.layers.{}.router.scale": ("router_scale",),
        "model.layers.{}.router.per_expert_scale": ("expert_scale",),
    },
)
