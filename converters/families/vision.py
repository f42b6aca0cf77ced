"""Describe the vision encoders of multimodal models, and name their tensors."""

from math import isqrt
from typing import Any

from converters.config import Config
from converters.families import gemma4_vision
from converters.families.family import MAX_BLOCKS
from converters.families.llama import MAX_WIDTH
from quantizers.model.gemma4_vision import Gemma4Encoder
from quantizers.model.vision import (
    COLOURS,
    Gemma3Encoder,
    Idefics3Encoder,
    Qwen3VLEncoder,
    VisionEncoder,
)

MAX_IMAGE_SIZE, MAX_PATCHES, MAX_TILES = 4096, 1 << 14, 16
# All the published models of these kinds have this mean and deviation for each colour.
USUAL_NORMALIZATION = (0.5,) * COLOURS
SIGLIP_DEFAULTS = {"hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 12}
SIGLIP_DEFAULTS |= {"num_attention_heads": 12, "image_size": 224, "patch_size": 16}
# These are the ends of the modules' names, by role. Their prefixes vary with transformers' version.
SIGLIP_MODULES = {
    "patch": "embeddings.patch_embedding",
    "position_embedding": "embeddings.position_embedding",
    "attn_norm": "encoder.layers.{}.layer_norm1",
    **{role: f"encoder.layers.{{}}.self_attn.{role}_proj" for role in "qkv"},
    "o": "encoder.layers.{}.self_attn.out_proj",
    "ffn_norm": "encoder.layers.{}.layer_norm2",
    "up": "encoder.layers.{}.mlp.fc1",
    "down": "encoder.layers.{}.mlp.fc2",
    "final_norm": "post_layernorm",
    "projection": "modality_projection.proj",
    "pooled_norm": "mm_soft_emb_norm",
    "transposed_projection": "mm_input_projection",
}
QWEN_MODULES = {
    "patch": "patch_embed.proj",
    "position_embedding": "pos_embed",
    "attn_norm": "blocks.{}.norm1",
    "qkv": "blocks.{}.attn.qkv",
    "o": "blocks.{}.attn.proj",
    "ffn_norm": "blocks.{}.norm2",
    "up": "blocks.{}.mlp.linear_fc1",
    "down": "blocks.{}.mlp.linear_fc2",
    "final_norm": "merger.norm",
}
MERGER_MODULES = {"merger_norm": "norm", "merger_up": "linear_fc1", "merger_down": "linear_fc2"}


def describe_idefics3(outer: Config, processor: Config, output: int) -> VisionEncoder:
    config = _section(outer).with_defaults(hidden_size=1152, num_attention_heads=16, patch_size=32)
    size = config.count("image_size", 224, MAX_IMAGE_SIZE)
    limits = processor.section("size") or config.section("size") or Config(outer.origin, {})
    tiles, rest = divmod(limits.count("longest_edge", 4 * size, MAX_TILES * size), size)
    if rest:
        raise limits.error("size.longest_edge is no multiple of the vision encoder's image_size")
    merge = outer.count("scale_factor", 2)
    return _checked(
        config, Idefics3Encoder(**_fields(config, processor, merge, output), tiles=tiles)
    )


def describe_gemma3(outer: Config, processor: Config, output: int) -> VisionEncoder:
    config = _section(outer).with_defaults(**SIGLIP_DEFAULTS)
    patches = config.count("image_size") // config.count("patch_size")
    merge = patches // isqrt(outer.count("mm_tokens_per_image", 256))
    return _checked(config, Gemma3Encoder(**_fields(config, processor, merge, output)))


def describe_qwen3_vl(outer: Config, processor: Config, output: int) -> VisionEncoder:
    config = _section(outer).with_defaults(hidden_size=1152, intermediate_size=4304)
    config.require(spatial_merge_size=2, temporal_patch_size=Qwen3VLEncoder.frames)
    blocks, patch_size = config.count("depth", 27, MAX_BLOCKS), config.count("patch_size", 16, 64)
    # Qwen3.5's configs have the key too, but its class does not read it.
    key, reads = "deepstack_visual_indexes", outer.text("model_type", "") == "qwen3_vl"
    deepstack = config.values.get(key, [8, 16, 24]) if reads else []
    if deepstack != [i for i in range(blocks) if isinstance(deepstack, list) and i in deepstack]:
        raise config.error(f"{key} must list blocks of the vision encoder, in order")
    keys = {"num_hidden_layers": blocks, "num_attention_heads": config.count("num_heads", 16)}
    keys["image_size"] = isqrt(config.count("num_position_embeddings", 2304)) * patch_size
    config = Config(config.origin, {**config.values, **keys, "layer_norm_eps": None})
    fields = _fields(config, processor, 2, output)
    return _checked(config, Qwen3VLEncoder(**fields, deepstack=tuple(map(int, deepstack))))


def _section(outer: Config) -> Config:
    if not (config := outer.section("vision_config")):
        raise outer.error("vision_config is missing")
    config.require(hidden_act="gelu_pytorch_tanh", num_channels=COLOURS, in_channels=COLOURS)
    return config


def _fields(config: Config, processor: Config, merge: int, output: int) -> dict[str, Any]:
    """Read what all encoders have, from SigLIP's keys and the image processor's."""
    config = config.with_defaults(**SIGLIP_DEFAULTS)
    processor.require(do_rescale=True, do_normalize=True)
    mean, std = (
        processor.numbers(key, COLOURS) if processor.has(key) else USUAL_NORMALIZATION
        for key in ("image_mean", "image_std")
    )
    return {
        "hidden": config.count("hidden_size", maximum=MAX_WIDTH),
        "intermediate": config.count("intermediate_size", maximum=MAX_WIDTH),
        "blocks": config.count("num_hidden_layers", maximum=MAX_BLOCKS),
        "heads": config.count("num_attention_heads"),
        "epsilon": config.number("layer_norm_eps", 1e-6),
        "image_size": config.count("image_size", maximum=MAX_IMAGE_SIZE),
        "patch_size": config.count("patch_size", maximum=MAX_IMAGE_SIZE),
        "merge": merge,
        "output": output,
        "mean": mean,
        "std": std,
    }


def _checked(config: Config, encoder: VisionEncoder) -> VisionEncoder:
    rotates = isinstance(encoder, Qwen3VLEncoder)
    if encoder.hidden % (encoder.heads * (4 if rotates else 1)):
        raise config.error("the vision encoder's width does not divide among its heads")
    if encoder.patches_per_side**2 > MAX_PATCHES:
        raise config.error(f"the vision encoder has more than {MAX_PATCHES:,} patches")
    sides = (side // encoder.patch_size for side in encoder.input_size)
    if not encoder.merge or any(not side or side % encoder.merge for side in sides):
        raise config.error("the vision encoder's patches do not divide among the image's tokens")
    return encoder


def saved_names(encoder: VisionEncoder) -> dict[str, str]:
    """Map the end of each tensor's name in a checkpoint to the encoder's name for it."""
    if isinstance(encoder, Gemma4Encoder):
        return gemma4_vision.saved_names(encoder)
    names = {}
    for name in encoder.shapes():
        block, _, role = name.removesuffix("_bias").rpartition(".")
        if not isinstance(encoder, Qwen3VLEncoder):
            module = SIGLIP_MODULES[role]
        elif role not in MERGER_MODULES:
            module = QWEN_MODULES[role]
        elif block:
            number = encoder.deepstack.index(int(block))
            module = f"deepstack_merger_list.{number}.{MERGER_MODULES[role]}"
        else:
            module = f"merger.{MERGER_MODULES[role]}"
        names[f"{module.format(block)}.{'bias' if name.endswith('_bias') else 'weight'}"] = name
    return names
