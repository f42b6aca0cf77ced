"""Define ggml's quantization types, and pack a quantized matrix into their blocks.

The layouts are those of the `block_*` structs in llama.cpp's ggml-common.h.
"""

import numpy as np
import torch

from converters.export.tensors import Bytes, pack_bits, raw_bytes
from converters.gguf.codebooks import CODEBOOK_QTYPES, codebook_fields
from quantizers.qtypes.qtype import Quantized, QuantType, integer_qtype

IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)

QTYPES = {
    "Q4_0": integer_qtype(4, 32),
    "Q5_0": integer_qtype(5, 32),
    "Q8_0": integer_qtype(8, 32),
    "Q4_1": QuantType(tuple(range(16)), 32, "minimum"),
    "Q5_1": QuantType(tuple(range(32)), 32, "minimum"),
    "IQ4_NL": QuantType(IQ4_LEVELS, 32),
    "IQ4_XS": QuantType(IQ4_LEVELS, 32, None, 256, (-32, 31)),
    "Q2_K": QuantType(tuple(range(4)), 16, "minimum", 256, (0, 15)),
    "Q3_K": QuantType(tuple(range(-4, 4)), 16, None, 256, (-32, 31)),
    "Q4_K": QuantType(tuple(range(16)), 32, "minimum", 256, (0, 63)),
    "Q5_K": QuantType(tuple(range(32)), 32, "minimum", 256, (0, 63)),
    "Q6_K": QuantType(tuple(range(-32, 32)), 16, None, 256, (-128, 127)),
} | CODEBOOK_QTYPES
TYPE_NAMES = {qtype: name for name, qtype in QTYPES.items()}
FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


def pack(matrix: Quantized) -> Bytes:
    """Return the matrix as ggml stores it, in the shape [rows, bytes in a row]."""
    if matrix.qtype.codebook:
        fields = codebook_fields(TYPE_NAMES[matrix.qtype], matrix)
    else:
        fields = _k_quant_fields(matrix) if matrix.qtype.super_block else _legacy_fields(matrix)
    return np.concatenate(fields, axis=1).reshape(len(matrix.codes), -1)


def _legacy_fields(matrix: Quantized) -> list[Bytes]:
    """Return the fields of blocks of 32 weights with a float16 scale, such as Q4_0 or IQ4_NL."""
    codes = matrix.codes.numpy().reshape(-1, 32)
    floats = [raw_bytes(t.reshape(-1, 1)) for t in (matrix.scales, matrix.offsets) if t is not None]
    match matrix.qtype.bits:
        case 8:
            return [*floats, codes - np.uint8(127)]
        case 5:
            return [*floats, pack_bits(codes >> 4, 1), pack_bits(codes & 15, 4, 16)]
        case _:
            return [*floats, pack_bits(codes, 4, 16)]


def _k_quant_fields(matrix: Quantized) -> list[Bytes]:
    """Return the fields of the super-blocks of a K-quant or of IQ4_XS."""
    assert matrix.d_dmin is not None
    codes = matrix.codes.numpy().reshape(-1, 256)
    d_dmin = matrix.d_dmin.reshape(-1, 2)
    # llama.cpp subtracts its minimums, so dmin changes sign.
    d, dmin = raw_bytes(d_dmin[:, :1]), raw_bytes(-d_dmin[:, 1:])
    sc = raw_bytes(matrix.scales.to(torch.int8)).reshape(len(codes), -1)  # the groups' scales
    mins = sc if matrix.offsets is None else matrix.offsets.byte().numpy().reshape(sc.shape)
    unsigned = sc + np.uint8(32)
    match TYPE_NAMES[matrix.qtype]:
        case "Q2_K":
            return [sc | mins << 4, pack_bits(codes, 2, 32), d, dmin]
        case "Q3_K":
            scales = [pack_bits(unsigned & 15, 4, 8), pack_bits(unsigned >> 4, 2, 4)]
            return [pack_bits(codes >> 2, 1, 32), pack_bits(codes & 3, 2, 32), *scales, d]
        case "Q4_K":
            return [d, dmin, *_scales_and_mins(sc, mins), pack_bits(codes, 4, 32)]
        case "Q5_K":
            high, low = pack_bits(codes >> 4, 1, 32), pack_bits(codes & 15, 4, 32)
            return [d, dmin, *_scales_and_mins(sc, mins), high, low]
        case "Q6_K":
            return [pack_bits(codes & 15, 4, 64), pack_bits(codes >> 4, 2, 32), sc, d]
        case _:  # IQ4_XS
            scales = [pack_bits(unsigned >> 4, 2), pack_bits(unsigned & 15, 4)]
            return [d, *scales, pack_bits(codes, 4, 16)]


def _scales_and_mins(sc: Bytes, mins: Bytes) -> list[Bytes]:
    """Pack eight 6-bit scales and eight 6-bit minimums into twelve bytes."""
    return [
        sc[:, :4] | (sc[:, 4:] >> 4) << 6,
        mins[:, :4] | (mins[:, 4:] >> 4) << 6,
        sc[:, 4:] & 15 | (mins[:, 4:] & 15) << 4,
    ]
