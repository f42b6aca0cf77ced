"""Write and read back an mmproj file, from which llama.cpp's libmtmd runs a vision encoder."""

from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import torch
from gguf import GGMLQuantizationType, GGUFWriter
from torch import Tensor

from converters.checkpoint.vision import Vision
from converters.export.tensors import as_float, raw_bytes
from converters.gguf import writer
from converters.gguf.blocks import FLOATS
from converters.gguf.reader import read_gguf
from converters.readback.header import HeaderField
from quantizers.model.forward import Weights
from quantizers.model.gemma4_vision import LIMITS, Gemma4Encoder, Gemma4UnifiedEncoder
from quantizers.model.vision import (
    COLOURS,
    Gemma3Encoder,
    Idefics3Encoder,
    Qwen3VLEncoder,
    VisionEncoder,
)

ARCHITECTURE = "clip"
PROJECTORS = {
    Idefics3Encoder: "idefics3",
    Gemma3Encoder: "gemma3",
    Qwen3VLEncoder: "qwen3vl_merger",
    Gemma4Encoder: "gemma4v",
    Gemma4UnifiedEncoder: "gemma4uv",
}
# These are libmtmd's names by role, first outside the blocks and then within one.
NAMES = {
    "patch": "v.patch_embd",
    "position_embedding": "v.position_embd",
    "final_norm": "v.post_ln",
    "projection": "mm.model.fc",
    "pooled_norm": "mm.soft_emb_norm",
    "transposed_projection": "mm.input_projection",
    "input_projection": "mm.input_projection",
    "patch_norm": "v.patch_norm.1",
    "patch_post_norm": "v.patch_norm.2",
    "position_norm": "v.patch_norm.3",
    "merger_up": "mm.0",
    "merger_down": "mm.2",
}
BLOCK_NAMES = {
    "attn_norm": "v.blk.{}.ln1",
    **{role: f"v.blk.{{}}.attn_{role}" for role in ("q", "k", "v", "qkv", "q_norm", "k_norm")},
    **{role: f"v.blk.{{}}.{role}" for role in ("attn_post_norm", "ffn_post_norm")},
    "o": "v.blk.{}.attn_out",
    "ffn_norm": "v.blk.{}.ln2",
    **{role: f"v.blk.{{}}.ffn_{role}" for role in ("gate", "up", "down")},
    "merger_norm": "v.deepstack.{}.norm",
    "merger_up": "v.deepstack.{}.fc1",
    "merger_down": "v.deepstack.{}.fc2",
}
WHOLE_NAMES = {"std_shift": "v.std_bias", "std_scale": "v.std_scale"}
# libmtmd transposes the first at run time, and adds the second to float32 activations.
FIXED_TYPES = {"transposed_projection": "F16", "position_embedding": "F32"}
PROJECTOR, SCALE_FACTOR = "clip.projector_type", "clip.vision.projector.scale_factor"
# Q8_0 changes a matrix by about 0.5%, and bfloat16 by less. A swapped one is off by over 100%.
MAX_ERROR = 0.03


class EncoderTensor(NamedTuple):
    name: str
    shape: tuple[int, ...]
    type_name: str
    values: Callable[[Weights], Tensor]


def unsupported(encoder: VisionEncoder) -> str | None:
    if encoder.intermediate == encoder.hidden and isinstance(
        encoder, Idefics3Encoder | Gemma3Encoder
    ):
        return "llama.cpp swaps the matrices of an encoder's MLP if they are square."
    return None


def write(path: Path, model_name: str, vision: Vision, preset: str) -> None:
    assert vision.encoder
    with closing(_declared(path, model_name, vision.encoder, preset)) as file:
        writer.write_header(file)
        for name, _, type_name, values in file_tensors(vision.encoder, preset):
            floats = as_float(name, values(vision.weight), FLOATS.get(type_name, torch.float32))
            if type_name in FLOATS:
                file.write_tensor_data(raw_bytes(floats))
            else:
                file.write_tensor_data(
                    gguf.quantize(floats.numpy(), GGMLQuantizationType[type_name])
                )


def file_bytes(model_name: str, encoder: VisionEncoder, preset: str) -> int:
    return writer.header_and_data_bytes(_declared(None, model_name, encoder, preset))


def differences(path: Path, vision: Vision) -> Iterator[str]:
    """Name each key and tensor in which any tool's mmproj file is not the source's encoder."""
    assert vision.encoder
    keys, stored = read_gguf(path)
    if isinstance(vision.encoder, Gemma3Encoder | Gemma4Encoder):
        keys.setdefault(SCALE_FACTOR, 4 if isinstance(vision.encoder, Gemma3Encoder) else 3)
    keys.setdefault(PROJECTOR, keys.get("clip.vision.projector_type"))  # beside an audio encoder
    for key, value in encoder_keys(vision.encoder).items():
        expected = torch.tensor(value).numpy() if isinstance(value, list) else value
        if not HeaderField(key, keys.get(key), expected).holds:
            yield f"{key} is {keys.get(key)!r:.60}, not {value!r:.60}"
    for name, shape, _, values in file_tensors(vision.encoder, "f16"):
        source = values(vision.weight).flatten()
        if not (raw := stored.get(name)) or raw.shape[-1] != shape[-1]:
            yield f"{name} is missing, or has another shape"
            continue
        actual = torch.tensor(gguf.dequantize(raw.rows, raw.dtype)).flatten()
        source, actual = source.double(), actual.double()
        if (
            actual.shape != source.shape
            or not (actual - source).norm() <= MAX_ERROR * source.norm()
        ):
            yield f"{name} is not the source's"


def encoder_keys(encoder: VisionEncoder) -> dict[str, Any]:
    vision: dict[str, Any] = {
        "projection_dim": encoder.output,
        "image_size": encoder.image_size,
        "patch_size": encoder.patch_size,
        "embedding_length": encoder.hidden,
        "feed_forward_length": encoder.intermediate,
        "block_count": encoder.blocks,
        "attention.head_count": encoder.heads,
        "attention.layer_norm_epsilon": encoder.epsilon,
        "image_mean": list(encoder.mean),
        "image_std": list(encoder.std),
    }
    keys = {"clip.has_vision_encoder": True, PROJECTOR: PROJECTORS[type(encoder)]}
    if isinstance(encoder, Idefics3Encoder):
        vision["preproc_image_size"] = encoder.tiles * encoder.image_size
    if isinstance(encoder, Qwen3VLEncoder):
        vision["spatial_merge_size"] = encoder.merge
        vision["is_deepstack_layers"] = [i in encoder.deepstack for i in range(encoder.blocks)]
    else:
        keys[SCALE_FACTOR] = encoder.merge
    return keys | {"clip.use_gelu": True} | {f"clip.vision.{k}": v for k, v in vision.items()}


def file_tensors(encoder: VisionEncoder, preset: str) -> Iterator[EncoderTensor]:
    kernel = (encoder.hidden, COLOURS, encoder.patch_size, encoder.patch_size)
    for name, shape in encoder.shapes().items():
        file_name, values = _file_name(name), partial(_values, encoder, name)
        if name == "patch" and not isinstance(encoder, Gemma4UnifiedEncoder):
            for frame in range(encoder.frames):  # libmtmd has a kernel for each frame
                part = partial(_frame_kernel, encoder, frame)
                yield EncoderTensor(
                    f"{file_name}.{frame}" if frame else file_name, kernel, "F32", part
                )
            continue
        if name == "position_embedding" and isinstance(encoder, Gemma4Encoder):
            shape = (2, encoder.positions, encoder.hidden)
        type_name = "F32" if len(shape) == 1 else "F16" if shape[1] % 32 else preset.upper()
        yield EncoderTensor(file_name, shape, FIXED_TYPES.get(name, type_name), values)


def _file_name(name: str) -> str:
    if name in WHOLE_NAMES:
        return WHOLE_NAMES[name]
    parameter = next((each for each in ("bias", *LIMITS) if name.endswith(f"_{each}")), "weight")
    block, _, role = name.removesuffix(f"_{parameter}").rpartition(".")
    return f"{BLOCK_NAMES[role].format(block) if block else NAMES[role]}.{parameter}"


def _values(encoder: VisionEncoder, name: str, weights: Weights) -> Tensor:
    """Return a tensor in libmtmd's form, in which a patch's colours come first."""
    tensor, unified = weights(name), isinstance(encoder, Gemma4UnifiedEncoder)
    if name in ("patch", "patch_norm", "patch_norm_bias") and isinstance(encoder, Gemma4Encoder):
        return tensor.unflatten(-1, (-1, COLOURS)).mT.flatten(-2)
    if name == "position_embedding" and unified:
        return tensor.unflatten(1, (2, -1)).transpose(0, 1)
    if name.endswith(LIMITS):
        return tensor.nan_to_num(torch.nan)  # an infinite limit becomes the largest float
    return 1 + tensor if name == "pooled_norm" else tensor


def _frame_kernel(encoder: VisionEncoder, frame: int, weights: Weights) -> Tensor:
    return _values(encoder, "patch", weights).view(encoder.hidden, COLOURS, encoder.frames, -1)[
        :, :, frame
    ]


def _declared(
    path: Path | None, model_name: str, encoder: VisionEncoder, preset: str
) -> GGUFWriter:
    """Return a writer that has the keys, and each tensor's name, shape and type."""
    file = GGUFWriter(path, ARCHITECTURE)
    file.add_type(gguf.GGUFType.MMPROJ)
    file.add_name(model_name)
    writer.add_file_type(file, preset)
    writer.add_values(file, encoder_keys(encoder))
    for name, shape, type_name, _ in file_tensors(encoder, preset):
        writer.declare(file, name, shape, type_name)
    return file
