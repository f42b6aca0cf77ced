"""The constants of a saved OpenVINO graph, decoded row by row."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import openvino as ov
from numpy.typing import NDArray

from converters.export.tensors import unpack_bits
from converters.readback.contents import FileTensor, Rows

ARITHMETIC = {"Multiply": np.multiply, "Subtract": np.subtract}
PORTS = {"MatMul": 1, "Gather": 0}  # that take a matrix


def inputs_of(node: ov.Node) -> list[ov.Node]:
    return [port.get_node() for port in node.input_values()]


def small_constant(node: ov.Node) -> NDArray[np.float32] | None:
    """None if it is computed."""
    while node.get_type_name() == "Convert":
        (node,) = inputs_of(node)
    return _floats(node) if node.get_type_name() == "Constant" else None


def matrix(node: ov.Node) -> FileTensor | None:
    """What a decompression pattern gives. None if it is none."""
    origin, shape = _origin(node), node.get_output_partial_shape(0)
    if origin.get_type_name() != "Constant" or shape.is_dynamic or len(shape) != 2:
        return None
    decode, (count, columns) = _decoder(node), shape.to_shape()
    bits = origin.get_element_type().bitwidth
    return FileTensor((count, columns), bits, lambda rows: decode(rows).reshape(-1, columns))


def _decoder(node: ov.Node) -> Callable[[Rows], NDArray[Any]]:
    """Every tensor of the pattern has the matrix's rows as its first axis, or is one number."""
    kind = node.get_type_name()
    if kind == "Constant":
        return lambda rows: _rows(node, rows)
    first = _decoder(inputs_of(node)[0])
    if kind not in ARITHMETIC:
        return first
    second = _decoder(inputs_of(node)[1])
    return lambda rows: ARITHMETIC[kind](first(rows), second(rows))


def _rows(constant: ov.Node, rows: Rows) -> NDArray[Any]:
    kind, (count, *rest) = constant.get_element_type(), list(constant.shape) or [1]
    if count == 1:
        return _floats(constant)
    if kind == ov.Type.bf16:
        return (constant.data.view(np.uint16)[rows].astype(np.uint32) << 16).view(np.float32)
    if kind in (ov.Type.f32, ov.Type.f16, ov.Type.i8, ov.Type.u8):
        return constant.data[rows].astype(np.float32)
    if kind not in (ov.Type.i4, ov.Type.u4, ov.Type.nf4):
        raise ValueError(f"it has weights of the type {kind.get_type_name()}")
    packed, width = constant.data.view(np.uint8), int(np.prod(rest))
    if width % 2:  # zero points, which are few
        codes = unpack_bits(packed, 4)[: count * width].reshape(count, width)[rows]
    else:
        codes = unpack_bits(packed.reshape(count, -1)[rows], 4)
    return _levels(kind)[codes].reshape(-1, *rest)


def _levels(kind: ov.Type) -> NDArray[np.float32]:
    """What each of the sixteen codes stands for."""
    every_code = np.array([low | (low + 1) << 4 for low in range(0, 16, 2)], np.uint8)
    return _floats(ov.op.Constant(ov.Tensor(every_code, ov.Shape([16]), kind)))


def _floats(constant: ov.Node) -> NDArray[np.float32]:
    return np.asarray(constant.get_data(dtype=np.float32, copy=True), np.float32)


def matrix_constants(model: ov.Model) -> list[ov.Node]:
    """The constant behind each product and each lookup of token ids."""
    ports = ((node, PORTS.get(node.get_type_name())) for node in model.get_ordered_ops())
    origins = (_origin(inputs_of(node)[port]) for node, port in ports if port is not None)
    return [each for each in origins if each.get_type_name() == "Constant" and len(each.shape) > 1]


def _origin(node: ov.Node) -> ov.Node:
    while node.get_type_name() in ("Convert", "Reshape", *ARITHMETIC):
        node = inputs_of(node)[0]
    return node


def matrix_types(path: Path) -> dict[str, str]:
    """Such as `int4_sym_g32`, by the constants' names."""

    def type_name(constant: ov.Node) -> str:
        kind = constant.get_element_type()
        if kind.is_real():
            return f"fp{kind.bitwidth}"
        group = f"_g{constant.shape[2]}" if len(constant.shape) == 3 else ""
        return f"int{kind.bitwidth}_{'sym' if kind.is_signed() else 'asym'}{group}"

    constants = matrix_constants(ov.Core().read_model(path))
    return {constant.get_friendly_name(): type_name(constant) for constant in constants}
