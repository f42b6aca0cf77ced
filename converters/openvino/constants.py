"""Read the constants of a saved OpenVINO graph, and dequantize them by rows."""

from collections.abc import Callable, Iterator
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
import openvino as ov
from numpy.typing import NDArray

from converters.export.tensors import unpack_bits
from converters.openvino.weights import FUSED
from converters.readback.contents import FileTensor, Rows

ARITHMETIC = {"Multiply": np.multiply, "Subtract": np.subtract}
WEIGHT_PORTS = {"MatMul": 1, "Gather": 0}  # the index of the input that takes the matrix


def inputs_of(node: ov.Node) -> list[ov.Node]:
    return [port.get_node() for port in node.input_values()]


def small_constant(node: ov.Node) -> NDArray[np.float32] | None:
    """Return a constant's values as float32, or None if the node computes them."""
    while node.get_type_name() == "Convert":
        (node,) = inputs_of(node)
    return _floats(node) if node.get_type_name() == "Constant" else None


def matrix(node: ov.Node) -> FileTensor | None:
    """Return the matrix of a decompression subgraph, with experts stacked by rows, or None."""
    origin, shape = _origin(node), node.get_output_partial_shape(0)
    if origin.get_type_name() != "Constant" or shape.is_dynamic or len(shape) not in (2, 3):
        return None
    *counts, columns = shape.to_shape()
    decode, bits = _row_reader(node, len(counts)), origin.get_element_type().bitwidth
    size, group = (prod(counts), columns), origin.shape[-1]
    return FileTensor(size, bits, lambda rows: decode(rows).reshape(-1, columns), group=group)


def _row_reader(node: ov.Node, axes: int) -> Callable[[Rows], NDArray[Any]]:
    """Return a function that computes some rows of a decompression subgraph.

    Each of its constants is a scalar, or has the matrix's rows in its first `axes` dimensions.
    """
    op_type = node.get_type_name()
    if op_type == "Constant":
        return lambda rows: _rows(node, axes, rows)
    first = _row_reader(inputs_of(node)[0], axes)
    if op_type not in ARITHMETIC:
        return first
    second = _row_reader(inputs_of(node)[1], axes)
    return lambda rows: ARITHMETIC[op_type](first(rows), second(rows))


def _rows(constant: ov.Node, axes: int, rows: Rows) -> NDArray[Any]:
    dtype, shape = constant.get_element_type(), list(constant.shape)
    count, rest = prod(shape[:axes]), shape[axes:]
    if count == 1:
        return _floats(constant)
    if dtype == ov.Type.bf16:
        halves = constant.data.view(np.uint16).reshape(count, *rest)[rows]
        return (halves.astype(np.uint32) << 16).view(np.float32)
    if dtype in (ov.Type.f32, ov.Type.f16, ov.Type.i8, ov.Type.u8):
        return constant.data.reshape(count, *rest)[rows].astype(np.float32)
    if dtype not in (ov.Type.i4, ov.Type.u4, ov.Type.nf4):
        raise ValueError(f"it has weights of the type {dtype.get_type_name()}")
    packed, width = constant.data.view(np.uint8), prod(rest)
    if width % 2:  # zero points, which are few
        codes = unpack_bits(packed, 4)[: count * width].reshape(count, width)[rows]
    else:
        codes = unpack_bits(packed.reshape(count, -1)[rows], 4)
    return _levels(dtype)[codes].reshape(-1, *rest)


def _levels(dtype: ov.Type) -> NDArray[np.float32]:
    """Return the value of each of the sixteen 4-bit codes."""
    every_code = np.array([low | (low + 1) << 4 for low in range(0, 16, 2)], np.uint8)
    return _floats(ov.op.Constant(ov.Tensor(every_code, ov.Shape([16]), dtype)))


def _floats(constant: ov.Node) -> NDArray[np.float32]:
    return np.asarray(constant.get_data(dtype=np.float32, copy=True), np.float32)


def matrix_constants(model: ov.Model) -> Iterator[tuple[ov.Node, bool]]:
    """Yield the constant of each matmul and embedding lookup, and whether it has groups."""
    for node in model.get_ordered_ops():
        if (port := WEIGHT_PORTS.get(node.get_type_name())) is not None:
            origin = _origin(inputs_of(node)[port])
            if origin.get_type_name() == "Constant" and len(origin.shape) > 1:
                yield origin, len(origin.shape) > len(node.get_input_partial_shape(port))


def _origin(node: ov.Node) -> ov.Node:
    """Follow a decompression subgraph back to the node that holds the codes."""
    while node.get_type_name() in ("Convert", "Reshape", *ARITHMETIC):
        node = inputs_of(node)[0]
    return node


def matrix_types(path: Path) -> dict[str, str]:
    """Return each matrix's type, such as `int4_sym_g32`, by the name of its constant."""
    types: dict[str, str] = {}
    for constant, grouped in matrix_constants(ov.Core().read_model(path)):
        dtype, names = constant.get_element_type(), constant.get_friendly_name().split(FUSED)
        group = f"_g{constant.shape[-1]}" if grouped else ""
        integer = f"int{dtype.bitwidth}_{'sym' if dtype.is_signed() else 'asym'}{group}"
        types |= dict.fromkeys(names, f"fp{dtype.bitwidth}" if dtype.is_real() else integer)
    return types
