"""Map the constants of a saved ONNX graph from its data file, and dequantize them by rows."""

from math import prod
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import NodeProto, TensorProto, helper, numpy_helper

from converters.export.tensors import unpack_bits
from converters.readback.contents import FileTensor, Rows, plain_tensor

INT4_TYPES = (TensorProto.INT4, TensorProto.UINT4)


def attributes(node: NodeProto) -> dict[str, Any]:
    return {each.name: helper.get_attribute_value(each) for each in node.attribute}


class SavedGraph:
    def __init__(self, path: Path) -> None:
        self.folder, self.model = path.parent, onnx.load(path, load_external_data=False)
        self.initializers = {tensor.name: tensor for tensor in self.model.graph.initializer}
        self.producers = {name: node for node in self.model.graph.node for name in node.output}

    def constant(self, name: str) -> NDArray[Any] | None:
        """Return a constant's value, or None if it is computed. Four-bit values stay packed."""
        if name in self.initializers:
            return self._array(self.initializers[name])
        node = self.producers.get(name)
        if node and node.op_type == "Constant":
            return self._array(node.attribute[0].t)
        if not node or node.op_type not in ("Cast", "Reshape", "Transpose"):
            return None
        # A reshaped constant is a table of codes, which keeps its first axis.
        array = self.constant(node.input[0])
        return array.T if array is not None and node.op_type == "Transpose" else array

    def matrix(self, node: NodeProto) -> FileTensor | None:
        """Return the weight of a matmul or the table of a lookup, if that is a constant."""
        if node.op_type in ("MatMulNBits", "GatherBlockQuantized"):
            return self._quantized(node)
        array = self.constant(node.input[node.op_type == "MatMul"])
        if array is None or array.ndim != 2:
            return None
        return plain_tensor(array.T if node.op_type == "MatMul" else array)

    def experts(self, node: NodeProto) -> tuple[FileTensor, FileTensor, FileTensor]:
        """Return the stacked gate, up and down matrices of a MoE node."""
        attrs, names = attributes(node), [*node.input, *[""] * 12]

        def stack(port: int) -> NDArray[Any] | None:
            array = self.constant(names[port])
            return None if array is None else array.reshape(prod(array.shape[:2]), -1)

        def matrix(port: int, zeros_port: int) -> FileTensor:
            values, scales = stack(port), stack(port + 1)
            if values is not None and node.op_type == "MoE":
                return plain_tensor(values)
            if values is None or scales is None:
                raise ValueError(f"the weights of {node.name} are not constants")
            bits = attrs.get("expert_weight_bits", 4)
            columns = values.shape[1] * 8 // bits
            width = attrs.get("block_size") or columns
            return _packed_tensor(values, scales, stack(zeros_port), bits, width, columns)

        gate_up, down = matrix(2, 11), matrix(4 if node.op_type == "MoE" else 5, 12)
        rows = np.arange(gate_up.shape[0])
        return gate_up.select_rows(rows[::2]), gate_up.select_rows(rows[1::2]), down

    def _array(self, tensor: TensorProto) -> NDArray[Any]:
        shape, packed = list(tensor.dims), tensor.data_type in INT4_TYPES
        if packed:
            shape[-1] //= 2
        dtype = np.dtype(np.uint8) if packed else helper.tensor_dtype_to_np_dtype(tensor.data_type)
        if external := {entry.key: entry.value for entry in tensor.external_data}:
            offset = int(external.get("offset", 0))
            flat = np.memmap(self.folder / external["location"], dtype, "r", offset, prod(shape))
            return np.asarray(flat).reshape(shape)
        if packed:
            return np.frombuffer(tensor.raw_data, dtype).reshape(shape)
        return numpy_helper.to_array(tensor)

    def _quantized(self, node: NodeProto) -> FileTensor:
        attrs, is_matmul = attributes(node), node.op_type == "MatMulNBits"
        codes_name = node.input[is_matmul]
        codes, scales, zeros, g_idx = map(self.constant, (codes_name, *node.input[2:], "", "")[:4])
        if codes is None or scales is None:
            raise ValueError(f"the weights of {node.name} are not constants")
        bits, width, count = attrs.get("bits", 4), attrs.get("block_size", 128), len(codes)
        codes, scales = codes.reshape(count, -1), scales.reshape(count, -1)
        columns = attrs["K"] if is_matmul else codes.shape[1] * 8 // bits
        data_type = self.initializers.get(codes_name, TensorProto()).data_type
        return _packed_tensor(codes, scales, zeros, bits, width, columns, data_type, g_idx)


def _packed_tensor(
    codes: NDArray[Any],
    scales: NDArray[Any],
    zeros: NDArray[Any] | None,
    bits: int,
    width: int,
    columns: int,
    data_type: int = TensorProto.UINT8,
    g_idx: NDArray[Any] | None = None,
) -> FileTensor:
    """Wrap packed codes. `data_type` is their ONNX type, and `g_idx` gives each column's group."""
    # Flipping the top bit turns two's complement into offset binary.
    flip = np.uint8(0x88 if data_type == TensorProto.INT4 else 0)
    offset = 0 if data_type == TensorProto.UINT4 else 2 ** (bits - 1)

    def decode(rows: Rows) -> NDArray[Any]:
        values = unpack_bits(codes[rows] ^ flip, bits)[:, :columns].astype(np.float32)

        def expand(per_group: NDArray[Any]) -> NDArray[Any]:
            wide = per_group.astype(np.float32)
            return wide.repeat(width, 1)[:, :columns] if g_idx is None else wide[:, g_idx]

        if zeros is None:
            return (values - offset) * expand(scales[rows])
        zero_points = zeros.reshape(len(codes), -1)[rows]
        if zero_points.dtype == np.uint8:
            zero_points = unpack_bits(zero_points ^ flip, bits)
        return (values - expand(zero_points)) * expand(scales[rows])

    return FileTensor((len(codes), columns), bits, decode, width, group=width)
