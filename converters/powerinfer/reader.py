"""Reading a PowerInfer file, whose magic the `gguf` package refuses."""

import mmap
import struct
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType, GGUFValueType
from torch import Tensor

from converters.errors import InputError
from converters.powerinfer import MAGIC
from converters.powerinfer.library import threshold_override
from converters.powerinfer.plan import file_tensors
from converters.powerinfer.writer import THRESHOLD_KEY
from converters.tensors import Bytes
from quantizers.decoder import Decoder, Rope
from quantizers.products import slabs

SCALARS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))


@dataclass(frozen=True)
class File:
    keys: Mapping[str, Any]
    decoder: Decoder
    # By our names: the type, and the mapped bytes of each stored row.
    tensors: Mapping[str, tuple[GGMLQuantizationType, Bytes]]

    @property
    def threshold(self) -> float:
        chosen = threshold_override()
        return float(self.keys.get(THRESHOLD_KEY, 0)) if chosen is None else chosen

    def weight(self, name: str) -> Tensor:
        """In float32, with q and k in the file's order of rows."""
        kind, data = self.tensors[name]
        values = np.empty(gguf.quant_shape_from_byte_shape(data.shape, kind), np.float32)
        for rows in slabs(*values.shape):
            values[rows] = gguf.dequantize(data[rows], kind)
        matrix = torch.from_numpy(values)
        return matrix.T if name.endswith(".down") else matrix[0] if "norm" in name else matrix


def read_file(path: Path) -> File:
    with path.open("rb") as file:
        data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    try:
        keys, stored = _parse(data)
        decoder = _decoder(keys)
        tensors = {ours: stored[name] for name, ours in file_tensors(decoder.blocks).items()}
    except (KeyError, OverflowError, RecursionError, TypeError, ValueError, struct.error):
        raise InputError(
            f"{path} is cut short, or is not a Llama model for PowerInfer. Build or download it "
            "again."
        ) from None
    return File(keys, decoder, tensors)


def _parse(data: mmap.mmap) -> tuple[dict[str, Any], dict[str, tuple[GGMLQuantizationType, Bytes]]]:
    def number(code: str) -> Any:
        return struct.unpack(f"<{code}", data.read(struct.calcsize(code)))[0]

    def value(kind: int) -> Any:
        if kind == GGUFValueType.STRING:
            return data.read(number("Q")).decode(errors="replace")
        if kind == GGUFValueType.ARRAY:
            inner = number("I")
            return [value(inner) for _ in range(number("Q"))]
        return number(SCALARS[kind])

    def listing() -> tuple[list[int], GGMLQuantizationType, int]:
        sizes = [number("Q") for _ in range(number("I"))]
        return [*sizes, 1][1::-1], GGMLQuantizationType(number("I")), number("Q")

    data.seek(len(MAGIC))
    _version, tensor_count, key_count = map(number, "IQQ")
    keys = {value(GGUFValueType.STRING): value(number("I")) for _ in range(key_count)}
    listed = {value(GGUFValueType.STRING): listing() for _ in range(tensor_count)}
    start = data.tell() + -data.tell() % keys.get("general.alignment", gguf.GGUF_DEFAULT_ALIGNMENT)
    tensors = {}
    for name, (shape, kind, offset) in listed.items():
        rows, width = gguf.quant_shape_to_byte_shape(shape, kind)
        flat = np.frombuffer(data, np.uint8, rows * width, start + offset)
        tensors[name] = kind, flat.reshape(rows, width)
    return keys, tensors


def _decoder(keys: Mapping[str, Any]) -> Decoder:
    own = {key.removeprefix("llama."): value for key, value in keys.items()}
    hidden, heads = own["embedding_length"], own["attention.head_count"]
    factor = own["rope.scaling.factor"] if own.get("rope.scaling.type") == "linear" else 1.0
    size = hidden // heads
    return Decoder(
        vocab=len(keys["tokenizer.ggml.tokens"]),
        hidden=hidden,
        ffn=own["feed_forward_length"],
        blocks=own["block_count"],
        heads=heads,
        kv_heads=own.get("attention.head_count_kv", heads),
        head_size=size,
        context=own["context_length"],
        epsilon=own["attention.layer_norm_rms_epsilon"],
        rope=Rope(own.get("rope.freq_base", 10000.0), size, True, (factor,) * (size // 2)),
        relu=True,
    )
