"""Define and pack the IQ1, IQ2 and IQ3 types, whose weights are vectors from a codebook.

llama.cpp calls such a codebook a grid.
"""

from functools import cache
from typing import Any

import gguf
import numpy as np

from converters.export.tensors import Bytes, pack_bits, raw_bytes
from quantizers.kernels.codebook import Codebook
from quantizers.qtypes.qtype import Quantized, QuantType

SUPER_BLOCK = 256
# IQ1's entries are −1, 0 and 1, shifted by ±1/8. Levels are whole numbers, so they count eighths.
IQ1_EIGHTHS = 8


def _qtype(name: str, group: int, min_scale: float, spread: float, **rules: Any) -> QuantType:
    """Build a type from the gguf package's grid of that name. `Codebook` explains the rest."""
    quant = getattr(gguf.quants, name)
    quant.init_grid()
    ternary = "shift" in rules
    entries = quant.grid[0, 0] * (IQ1_EIGHTHS if ternary else 1)
    book = Codebook(entries.astype(np.int8).tobytes().hex(), entries.shape[1], spread, **rules)
    scales = (min_scale, min_scale * (15 if ternary else 31))
    return QuantType(book.levels, group, None, SUPER_BLOCK, scales, codebook=book)


CODEBOOK_QTYPES = {
    "IQ1_S": _qtype("IQ1_S", 32, 1 / 8, 7.0, shift="group"),
    "IQ1_M": _qtype("IQ1_S", 16, 1 / 8, 7.0, shift="vector"),
    "IQ2_XXS": _qtype("IQ2_XXS", 32, 1 / 8, 21.0, signs="even"),
    "IQ2_XS": _qtype("IQ2_XS", 16, 1 / 8, 21.0, signs="even"),
    "IQ2_S": _qtype("IQ2_S", 16, 1 / 8, 21.0, signs="any"),
    "IQ3_XXS": _qtype("IQ3_XXS", 32, 1 / 4, 28.0, signs="even"),
    "IQ3_S": _qtype("IQ3_S", 32, 1, 7.0, signs="any"),
}


def codebook_fields(name: str, matrix: Quantized) -> list[Bytes]:
    """Return the fields of the type's super-blocks, in the order of ggml's struct."""
    qtype, book = matrix.qtype, matrix.qtype.codebook
    assert book and matrix.d_dmin is not None
    levels = np.array(qtype.levels, np.int8)[matrix.codes.numpy()].reshape(-1, SUPER_BLOCK)
    d = raw_bytes(matrix.d_dmin[..., :1]).reshape(-1, 2)
    # A group's scale is an odd multiple of the smallest, 2s + 1, and s is stored.
    s = (matrix.scales.float() / (2 * qtype.scale_range[0])).byte().numpy().reshape(len(d), -1)
    if book.shift:
        shifts = (levels + 4) % IQ1_EIGHTHS - 4
        lower = (shifts[:, ::8] < 0).astype(np.uint8)
        low, high = _indices(book, levels - shifts)
    else:
        signs = pack_bits((levels < 0).astype(np.uint8), 1)
        low, high = _indices(book, np.abs(levels))
    match name:
        case "IQ1_S":
            return [d, low, _words("<u2", (high, 4, 3), (s, 1, 3), (lower[:, ::4], 1, 1))]
        case "IQ1_M":
            nibbles = np.stack([d & 15, d >> 4], -1).reshape(-1, 4)
            return [low, pack_bits(high | lower << 3, 4), _words("<u2", (s, 4, 3), (nibbles, 1, 4))]
        case "IQ2_XXS":
            parts = low, _words("<u4", (signs & 127, 4, 7), (s, 1, 4))
            return [d, np.concatenate([p.reshape(-1, 4) for p in parts], 1).reshape(len(d), -1)]
        case "IQ2_XS":
            words = _words("<u2", (low, 1, 8), (high, 1, 1), (signs & 127, 1, 7))
            return [d, words, pack_bits(s, 4)]
        case "IQ2_S":
            return [d, low, signs, pack_bits(high, 2), pack_bits(s, 4)]
        case "IQ3_XXS":
            return [d, low, _words("<u4", (signs & 127, 4, 7), (s, 1, 4))]
        case _:  # IQ3_S
            return [d, low, pack_bits(high, 1), signs, pack_bits(s, 4)]


def _words(dtype: str, *fields: tuple[Bytes, int, int]) -> Bytes:
    """Pack each (values, count, bits) into words: `count` values of `bits` bits, low bits first."""
    words, shift = np.zeros((), dtype), 0
    for values, count, bits in fields:
        for index in range(count):
            words = words | values[:, index::count].astype(dtype) << shift
            shift += bits
    return np.ascontiguousarray(words).view(np.uint8)


def _indices(book: Codebook, entries: Bytes) -> tuple[Bytes, Bytes]:
    """Return the low and the high byte of each vector's index in the codebook."""
    indices = _index_table(book)[_keys(book, entries)]
    assert (indices >= 0).all(), "a vector is not in the codebook"
    return indices.astype(np.uint8), (indices >> 8).astype(np.uint8)


def _keys(book: Codebook, entries: Bytes) -> Bytes:
    """Return a 16-bit key for each vector, made of the ranks of its values."""
    ranks, values = np.zeros(256, np.uint8), np.unique(book.entries)
    ranks[values] = np.arange(len(values))
    return pack_bits(ranks[entries], 16 // book.size).view("<u2")


@cache
def _index_table(book: Codebook) -> Bytes:
    """Return a table from a vector's key to its index in the codebook, or to −1."""
    indices = np.full(1 << 16, -1, np.int16)
    indices[_keys(book, book.entries)[:, 0]] = np.arange(len(book.entries))
    return indices
