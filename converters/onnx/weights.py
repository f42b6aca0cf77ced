"""Store matrices in an ONNX graph. A quantized one takes MatMulNBits, and a float one MatMul."""

from typing import Any

import numpy as np
import torch

from converters.export.tensors import Bytes, as_float, pack_bits
from converters.onnx.builder import Builder
from converters.onnx.plan import needs_zero_points
from quantizers.qtypes.qtype import Quantized, Stored, grouped

INT8_ACTIVATIONS = 4  # the `accuracy_level` that quantizes the activations to int8


def pack_codes(matrix: Quantized) -> Bytes:
    """Return the codes as [rows, groups, bytes in a group]."""
    qtype = matrix.qtype
    codes = grouped(matrix.codes, qtype).numpy()
    if qtype.offset is None:
        codes = codes + np.uint8(qtype.levels[0] + 2 ** (qtype.bits - 1))
    return pack_bits(codes, qtype.bits)


def pack_zero_points(matrix: Quantized) -> Bytes:
    """Return the zero points as [rows, bytes in a row]."""
    bits = matrix.qtype.bits
    middle = torch.full_like(matrix.scales, 2 ** (bits - 1))
    zeros = (middle if matrix.offsets is None else matrix.offsets).to(torch.uint8).numpy()
    return pack_bits(np.pad(zeros, [(0, 0), (0, -zeros.shape[1] % (8 // bits))]), bits)


def store(graph: Builder, name: str, matrix: Stored) -> list[str]:
    """Write a matrix, and return the names of its codes, scales and zero points, or its floats."""
    if not isinstance(matrix, Quantized):
        return [graph.weight(name, as_float(name, matrix, graph.storage).numpy())]
    codes = graph.weight(f"{name}.codes", pack_codes(matrix))
    # Storing the scales as float32 would cost half a bit more for each weight.
    scales = widen(graph, graph.weight(f"{name}.scales", matrix.scales.numpy()), torch.float16)
    if matrix.offsets is None and not needs_zero_points(name, graph.provider):
        return [codes, scales]
    return [codes, scales, graph.weight(f"{name}.zero_points", pack_zero_points(matrix))]


def multiply(graph: Builder, x: str, matrix: Stored, inputs: list[str]) -> str:
    if not isinstance(matrix, Quantized):
        weight = graph.op("Transpose", widen(graph, inputs[0], graph.storage), perm=[1, 0])
        return graph.op("MatMul", x, weight)
    rows, columns = matrix.codes.shape
    layout: dict[str, Any] = {"bits": matrix.qtype.bits, "block_size": matrix.qtype.group}
    level = INT8_ACTIVATIONS if graph.provider == "cpu" else 0
    return graph.op("MatMulNBits", x, *inputs, K=columns, N=rows, accuracy_level=level, **layout)


def look_up(graph: Builder, ids: str, matrix: Stored, inputs: list[str]) -> str:
    if not isinstance(matrix, Quantized):
        return widen(graph, graph.op("Gather", inputs[0], ids), graph.storage)
    rows, columns = matrix.codes.shape
    table = graph.op("Reshape", inputs[0], graph.constant([rows, -1]))
    layout: dict[str, Any] = {"bits": matrix.qtype.bits, "block_size": matrix.qtype.group}
    layout |= {"gather_axis": 0, "quantize_axis": 1}
    gathered = graph.op("GatherBlockQuantized", table, ids, *inputs[1:], **layout)
    if columns % matrix.qtype.width(columns) == 0:
        return gathered
    # Drop the padding of the last group.
    return graph.op("Slice", gathered, *(graph.constant([bound]) for bound in (0, columns, -1)))


def widen(graph: Builder, value: str, stored: torch.dtype) -> str:
    """Cast a tensor from its stored type to the compute type. Casts of constants fold at load."""
    return value if stored == graph.compute else graph.op("Cast", value, to=graph.element)
