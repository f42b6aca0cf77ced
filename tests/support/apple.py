"""This mock of Apple's GPU has no float64, and only the kernels that torch lists for MPS."""

import re
from functools import cache
from importlib.resources import files

import torch
import yaml
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.support.mock_gpu import GpuTensor, MockGpu, skip_device_check

MPS = torch.device("mps")


def plug_in_apple(monkeypatch, free=80 << 30):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    answers = {"recommended_max_memory": free, "empty_cache": None}
    answers |= {"driver_allocated_memory": 0, "current_allocated_memory": 0}
    for name, answer in answers.items():
        monkeypatch.setattr(torch.mps, name, lambda answer=answer: answer)
    monkeypatch.setattr(GpuTensor, "device", MPS)
    skip_device_check(monkeypatch)


@cache
def missing_kernels():
    text = files("torchgen").joinpath("packaged/ATen/native/native_functions.yaml").read_bytes()
    entries = {each["func"].split("(")[0]: each for each in yaml.load(text, yaml.CSafeLoader)}

    def backends(entry):
        delegate = entries.get(entry.get("structured_delegate"), {})
        return " ".join([*entry.get("dispatch", ()), *delegate.get("dispatch", ())])

    listed = {name: found for name, entry in entries.items() if (found := backends(entry))}
    return {name for name in listed if not re.search(r"\bMPS|Composite\w+Autograd", listed[name])}


class Metal(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        name = function.name().removeprefix("aten::")
        # On a real one, torch picks another form of attention.
        if name in missing_kernels() and "attention_for_cpu" not in name:
            raise NotImplementedError(f"Apple's GPU has no {name}")
        return function(*args, **kwargs or {})


class MockAppleGpu(MockGpu):
    def compute(self, function, args, kwargs):
        with Metal():
            result = function(*args, **kwargs)
        if any(getattr(each, "dtype", None) == torch.float64 for each in tree_leaves(result)):
            raise TypeError(f"Apple's GPU has no float64, for {function.__name__}")
        return result
