"""Describe Gemma 4's two kinds of vision encoder, and name their tensors."""

from typing import Any

from converters.config import Config
from converters.families.family import MAX_BLOCKS
from converters.families.gemma import GELU
from converters.families.llama import MAX_WIDTH
from quantizers.model.gemma4_vision import LIMITS, ROPE_BASE, Gemma4Encoder, Gemma4UnifiedEncoder
from quantizers.model.vision import COLOURS, VisionEncoder

_LAYER = "encoder.layers.{}."
_MATRICES = {role: f"{_LAYER}self_attn.{role}_proj" for role in "qkvo"}
_MATRICES |= {role: f"{_LAYER}mlp.{role}_proj" for role in ("gate", "up", "down")}
# These are the ends of the tensors' names, by role.
NAMES = {
    "patch": "patch_embedder.input_proj.weight",
    "position_embedding": "patch_embedder.position_embedding_table",
    **{role: f"{module}.linear.weight" for role, module in _MATRICES.items()},
    **{
        f"{role}_{each}": f"{module}.{each}"
        for role, module in _MATRICES.items()
        for each in LIMITS
    },
    **{role: f"{_LAYER}self_attn.{role}.weight" for role in ("q_norm", "k_norm")},
    "attn_norm": f"{_LAYER}input_layernorm.weight",
    "attn_post_norm": f"{_LAYER}post_attention_layernorm.weight",
    "ffn_norm": f"{_LAYER}pre_feedforward_layernorm.weight",
    "ffn_post_norm": f"{_LAYER}post_feedforward_layernorm.weight",
    "std_shift": "std_bias",
    "std_scale": "std_scale",
    "input_projection": "embedding_projection.weight",
}
_UNIFIED_MODULES = {"patch_norm": "patch_ln1", "patch": "patch_dense"}
_UNIFIED_MODULES |= {"patch_post_norm": "patch_ln2", "position_norm": "pos_norm"}
UNIFIED_NAMES = NAMES | {role: f"{module}.weight" for role, module in _UNIFIED_MODULES.items()}
UNIFIED_NAMES |= {f"{role}_bias": f"{module}.bias" for role, module in _UNIFIED_MODULES.items()}
UNIFIED_NAMES["position_embedding"] = "pos_embedding"


def describe(outer: Config, processor: Config, output: int) -> VisionEncoder:
    config, fields = _shared(outer, processor, output)
    hidden, heads = (
        config.count("hidden_size", 768, MAX_WIDTH),
        config.count("num_attention_heads", 12),
    )
    config.require(hidden_activation=GELU, num_key_value_heads=heads)
    if heads * config.count("head_dim", 64) != hidden or hidden % (4 * heads):
        raise config.error("the vision encoder's width does not divide among its heads")
    if rope := config.section("rope_parameters"):
        rope.require(rope_type="default", rope_theta=ROPE_BASE)
    encoder = Gemma4Encoder(
        **fields,
        hidden=hidden,
        intermediate=config.count("intermediate_size", 3072, MAX_WIDTH),
        blocks=config.count("num_hidden_layers", 16, MAX_BLOCKS),
        heads=heads,
        positions=config.count("position_embedding_size", 10240),
        clipped=config.flag("use_clipped_linears", False),
        standardized=config.flag("standardize", False),
    )
    return _checked(config, encoder, encoder.patch_size)


def describe_unified(outer: Config, processor: Config, output: int) -> VisionEncoder:
    config, fields = _shared(outer, processor, output)
    fields |= {"intermediate": 0, "blocks": 0, "heads": 0, "clipped": False, "standardized": False}
    hidden, positions = config.count("mm_embed_dim", 3840), config.count("mm_posemb_size", 1120)
    encoder = Gemma4UnifiedEncoder(**fields, hidden=hidden, positions=positions)
    return _checked(config, encoder, encoder.merge * encoder.patch_size)


def _shared(outer: Config, processor: Config, output: int) -> tuple[Config, dict[str, Any]]:
    if not (config := outer.section("vision_config")):
        raise outer.error("vision_config is missing")
    processor.require(do_rescale=True, image_mean=[0] * COLOURS, image_std=[1] * COLOURS)
    return config, {
        "epsilon": config.number("rms_norm_eps", 1e-6),
        "image_size": 224,  # libmtmd requires the key, but does not use it
        "patch_size": config.count("patch_size", 16, 64),
        "merge": config.count("pooling_kernel_size", 3, 4),
        "output": output,
        "mean": (0.0,) * COLOURS,
        "std": (1.0,) * COLOURS,
    }


def _checked(config: Config, encoder: Gemma4Encoder, pixels_per_position: int) -> VisionEncoder:
    if max(encoder.input_size) > encoder.positions * pixels_per_position:
        raise config.error("the vision encoder has too few positions for an image")
    return encoder


def saved_names(encoder: Gemma4Encoder) -> dict[str, str]:
    names = UNIFIED_NAMES if isinstance(encoder, Gemma4UnifiedEncoder) else NAMES
    parts = ((name, *name.rpartition(".")) for name in encoder.shapes())
    return {names[role].format(block): name for name, block, _, role in parts}
