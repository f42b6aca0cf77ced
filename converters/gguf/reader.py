"""Read a GGUF file's keys, and map its tensors into memory.

The `gguf` package's reader takes many seconds over a large vocabulary, and refuses PowerInfer's
magic number.
"""

import mmap
import re
import struct
from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType, GGUFValueType

from converters.export.tensors import Bytes

MAGIC_BYTES = 4
# This maps each scalar GGUFValueType to its `struct` format.
SCALARS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
MALFORMED = (KeyError, OverflowError, RecursionError, TypeError, ValueError, struct.error)


@dataclass(frozen=True)
class RawTensor:
    shape: tuple[int, ...]
    dtype: GGMLQuantizationType
    rows: Bytes  # a vector is one row


def read_gguf(path: Path) -> tuple[dict[str, Any], dict[str, RawTensor]]:
    """Read a file, or a split file from its first part. A bad file raises one of `MALFORMED`."""
    keys, tensors = _read_part(path)
    for number in range(2, keys.get("split.count", 1) + 1):
        name = re.sub(r"-00001(?=-of-\d+\.gguf$)", f"-{number:05}", path.name)
        tensors |= _read_part(path.with_name(name))[1]
    return keys, tensors


def _read_part(path: Path) -> tuple[dict[str, Any], dict[str, RawTensor]]:
    with path.open("rb") as file:
        data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)

    def number(code: str) -> Any:
        return struct.unpack(f"<{code}", data.read(struct.calcsize(code)))[0]

    def value(value_type: int) -> Any:
        if value_type == GGUFValueType.STRING:
            return data.read(number("Q")).decode(errors="replace")
        if value_type == GGUFValueType.ARRAY:
            item_type = number("I")
            return [value(item_type) for _ in range(number("Q"))]
        return number(SCALARS[value_type])

    def tensor_info() -> tuple[tuple[int, ...], GGMLQuantizationType, int]:
        sizes = tuple(number("Q") for _ in range(number("I")))
        return sizes[::-1], GGMLQuantizationType(number("I")), number("Q")

    data.seek(MAGIC_BYTES)
    _version, tensor_count, key_count = map(number, "IQQ")
    keys = {value(GGUFValueType.STRING): value(number("I")) for _ in range(key_count)}
    infos = {value(GGUFValueType.STRING): tensor_info() for _ in range(tensor_count)}
    start = data.tell() + -data.tell() % keys.get("general.alignment", gguf.GGUF_DEFAULT_ALIGNMENT)
    tensors = {}
    for name, (shape, ggml_type, offset) in infos.items():
        shape = (prod(shape[:-1]), shape[-1]) if len(shape) > 2 else shape  # a stack of experts
        rows, width = gguf.quant_shape_to_byte_shape((1, *shape)[-2:], ggml_type)
        flat = np.frombuffer(data, np.uint8, rows * width, start + offset)
        tensors[name] = RawTensor(shape, ggml_type, flat.reshape(rows, width))
    return keys, tensors
