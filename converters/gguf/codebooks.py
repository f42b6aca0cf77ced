"""The IQ1, IQ2 and IQ3 types, whose weights come from a codebook: their grids and their bytes."""

from functools import cache
from typing import Any

import gguf
import numpy as np

from converters.export.tensors import Bytes, pack_bits, raw_bytes
from quantizers.kernels.codebook import Codebook
from quantizers.qtypes.qtype import Quantized, QuantType

BLOCK = 256
# IQ1's entries are −1, 0 and 1, and its shifts an eighth. Levels are whole numbers.
IQ1_EIGHTHS = 8


def _codebook_qtype(
    name: str, group: int, least_scale: float, spread: float, **rules: Any
) -> QuantType:
    decoder = getattr(gguf.quants, name)
    decoder.init_grid()
    ternary = "shift" in rules
    entries = decoder.grid[0, 0] * (IQ1_EIGHTHS if ternary else 1)
    book = Codebook(entries.astype(np.int8).tobytes().hex(), entries.shape[1], spread, **rules)
    scales = (least_scale, least_scale * (15 if ternary else 31))
    return QuantType(book.levels, group, None, BLOCK, scales, codebook=book)


CODEBOOK_QTYPES = {
    "IQ1_S": _codebook_qtype("IQ1_S", 32, 1 / 8, 7.0, shift="group"),
    "IQ1_M": _codebook_qtype("IQ1_S", 16, 1 / 8, 7.0, shift="vector"),
    "IQ2_XXS": _codebook_qtype("IQ2_XXS", 32, 1 / 8, 21.0, signs="even"),
    "IQ2_XS": _codebook_qtype("IQ2_XS", 16, 1 / 8, 21.0, signs="even"),
    "IQ2_S": _codebook_qtype("IQ2_S", 16, 1 / 8, 21.0, signs="any"),
    "IQ3_XXS": _codebook_qtype("IQ3_XXS", 32, 1 / 4, 28.0, signs="even"),
    "IQ3_S": _codebook_qtype("IQ3_S", 32, 1, 7.0, signs="any"),
}


def vector_fields(name: str, matrix: Quantized) -> list[Bytes]:
    qtype, book = matrix.qtype, matrix.qtype.codebook
    assert book and matrix.d_dmin is not None
    levels = np.array(qtype.levels, np.int8)[matrix.codes.numpy()].reshape(-1, BLOCK)
    d = raw_bytes(matrix.d_dmin[..., :1]).reshape(-1, 2)
    s = (matrix.scales.float() / (2 * qtype.scale_range[0])).byte().numpy().reshape(len(d), -1)
    if book.shift:
        shifts = (levels + 4) % IQ1_EIGHTHS - 4
        down = (shifts[:, ::8] < 0).astype(np.uint8)
        low, high = _indices(book, levels - shifts)
    else:
        signs = pack_bits((levels < 0).astype(np.uint8), 1)
        low, high = _indices(book, np.abs(levels))
    match name:
        case "IQ1_S":
            return [d, low, _words("<u2", (high, 4, 3), (s, 1, 3), (down[:, ::4], 1, 1))]
        case "IQ1_M":
            nibbles = np.stack([d & 15, d >> 4], -1).reshape(-1, 4)
            return [low, pack_bits(high | down << 3, 4), _words("<u2", (s, 4, 3), (nibbles, 1, 4))]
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
        case _:
            return [d, low, pack_bits(high, 1), signs, pack_bits(s, 4)]


def _words(kind: str, *fields: tuple[Bytes, int, int]) -> Bytes:
    """From the low bits up, a word takes of each field so many values of so many bits."""
    words, place = np.zeros((), kind), 0
    for values, count, bits in fields:
        for index in range(count):
            words = words | values[:, index::count].astype(kind) << place
            place += bits
    return np.ascontiguousarray(words).view(np.uint8)


def _indices(book: Codebook, entries: Bytes) -> tuple[Bytes, Bytes]:
    """The low and the high byte of each vector's place in the codebook."""
    places = _places(book)[_keys(book, entries)]
    assert (places >= 0).all(), "a vector is not in the codebook"
    return places.astype(np.uint8), (places >> 8).astype(np.uint8)


def _keys(book: Codebook, entries: Bytes) -> Bytes:
    """Sixteen bits for each vector: the ranks of its values."""
    ranks, values = np.zeros(256, np.uint8), np.unique(book.entries)
    ranks[values] = np.arange(len(values))
    return pack_bits(ranks[entries], 16 // book.size).view("<u2")


@cache
def _places(book: Codebook) -> Bytes:
    places = np.full(1 << 16, -1, np.int16)
    places[_keys(book, book.entries)[:, 0]] = np.arange(len(book.entries))
    return places
