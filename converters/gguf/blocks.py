"""GGUF's block types: the grid that each can store, and its bytes."""

import numpy as np
import torch

from converters.export.tensors import Bytes, pack_bits, raw_bytes
from converters.gguf.codebooks import CODEBOOK_QTYPES, vector_fields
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
    """[rows, bytes in a row]"""
    if matrix.qtype.codebook:
        fields = vector_fields(TYPE_NAMES[matrix.qtype], matrix)
    else:
        fields = _nested_fields(matrix) if matrix.qtype.super_block else _flat_fields(matrix)
    return np.concatenate(fields, axis=1).reshape(len(matrix.codes), -1)


def _flat_fields(matrix: Quantized) -> list[Bytes]:
    codes = matrix.codes.numpy().reshape(-1, 32)
    floats = [raw_bytes(t.reshape(-1, 1)) for t in (matrix.scales, matrix.offsets) if t is not None]
    match matrix.qtype.bits:
        case 8:
            return [*floats, codes - np.uint8(127)]
        case 5:
            return [*floats, pack_bits(codes >> 4, 1), pack_bits(codes & 15, 4, 16)]
        case _:
            return [*floats, pack_bits(codes, 4, 16)]


def _nested_fields(matrix: Quantized) -> list[Bytes]:
    assert matrix.d_dmin is not None
    codes = matrix.codes.numpy().reshape(-1, 256)
    d_dmin = matrix.d_dmin.reshape(-1, 2)
    # llama.cpp subtracts its minimums, so their unit changes sign.
    d, dmin = raw_bytes(d_dmin[:, :1]), raw_bytes(-d_dmin[:, 1:])
    s = raw_bytes(matrix.scales.to(torch.int8)).reshape(len(codes), -1)
    u = s if matrix.offsets is None else matrix.offsets.to(torch.uint8).numpy().reshape(s.shape)
    lifted = s + np.uint8(32)
    match TYPE_NAMES[matrix.qtype]:
        case "Q2_K":
            return [s | u << 4, pack_bits(codes, 2, 32), d, dmin]
        case "Q3_K":
            scales = [pack_bits(lifted & 15, 4, 8), pack_bits(lifted >> 4, 2, 4)]
            return [pack_bits(codes >> 2, 1, 32), pack_bits(codes & 3, 2, 32), *scales, d]
        case "Q4_K":
            return [d, dmin, *_six_bit_pairs(s, u), pack_bits(codes, 4, 32)]
        case "Q5_K":
            high, low = pack_bits(codes >> 4, 1, 32), pack_bits(codes & 15, 4, 32)
            return [d, dmin, *_six_bit_pairs(s, u), high, low]
        case "Q6_K":
            return [pack_bits(codes & 15, 4, 64), pack_bits(codes >> 4, 2, 32), s, d]
        case _:
            scales = [pack_bits(lifted >> 4, 2), pack_bits(lifted & 15, 4)]
            return [d, *scales, pack_bits(codes, 4, 16)]


def _six_bit_pairs(s: Bytes, u: Bytes) -> list[Bytes]:
    """Eight scales and eight minimums in twelve bytes."""
    return [
        s[:, :4] | (s[:, 4:] >> 4) << 6,
        u[:, :4] | (u[:, 4:] >> 4) << 6,
        s[:, 4:] & 15 | (u[:, 4:] & 15) << 4,
    ]
