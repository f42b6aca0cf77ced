"""The constants of a saved ONNX graph, mapped from its data file and decoded row by row."""

from math import prod
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import NodeProto, TensorProto, helper, numpy_helper

from converters.export.tensors import unpack_bits
from converters.readback.contents import FileTensor, Rows, plain_tensor

NIBBLES = (TensorProto.INT4, TensorProto.UINT4)


def attributes(node: NodeProto) -> dict[str, Any]:
    return {each.name: helper.get_attribute_value(each) for each in node.attribute}


class SavedGraph:
    def __init__(self, path: Path) -> None:
        self.folder, self.model = path.parent, onnx.load(path, load_external_data=False)
        self.initializers = {tensor.name: tensor for tensor in self.model.graph.initializer}
        self.producers = {name: node for node in self.model.graph.node for name in node.output}

    def constant(self, name: str) -> NDArray[Any] | None:
        """None if it is computed. Four-bit values stay in pairs."""
        if name in self.initializers:
            return self._array(self.initializers[name])
        node = self.producers.get(name)
        if node and node.op_type == "Constant":
            return self._array(node.attribute[0].t)
        if not node or node.op_type not in ("Cast", "Reshape", "Transpose"):
            return None
        # A reshaped constant is a table of codes, whose first axis stays.
        array = self.constant(node.input[0])
        return array.T if array is not None and node.op_type == "Transpose" else array

    def matrix(self, node: NodeProto) -> FileTensor | None:
        """What a product multiplies by, or what a lookup reads."""
        if node.op_type in ("MatMulNBits", "GatherBlockQuantized"):
            return self._quantized(node)
        array = self.constant(node.input[node.op_type == "MatMul"])
        if array is None or array.ndim != 2:
            return None
        return plain_tensor(array.T if node.op_type == "MatMul" else array)

    def experts(self, node: NodeProto) -> tuple[FileTensor, FileTensor, FileTensor]:
        """The stacks of gate, up and down."""
        settings, names = attributes(node), [*node.input, *[""] * 12]

        def stack(place: int) -> NDArray[Any] | None:
            array = self.constant(names[place])
            return None if array is None else array.reshape(prod(array.shape[:2]), -1)

        def matrix(place: int, zeros_place: int) -> FileTensor:
            values, scales = stack(place), stack(place + 1)
            if values is not None and node.op_type == "MoE":
                return plain_tensor(values)
            if values is None or scales is None:
                raise ValueError(f"the weights of {node.name} are not constants")
            bits = settings.get("expert_weight_bits", 4)
            columns = values.shape[1] * 8 // bits
            width = settings.get("block_size") or columns
            return _coded(values, scales, stack(zeros_place), bits, width, columns)

        both, down = matrix(2, 11), matrix(4 if node.op_type == "MoE" else 5, 12)
        rows = np.arange(both.shape[0])
        return both.taking(rows[::2]), both.taking(rows[1::2]), down

    def _array(self, tensor: TensorProto) -> NDArray[Any]:
        shape, paired = list(tensor.dims), tensor.data_type in NIBBLES
        if paired:
            shape[-1] //= 2
        dtype = np.dtype(np.uint8) if paired else helper.tensor_dtype_to_np_dtype(tensor.data_type)
        if place := {entry.key: entry.value for entry in tensor.external_data}:
            offset = int(place.get("offset", 0))
            flat = np.memmap(self.folder / place["location"], dtype, "r", offset, prod(shape))
            return np.asarray(flat).reshape(shape)
        if paired:
            return np.frombuffer(tensor.raw_data, dtype).reshape(shape)
        return numpy_helper.to_array(tensor)

    def _quantized(self, node: NodeProto) -> FileTensor:
        settings, multiplies = attributes(node), node.op_type == "MatMulNBits"
        codes_name = node.input[multiplies]
        codes, scales, zeros, order = map(self.constant, (codes_name, *node.input[2:], "", "")[:4])
        if codes is None or scales is None:
            raise ValueError(f"the weights of {node.name} are not constants")
        bits, width, count = settings.get("bits", 4), settings.get("block_size", 128), len(codes)
        codes, scales = codes.reshape(count, -1), scales.reshape(count, -1)
        columns = settings["K"] if multiplies else codes.shape[1] * 8 // bits
        kind = self.initializers.get(codes_name, TensorProto()).data_type
        return _coded(codes, scales, zeros, bits, width, columns, kind, order)


def _coded(
    codes: NDArray[Any],
    scales: NDArray[Any],
    zeros: NDArray[Any] | None,
    bits: int,
    width: int,
    columns: int,
    kind: int = TensorProto.UINT8,
    order: NDArray[Any] | None = None,
) -> FileTensor:
    """`kind` is the type of the codes' tensor, and `order` gives each column's group."""
    # Flipping the top bit turns two's complement into a code around the middle.
    flip = np.uint8(0x88 * (kind == TensorProto.INT4))
    middle = 0 if kind == TensorProto.UINT4 else 2 ** (bits - 1)

    def decode(rows: Rows) -> NDArray[Any]:
        values = unpack_bits(codes[rows] ^ flip, bits)[:, :columns].astype(np.float32)

        def spread(each_group: NDArray[Any]) -> NDArray[Any]:
            wide = each_group.astype(np.float32)
            return wide.repeat(width, 1)[:, :columns] if order is None else wide[:, order]

        if zeros is None:
            return (values - middle) * spread(scales[rows])
        points = zeros.reshape(len(codes), -1)[rows]
        points = unpack_bits(points ^ flip, bits) if points.dtype == np.uint8 else points
        return (values - spread(points)) * spread(scales[rows])

    return FileTensor((len(codes), columns), bits, decode, width, group=width)
