"""An ONNX graph under construction, whose tensors go straight to the data file."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, BinaryIO

import numpy as np
import torch
from onnx import NodeProto, TensorProto, helper, numpy_helper

DATA_FILE = "model.onnx.data"
ALIGNMENT = 64
MICROSOFT_OPS = (
    *("GatherBlockQuantized", "GroupQueryAttention", "MatMulNBits", "MoE", "QMoE"),
    *("FastGelu", "RotaryEmbedding", "SkipSimplifiedLayerNormalization"),
)


class Builder:
    def __init__(self, data: BinaryIO, provider: str, storage: torch.dtype) -> None:
        self.data, self.provider = data, provider
        self.storage = storage  # of float matrices
        # CPUs have few float16 kernels, so there float16 is only a way to store weights.
        self.compute = torch.float32 if provider == "cpu" else torch.float16
        self.element = TensorProto.FLOAT if provider == "cpu" else TensorProto.FLOAT16
        self.nodes: list[NodeProto] = []
        self.initializers: list[TensorProto] = []
        self.counts: Counter[str] = Counter()

    def fresh(self, stem: str) -> str:
        self.counts[stem] += 1
        return f"{stem}_{self.counts[stem]}"

    def op(self, kind: str, *inputs: str, outputs: Sequence[str] = (), **attributes: Any) -> str:
        """Add a node, and return the name of its first output."""
        name = self.fresh(kind)
        domain = "com.microsoft" if kind in MICROSOFT_OPS else None
        outputs = outputs or [name]
        self.nodes.append(helper.make_node(kind, inputs, outputs, name, None, domain, **attributes))
        return outputs[0]

    def constant(self, value: Any, dtype: Any = np.int64) -> str:
        """A small tensor, kept in the graph where shape inference can read it."""
        name = self.fresh("constant")
        self.initializers.append(numpy_helper.from_array(np.array(value, dtype), name))
        return name

    def weight(self, name: str, array: np.ndarray) -> str:
        self.stacked(name, [array])
        del self.initializers[-1].dims[0]
        return name

    def stacked(self, name: str, layers: Iterable[np.ndarray]) -> str:
        """A weight with one more axis than its layers, of which only one is held at a time."""
        self.data.write(bytes(-self.data.tell() % ALIGNMENT))
        start = self.data.tell()
        for layer in layers:
            self.data.write(np.ascontiguousarray(layer).data)
        length, kind = self.data.tell() - start, helper.np_dtype_to_tensor_dtype(layer.dtype)
        tensor = TensorProto(name=name, data_type=kind, dims=(length // layer.nbytes, *layer.shape))
        tensor.data_location = TensorProto.EXTERNAL
        for key, value in {"location": DATA_FILE, "offset": start, "length": length}.items():
            tensor.external_data.add(key=key, value=str(value))
        self.initializers.append(tensor)
        return name
