"""Room for activations, which grow with the calibration text while memory must not."""

import mmap
import tempfile
from collections.abc import Sequence
from math import prod
from pathlib import Path

import torch
from torch import Tensor

MOST_IN_MEMORY = 768 << 20


def scratch_tensor(folder: Path, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """A large one is a mapped, nameless file in `folder`, which the system may page out."""
    size = prod(shape) * dtype.itemsize
    if size <= MOST_IN_MEMORY:
        return torch.empty(shape, dtype=dtype)
    with tempfile.TemporaryFile(dir=folder) as file:
        # Written, not truncated: a full disk is then an error now instead of a signal later.
        zeros = bytes(1 << 24)
        for start in range(0, size, len(zeros)):
            file.write(zeros[: size - start])
        file.flush()
        return torch.frombuffer(mmap.mmap(file.fileno(), size), dtype=dtype).view(*shape)
