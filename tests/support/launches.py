"""This mock GPU computes only shapes, so it can count the operations of a model of any size."""

from collections import Counter
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.support.mock_gpu import GpuTensor, MockGpu, on_gpu, plug_in

# Tables are cached by device, and these have no values, so they must not reach another mock.
SHAPES_ONLY = torch.device("cuda", 1)
NO_KERNEL = ("empty", "empty_like", "new_empty", "_unsafe_view")


class Launches(TorchDispatchMode):
    """This counts torch's operations apart from views and allocations, and the host's waits.

    A value that the host waits for is zero. If a shape depends on values, the operation fails.
    """

    def __init__(self):
        super().__init__()
        self.by_name, self.waits = Counter(), 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        name = function.overloadpacket.__name__
        if name == "_local_scalar_dense" and args[0].is_meta:
            self.waits += 1
            return 0
        if not function.is_view and name not in NO_KERNEL:
            self.by_name[name] += 1
        return function(*args, **kwargs or {})


class CountingGpu(MockGpu):
    computes_on = torch.device("meta")

    def __init__(self, monkeypatch, values_for_host=torch.zeros):
        super().__init__()
        self.launches, self.values_for_host = Launches(), values_for_host
        plug_in(monkeypatch, triton=True)
        monkeypatch.setattr(GpuTensor, "device", SHAPES_ONLY)
        monkeypatch.setattr("triton.runtime.interpreter.InterpretedFunction.run", self.launch)

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function.__name__ == "cpu" and on_gpu(args[0]):
            self.launches.waits += 1
            return self.values_for_host(args[0].shape)
        return super().__torch_function__(function, types, args, kwargs)

    def compute(self, function, args, kwargs):
        # torch works out shapes in Python, and would ask CUDA for a tensor of this device.
        with self.launches, patch.object(GpuTensor, "device", self.computes_on):
            return function(*args, **kwargs)

    def launch(self, *args, **_):
        """Count a Triton kernel. It takes bare pointers, which only some tensors can give."""
        tensors = [each for each in tree_leaves(args) if isinstance(each, torch.Tensor)]
        assert all(on_gpu(each) and each.is_contiguous() for each in tensors)
        self.launches.by_name["triton"] += 1
