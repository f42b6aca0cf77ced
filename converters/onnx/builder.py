"""A `Builder` collects an ONNX graph's nodes, and writes its weights straight to the data file."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, BinaryIO

import numpy as np
import torch
from onnx import NodeProto, TensorProto, helper, numpy_helper

DATA_FILE = "model.onnx.data"
ALIGNMENT = 64
MICROSOFT_OPS = {"GatherBlockQuantized", "GroupQueryAttention", "MatMulNBits", "MoE", "QMoE"}
MICROSOFT_OPS |= {"FastGelu", "RotaryEmbedding", "SkipSimplifiedLayerNormalization"}
MICROSOFT_OPS |= {"CausalConvWithState", "LinearAttention"}


class Builder:
    def __init__(self, data: BinaryIO, provider: str, storage: torch.dtype) -> None:
        self.data, self.provider = data, provider
        self.storage = storage  # the type of unquantized matrices in the file
        # CPUs have few float16 kernels, so there float16 is only a way to store weights.
        self.compute = torch.float32 if provider == "cpu" else torch.float16
        self.element = TensorProto.FLOAT if provider == "cpu" else TensorProto.FLOAT16
        self.dtype = helper.tensor_dtype_to_np_dtype(self.element)
        self.nodes: list[NodeProto] = []
        self.initializers: list[TensorProto] = []
        self.counts: Counter[str] = Counter()

    def unique_name(self, stem: str) -> str:
        self.counts[stem] += 1
        return f"{stem}_{self.counts[stem]}"

    def op(self, op_type: str, *inputs: str, outputs: Sequence[str] = (), **attrs: Any) -> str:
        """Add a node, and return the name of its first output."""
        name = self.unique_name(op_type)
        domain = "com.microsoft" if op_type in MICROSOFT_OPS else None
        outputs = outputs or [name]
        self.nodes.append(helper.make_node(op_type, inputs, outputs, name, None, domain, **attrs))
        return outputs[0]

    def constant(self, value: Any, dtype: Any = np.int64) -> str:
        """Add a small tensor to the graph itself, where shape inference can read it."""
        name = self.unique_name("constant")
        self.initializers.append(numpy_helper.from_array(np.array(value, dtype), name))
        return name

    def weight(self, name: str, array: np.ndarray) -> str:
        """Write a tensor to the data file, and return its name."""
        self.stacked(name, [array])
        del self.initializers[-1].dims[0]
        return name

    def stacked(self, name: str, arrays: Iterable[np.ndarray]) -> str:
        """Write arrays as one tensor with a new first axis, holding only one at a time."""
        self.data.write(bytes(-self.data.tell() % ALIGNMENT))
        start = self.data.tell()
        for array in arrays:
            self.data.write(np.ascontiguousarray(array).data)
        length = self.data.tell() - start
        tensor = TensorProto(name=name, dims=(length // array.nbytes, *array.shape))
        tensor.data_type = helper.np_dtype_to_tensor_dtype(array.dtype)
        tensor.data_location = TensorProto.EXTERNAL
        for key, value in {"location": DATA_FILE, "offset": start, "length": length}.items():
            tensor.external_data.add(key=key, value=str(value))
        self.initializers.append(tensor)
        return name
