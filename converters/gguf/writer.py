"""Write a GGUF file, one tensor at a time."""

import io
from collections.abc import Iterator, Mapping
from contextlib import closing
from math import prod
from pathlib import Path
from weakref import WeakKeyDictionary

import gguf
import numpy as np
from gguf import GGUFValueType, GGUFWriter

from converters.checkpoint.generation_config import Sampling
from converters.checkpoint.source import Source
from converters.export.tensors import Bytes, as_float, permute_to_pairs, raw_bytes
from converters.gguf import mxfp4
from converters.gguf.architectures import architecture_of
from converters.gguf.blocks import FLOATS, TYPE_NAMES, pack
from converters.gguf.draft import draft_data, draft_tensors, with_draft_keys
from converters.gguf.metadata import add_metadata
from converters.gguf.network import (
    Keys,
    gemma4_keys,
    image_keys,
    ollama_keys,
    rope_keys,
    rope_tables,
    scalar_keys,
    size_keys,
    window_keys,
)
from converters.gguf.plan import file_tensors
from converters.gguf.presets import FLOAT_PRESETS, PRESETS
from converters.gguf.vocabulary import add_vocabulary
from quantizers.model.decoder import Decoder
from quantizers.model.layers.per_layer_input import PROJECTION
from quantizers.model.names import role_of
from quantizers.model.stacking import stacked_shape, stacking_axis
from quantizers.qtypes.qtype import Quantized, QuantType, Stored, Tensors, as_values

SAMPLING_KEYS = {
    "temperature": "general.sampling.temp",
    "top_k": "general.sampling.top_k",
    "top_p": "general.sampling.top_p",
    "min_p": "general.sampling.min_p",
    "repetition_penalty": "general.sampling.penalty_repeat",
}
# This is llama.cpp's default order, except for the temperature. llama.cpp applies it last, and
# transformers before top-p and min-p, which then keep different tokens.
SAMPLER_ORDER = "penalties;dry;top_n_sigma;temperature;top_k;typ_p;top_p;min_p;xtc"
# Encoding a large vocabulary takes a second, and a plan asks for many sizes of one source's file.
_HEADER_BYTES: WeakKeyDictionary[Source, dict[bool, int]] = WeakKeyDictionary()


def write(
    path: Path,
    source: Source,
    preset: str,
    qtypes: Mapping[str, QuantType],
    tensors: Tensors,
    draft: str | None = None,
) -> dict[str, str]:
    """Write the file, and return the type of each matrix. `draft` is that of a draft head's."""
    decoder = source.decoder
    types = matrix_types(decoder, preset, qtypes) | mxfp4.copied_types(decoder)
    with closing(GGUFWriter(path, architecture_of(source).name)) as writer:
        _describe(writer, source, preset, types, draft)
        write_header(writer)
        for table in rope_tables(architecture_of(source).rope(decoder)).values():
            writer.write_tensor_data(table.numpy())
        for stacked in file_tensors(source).values():
            if types.get(stacked[0]) == mxfp4.TYPE:
                tensors(stacked[0])  # The file is checked against what this returns.
                writer.write_tensor_data(mxfp4.copied_data(source, stacked[0]))
                continue
            data = [tensor_data(source, name, tensors(name), types) for name in stacked]
            axis = stacking_axis(stacked[0]) if len(data) > 1 else None
            writer.write_tensor_data(data[0] if axis is None else np.concatenate(data, axis))
        if draft:
            final_norm = as_values(tensors("final_norm"))
            for tensor in draft_tensors(source, draft):
                writer.write_tensor_data(draft_data(source, tensor, final_norm))
    return types


def matrix_types(decoder: Decoder, preset: str, qtypes: Mapping[str, QuantType]) -> dict[str, str]:
    """Name the type of each matrix. One that is not in `qtypes` stays float."""
    float_type = PRESETS[preset] if preset in FLOAT_PRESETS else "F16"
    quantized = {name: TYPE_NAMES[qtype] for name, qtype in qtypes.items()}
    return {name: quantized.get(name, float_type) for name in decoder.matrices()}


def tensor_count(source: Source, draft: str | None = None) -> int:
    return len(list(_declarations(source, {}, draft)))


def file_bytes(source: Source, types: Mapping[str, str], draft: str | None = None) -> int:
    def data_bytes(types: Mapping[str, str]) -> int:
        declared = _declarations(source, types, draft)
        return sum(aligned(tensor_bytes(shape, type_name)) for _, shape, type_name in declared)

    # Neither the preset nor the types change the size of the header.
    headers = _HEADER_BYTES.setdefault(source, {})
    if bool(draft) not in headers:
        writer = GGUFWriter(None, architecture_of(source).name)
        _describe(writer, source, "f32", {}, draft)
        headers[bool(draft)] = header_and_data_bytes(writer) - data_bytes({})
    return headers[bool(draft)] + data_bytes(types)


def header_and_data_bytes(writer: GGUFWriter) -> int:
    """Return the size of the file that the writer's keys and declared tensors would make."""
    header = io.BytesIO()
    writer.fout, writer.state = [header], gguf.WriterState.EMPTY  # type: ignore[list-item]
    write_header(writer)
    return aligned(header.tell()) + sum(aligned(each.nbytes) for each in writer.tensors[0].values())


def aligned(size: int) -> int:
    return size + -size % gguf.GGUF_DEFAULT_ALIGNMENT


def tensor_bytes(shape: tuple[int, ...], type_name: str) -> int:
    block, block_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[type_name]]
    return prod(shape) // block * block_bytes


def _describe(
    writer: GGUFWriter, source: Source, preset: str, types: Mapping[str, str], draft: str | None
) -> None:
    """Add all that the header holds: the keys, and each tensor's name, shape and type."""
    add_keys(writer, source, preset, bool(draft))
    for declaration in _declarations(source, types, draft):
        declare(writer, *declaration)


def _declarations(
    source: Source, types: Mapping[str, str], draft: str | None
) -> Iterator[tuple[str, tuple[int, ...], str]]:
    """Yield the name, the shape and the type of each tensor in the file."""
    shapes, types = source.decoder.shapes(), {**types, **mxfp4.copied_types(source.decoder)}
    for name, table in rope_tables(architecture_of(source).rope(source.decoder)).items():
        yield name, table.shape, "F32"
    for name, stacked in file_tensors(source).items():
        shape = stacked_shape(stacked, shapes)
        if experts := source.decoder.experts_in(stacked[0]):
            shape = (experts.num_experts, shape[0] // experts.num_experts, *shape[1:])
        yield name, shape, _stored_type(stacked[0], types)
    yield from (
        (each.file_name, each.shape, each.type_name) for each in draft_tensors(source, draft)
    )


def _stored_type(name: str, types: Mapping[str, str]) -> str:
    """What is never quantized is float32, apart from one large matrix."""
    if role_of(name) == PROJECTION and types.get("embedding", "F32") != "F32":
        return "F16"
    return types.get(name, "F32")


def write_header(writer: GGUFWriter) -> None:
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()


def tensor_data(source: Source, name: str, tensor: Stored, types: Mapping[str, str]) -> Bytes:
    tensor = permute_to_pairs(source.decoder, name, tensor, architecture_of(source).interleaved)
    if isinstance(tensor, Quantized):
        return pack(tensor)
    return raw_bytes(as_float(name, tensor, FLOATS[_stored_type(name, types)]))


def declare(writer: GGUFWriter, name: str, shape: tuple[int, ...], type_name: str) -> None:
    size, ggml_type = tensor_bytes(shape, type_name), gguf.GGMLQuantizationType[type_name]
    writer.add_tensor_info(name, shape, np.dtype(np.float32), size, ggml_type)


def add_keys(writer: GGUFWriter, source: Source, preset: str, draft: bool = False) -> None:
    decoder, arch = source.decoder, architecture_of(source)
    add_metadata(writer, source)
    add_file_type(writer, preset)
    keys = size_keys(decoder) | image_keys(source, arch) | scalar_keys(decoder, arch)
    keys |= (
        window_keys(decoder, arch)
        | rope_keys(arch.rope(decoder), arch)
        | gemma4_keys(decoder, arch)
        | ollama_keys(decoder, arch)
    )
    keys = with_draft_keys(keys) if draft else keys
    add_values(writer, {f"{arch.name}.{key}": value for key, value in keys.items()})
    _add_sampling(writer, source.sampling)
    add_vocabulary(writer, source.tokenizer, decoder.vocab)


def add_file_type(writer: GGUFWriter, preset: str) -> None:
    file_type = "ALL_F32" if preset == "f32" else f"MOSTLY_{preset.upper()}"
    writer.add_file_type(gguf.LlamaFileType[file_type])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)


def add_values(writer: GGUFWriter, keys: Keys) -> None:
    for key, value in keys.items():
        value_type = GGUFValueType.UINT32 if type(value) is int else GGUFValueType.get_type(value)
        writer.add_key_value(key, value, value_type)


def _add_sampling(writer: GGUFWriter, sampling: Sampling) -> None:
    if sampling.get("temperature"):
        writer.add_string("general.sampling.sequence", SAMPLER_ORDER)
    for name, value in sampling.items():
        if name == "top_k":
            writer.add_int32(SAMPLING_KEYS[name], int(value))
        else:
            writer.add_float32(SAMPLING_KEYS[name], value)
