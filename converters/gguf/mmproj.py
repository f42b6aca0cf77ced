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
}
# These are libmtmd's names by role, first outside the blocks and then within one.
NAMES = {
    "patch": "v.patch_embd",
    "position_embedding": "v.position_embd",
    "final_norm": "v.post_ln",
    "projection": "mm.model.fc",
    "pooled_norm": "mm.soft_emb_norm",
    "transposed_projection": "mm.input_projection",
    "merger_up": "mm.0",
    "merger_down": "mm.2",
}
BLOCK_NAMES = {
    "attn_norm": "v.blk.{}.ln1",
    **{role: f"v.blk.{{}}.attn_{role}" for role in ("q", "k", "v", "qkv")},
    "o": "v.blk.{}.attn_out",
    "ffn_norm": "v.blk.{}.ln2",
    **{role: f"v.blk.{{}}.ffn_{role}" for role in ("up", "down")},
    "merger_norm": "v.deepstack.{}.norm",
    "merger_up": "v.deepstack.{}.fc1",
    "merger_down": "v.deepstack.{}.fc2",
}
# libmtmd transposes the first at run time, and adds the second to float32 activations.
FIXED_TYPES = {"transposed_projection": "F16", "position_embedding": "F32"}
SCALE_FACTOR = "clip.vision.projector.scale_factor"
# Q8_0 changes a matrix by about 0.5%, and bfloat16 by less. A swapped one is off by over 100%.
MAX_ERROR = 0.03


class FileTensor(NamedTuple):
    name: str
    shape: tuple[int, ...]
    type_name: str
    values: Callable[[Weights], Tensor]


def unsupported(encoder: VisionEncoder) -> str | None:
    if encoder.intermediate == encoder.hidden and not isinstance(encoder, Qwen3VLEncoder):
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
    if isinstance(vision.encoder, Gemma3Encoder):
        keys.setdefault(SCALE_FACTOR, 4)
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
    keys = {"clip.has_vision_encoder": True, "clip.projector_type": PROJECTORS[type(encoder)]}
    if isinstance(encoder, Idefics3Encoder):
        vision["preproc_image_size"] = encoder.tiles * encoder.image_size
    if isinstance(encoder, Qwen3VLEncoder):
        vision["spatial_merge_size"] = encoder.merge
        vision["is_deepstack_layers"] = [i in encoder.deepstack for i in range(encoder.blocks)]
    else:
        keys[SCALE_FACTOR] = encoder.merge
    return keys | {"clip.use_gelu": True} | {f"clip.vision.{k}": v for k, v in vision.items()}


def file_tensors(encoder: VisionEncoder, preset: str) -> Iterator[FileTensor]:
    for name, shape in encoder.shapes().items():
        block, _, role = name.removesuffix("_bias").rpartition(".")
        module = BLOCK_NAMES[role].format(block) if block else NAMES[role]
        file_name = f"{module}.{'bias' if name.endswith('_bias') else 'weight'}"
        if name == "patch":  # libmtmd has a kernel for each frame
            kernel = (encoder.hidden, COLOURS, encoder.patch_size, encoder.patch_size)
            for frame in range(encoder.frames):
                values = partial(_frame_kernel, encoder, frame)
                yield FileTensor(
                    f"{file_name}.{frame}" if frame else file_name, kernel, "F32", values
                )
            continue
        type_name = "F32" if len(shape) == 1 else "F16" if shape[1] % 32 else preset.upper()
        yield FileTensor(file_name, shape, FIXED_TYPES.get(name, type_name), partial(_values, name))


def _values(name: str, weights: Weights) -> Tensor:
    return 1 + weights(name) if name == "pooled_norm" else weights(name)


def _frame_kernel(encoder: VisionEncoder, frame: int, weights: Weights) -> Tensor:
    return weights("patch").view(encoder.hidden, COLOURS, encoder.frames, -1)[:, :, frame]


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
