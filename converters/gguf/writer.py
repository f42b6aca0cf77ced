"""Writing a GGUF file, one tensor at a time."""

import io
from collections.abc import Mapping
from contextlib import closing
from math import prod
from pathlib import Path

import gguf
import numpy as np
import torch
from torch import Tensor

from converters.checkpoint.source import Source
from converters.gguf.blocks import FLOATS, TYPE_NAMES, pack
from converters.gguf.plan import file_tensors
from converters.gguf.presets import FLOAT_PRESETS, PRESETS
from converters.gguf.vocabulary import add_vocabulary, model_name
from converters.tensors import Bytes, Stored, Tensors, as_float, raw_bytes
from quantizers.decoder import Decoder, Rope
from quantizers.grids import Grid, Quantized


def write(
    path: Path, source: Source, preset: str, grids: Mapping[str, Grid], tensors: Tensors
) -> dict[str, str]:
    """Returns the type of each matrix."""
    decoder = source.decoder
    types = matrix_types(decoder, preset, grids)

    def data(name: str) -> Bytes:
        rows = _encode(name, tensors(name), types.get(name, "F32"))
        rotated = source.family.architecture == "llama" and name.endswith((".q", ".k"))
        return interleave_halves(rows, decoder.head_size) if rotated else rows

    with closing(gguf.GGUFWriter(path, source.family.architecture)) as writer:
        _describe(writer, source, preset, types)
        _write_header(writer)
        for table in _rope_tables(decoder.rope).values():
            writer.write_tensor_data(table.numpy())
        for parts in file_tensors(source).values():
            pieces = [data(part) for part in parts]
            writer.write_tensor_data(pieces[0] if len(pieces) == 1 else np.concatenate(pieces))
    return types


def matrix_types(decoder: Decoder, preset: str, grids: Mapping[str, Grid]) -> dict[str, str]:
    unrounded = PRESETS[preset] if preset in FLOAT_PRESETS else "F16"
    matrices = decoder.matrices()
    return {name: TYPE_NAMES[grids[name]] if name in grids else unrounded for name in matrices}


def header_bytes(source: Source) -> int:
    """Of all that comes before the model's tensors. Their types do not change it."""
    writer, header = gguf.GGUFWriter(None, source.family.architecture), io.BytesIO()
    _describe(writer, source, "f32", {})
    writer.fout, writer.state = [header], gguf.WriterState.EMPTY  # type: ignore[list-item]
    _write_header(writer)
    sizes = [header.tell(), *(table.nbytes for table in _rope_tables(source.decoder.rope).values())]
    return sum(size + -size % gguf.GGUF_DEFAULT_ALIGNMENT for size in sizes)


def tensor_bytes(shape: tuple[int, ...], kind: str) -> int:
    block, block_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
    return prod(shape) // block * block_bytes


def _describe(
    writer: gguf.GGUFWriter, source: Source, preset: str, types: Mapping[str, str]
) -> None:
    shapes, tables = source.decoder.shapes(), _rope_tables(source.decoder.rope)
    _add_description(writer, source, preset)
    add_vocabulary(writer, source.tokenizer, source.decoder.vocab)
    for name, table in tables.items():
        _declare(writer, name, table.shape, "F32")
    for name, parts in file_tensors(source).items():
        shape = (sum(shapes[part][0] for part in parts), *shapes[parts[0]][1:])
        _declare(writer, name, shape, types.get(parts[0], "F32"))


def _write_header(writer: gguf.GGUFWriter) -> None:
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()


def interleave_halves(rows: Bytes, head_size: int) -> Bytes:
    """llama.cpp's `llama` rotates channels (2j, 2j+1) where the checkpoint has (j, j + size/2)."""
    return rows.reshape(-1, 2, head_size // 2, rows.shape[1]).swapaxes(1, 2).reshape(rows.shape)


def _encode(name: str, tensor: Stored, kind: str) -> Bytes:
    if isinstance(tensor, Quantized):
        return pack(tensor)
    return raw_bytes(as_float(name, tensor, FLOATS[kind]))


def _declare(writer: gguf.GGUFWriter, name: str, shape: tuple[int, ...], kind: str) -> None:
    raw = gguf.GGMLQuantizationType[kind]
    writer.add_tensor_info(name, shape, np.dtype(np.float32), tensor_bytes(shape, kind), raw)


def _rope_tables(rope: Rope) -> dict[str, Tensor]:
    if rope.long_divisors:
        return {
            "rope_factors_long.weight": torch.tensor(rope.long_divisors),
            "rope_factors_short.weight": torch.tensor(rope.divisors),
        }
    uneven = rope.divisors and not _linear_factor(rope)
    return {"rope_freqs.weight": torch.tensor(rope.divisors)} if uneven else {}


def _linear_factor(rope: Rope) -> float | None:
    even = rope.divisors and not rope.long_divisors and len(set(rope.divisors)) == 1
    return rope.divisors[0] if rope.divisors and even else None


def _add_description(writer: gguf.GGUFWriter, source: Source, preset: str) -> None:
    decoder = source.decoder
    writer.add_name(model_name(source.name, source.tokenizer))
    writer.add_file_type(
        gguf.LlamaFileType["ALL_F32" if preset == "f32" else f"MOSTLY_{preset.upper()}"]
    )
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    writer.add_vocab_size(decoder.vocab)
    writer.add_context_length(decoder.context)
    writer.add_embedding_length(decoder.hidden)
    writer.add_feed_forward_length(decoder.ffn)
    writer.add_block_count(decoder.blocks)
    writer.add_head_count(decoder.heads)
    writer.add_head_count_kv(decoder.kv_heads)
    writer.add_key_length(decoder.head_size)
    writer.add_value_length(decoder.head_size)
    writer.add_layer_norm_rms_eps(decoder.epsilon)
    if source.family.architecture == "phi3":
        writer.add_sliding_window(decoder.window or 0)
    _add_rope(writer, decoder)


def _add_rope(writer: gguf.GGUFWriter, decoder: Decoder) -> None:
    rope = decoder.rope
    writer.add_rope_dimension_count(rope.size)
    writer.add_rope_freq_base(rope.base)
    if factor := _linear_factor(rope):
        writer.add_rope_scaling_type(gguf.RopeScalingType.LINEAR)
        writer.add_rope_scaling_factor(factor)
    if rope.long_divisors:
        writer.add_rope_scaling_orig_ctx_len(rope.short_context)
        writer.add_rope_scaling_attn_factors(rope.amplitude)
