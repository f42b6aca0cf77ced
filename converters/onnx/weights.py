"""Matrices in an ONNX graph: MatMulNBits for ours, plain MatMul for float ones."""

import numpy as np
import torch

from converters.export.tensors import Bytes, as_float, pack_bits
from converters.onnx.builder import Builder
from converters.onnx.plan import states_zero_points
from quantizers.qtypes.qtype import Quantized, Stored, grouped

INT8_ACTIVATIONS = 4


def pack_codes(matrix: Quantized) -> Bytes:
    """[N, G, bytes in a group]"""
    qtype = matrix.qtype
    codes = grouped(matrix.codes, qtype).numpy()
    if qtype.offset is None:
        codes = codes + np.uint8(qtype.levels[0] + 2 ** (qtype.bits - 1))
    return pack_bits(codes, qtype.bits)


def pack_zero_points(matrix: Quantized) -> Bytes:
    """[N, bytes in a row]"""
    bits = matrix.qtype.bits
    middle = torch.full_like(matrix.scales, 2 ** (bits - 1))
    zeros = (middle if matrix.offsets is None else matrix.offsets).to(torch.uint8).numpy()
    return pack_bits(np.pad(zeros, [(0, 0), (0, -zeros.shape[1] % (8 // bits))]), bits)


def store(graph: Builder, name: str, matrix: Stored) -> list[str]:
    """Write a matrix. Returns the names of its codes, scales and zero points, or of its floats."""
    if not isinstance(matrix, Quantized):
        return [graph.weight(name, as_float(name, matrix, graph.storage).numpy())]
    codes = graph.weight(f"{name}.codes", pack_codes(matrix))
    scales = widen_scales(graph, graph.weight(f"{name}.scales", matrix.scales.numpy()))
    if matrix.offsets is None and not states_zero_points(name, graph.provider):
        return [codes, scales]
    return [codes, scales, graph.weight(f"{name}.zero_points", pack_zero_points(matrix))]


def multiply(graph: Builder, x: str, matrix: Stored, values: list[str]) -> str:
    if not isinstance(matrix, Quantized):
        weight = graph.op("Transpose", widen(graph, values[0]), perm=[1, 0])
        return graph.op("MatMul", x, weight)
    rows, columns = matrix.codes.shape
    return graph.op(
        "MatMulNBits",
        x,
        *values,
        K=columns,
        N=rows,
        bits=matrix.qtype.bits,
        block_size=matrix.qtype.group,
        accuracy_level=INT8_ACTIVATIONS if graph.provider == "cpu" else 0,
    )


def look_up(graph: Builder, ids: str, matrix: Stored, values: list[str]) -> str:
    if not isinstance(matrix, Quantized):
        return widen(graph, graph.op("Gather", values[0], ids))
    rows, columns = matrix.codes.shape
    table = graph.op("Reshape", values[0], graph.constant([rows, -1]))
    found = graph.op(
        "GatherBlockQuantized",
        table,
        ids,
        *values[1:],
        bits=matrix.qtype.bits,
        block_size=matrix.qtype.group,
        gather_axis=0,
        quantize_axis=1,
    )
    if columns % matrix.qtype.width(columns) == 0:
        return found
    return graph.op("Slice", found, *(graph.constant([bound]) for bound in (0, columns, -1)))


def widen_scales(graph: Builder, scales: str) -> str:
    """Folded when the model loads; float32 in the file would cost half a bit a weight."""
    return scales if graph.compute == torch.float16 else graph.op("Cast", scales, to=graph.element)


def widen(graph: Builder, value: str) -> str:
    return value if graph.storage == graph.compute else graph.op("Cast", value, to=graph.element)
