"""This module allocates buffers for activations, so that a longer text takes disk, not memory."""

import mmap
import tempfile
from collections.abc import Sequence
from math import prod
from pathlib import Path

import torch
from torch import Tensor

MAX_IN_MEMORY = 768 << 20


def scratch_tensor(
    folder: Path, shape: Sequence[int], dtype: torch.dtype, mapped: bool = False
) -> Tensor:
    """Allocate a tensor. A large or `mapped` one lies in a temporary file in `folder`."""
    size = prod(shape) * dtype.itemsize
    if size <= MAX_IN_MEMORY and not mapped:
        return torch.empty(shape, dtype=dtype)
    with tempfile.TemporaryFile(dir=folder) as file:
        # Writing zeros makes a full disk an error now. With a hole it would be a SIGBUS later.
        zeros = bytes(1 << 24)
        for start in range(0, size, len(zeros)):
            file.write(zeros[: size - start])
        file.flush()
        return torch.frombuffer(mmap.mmap(file.fileno(), size), dtype=dtype).view(*shape)
