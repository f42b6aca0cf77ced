"""This mock GPU computes on the CPU, and refuses to mix its tensors with the host's."""

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

CUDA, GPUS = torch.device("cuda"), ("cuda", "mps")


class GpuTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl
    device, is_cpu = CUDA, False

    def numpy(self):
        raise TypeError("a tensor on the GPU has no numpy view")


def on_gpu(value):
    return isinstance(value, GpuTensor) or (isinstance(value, torch.device) and value.type in GPUS)


def move(tensor, to_gpu):
    return tensor.as_subclass(GpuTensor if to_gpu else torch.Tensor)


def plug_in(monkeypatch, free=lambda: 80 << 30, capability=(9, 0), triton=False, checked=False):
    answers = {"is_available": True, "is_bf16_supported": True, "get_device_capability": capability}
    for name, answer in (answers | {"memory_reserved": 0, "memory_allocated": 0}).items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer, **__: answer)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (free(), 80 << 30))
    # In a CUDA build of torch, optimizers would ask the driver.
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: None)
    # Triton's interpreter is too slow for a build.
    monkeypatch.setattr("quantizers.kernels.search.has_triton", lambda: triton)
    monkeypatch.setattr("quantizers.kernels.search._triton_failed", False)
    if not checked:
        skip_device_check(monkeypatch)


def skip_device_check(monkeypatch):
    """Save the seconds that the check takes in each build."""
    monkeypatch.setattr("pipelines.inputs.device.device_fault", lambda _: None)


class MockGpu(TorchFunctionMode):
    moved_bytes = 0  # in both directions
    computes_on = torch.device("cpu")

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, leaves = function.__name__, tree_leaves((args, kwargs))
        kwargs = kwargs or {}
        if not any(map(on_gpu, leaves)):
            return function(*args, **kwargs)
        args, kwargs = tree_map_only(torch.device, lambda _: self.computes_on, (args, kwargs))
        if name in ("to", "cpu"):
            places = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor | torch.device)]
            to_gpu = name == "to" and on_gpu(places[-1])
            result = self.compute(function, args, kwargs) if to_gpu else function(*args, **kwargs)
            if to_gpu == on_gpu(args[0]):
                return mark(result)
            self.moved_bytes += result.nbytes
            return move(result.clone(), to_gpu)
        if name == "copy_":
            if on_gpu(args[0]) != on_gpu(args[1]):
                self.moved_bytes += args[0].nbytes
            return function(*args)
        # A GPU tensor may be indexed by the host's, and combined with its scalars.
        indexed = name in ("__getitem__", "__setitem__")
        operands = [args[0], *args[2:]] if indexed else leaves
        if any(isinstance(t, torch.Tensor) and t.ndim and not on_gpu(t) for t in operands):
            raise RuntimeError(f"{name} was given tensors of both the host and the GPU")
        result = self.compute(function, args, kwargs)
        tree_map_only(torch.Tensor, mark, result)
        return result

    def compute(self, function, args, kwargs):
        if dtype := kwargs.get("out_dtype"):  # Only CUDA's matmul has this option.
            return function(*(each.to(dtype) for each in args))
        return function(*args, **kwargs)


def mark(tensor):
    """Mark a tensor as being on the GPU, in place, so that autograd still knows it."""
    tensor.__class__ = GpuTensor
    return tensor
