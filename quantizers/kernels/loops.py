"""The two inner loops of rounding, on any device. `cpu/rounding.py` documents the arguments."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from quantizers.kernels import cuda

Levels = tuple[int, ...]


def nearest(levels: Levels, *inputs: Tensor) -> tuple[Tensor, ...]:
    if not inputs[0].is_cpu:
        return cuda.round_nearest(*_tables_on(inputs[0].device, levels), *inputs)
    from quantizers.kernels.cpu.rounding import round_nearest

    uniform = levels[-1] - levels[0] == len(levels) - 1
    return _compiled(round_nearest, inputs, *_tables(levels), uniform)


def with_feedback(levels: Levels, *inputs: Tensor) -> tuple[Tensor, ...]:
    if not inputs[0].is_cpu:
        return cuda.round_with_feedback(*_tables_on(inputs[0].device, levels), *inputs)
    from quantizers.kernels.cpu.rounding import round_with_feedback

    return _compiled(round_with_feedback, inputs, np.array(levels, np.float32), _tables(levels)[1])


def _compiled(
    kernel: Callable[..., Any], inputs: tuple[Tensor, ...], *tables: object
) -> tuple[Tensor, ...]:
    arrays = (tensor.contiguous().numpy() for tensor in inputs)
    return tuple(map(torch.from_numpy, kernel(*arrays, *tables)))


@cache
def _tables(levels: Levels) -> tuple[np.ndarray, np.ndarray]:
    """The nearest level, and its code, for each half-step from the lowest level to the highest."""
    values = np.array(levels, np.float32)
    middles = np.arange(2 * values[0], 2 * values[-1] + 1) / 2 + 0.25
    codes = np.abs(middles[:, None] - values).argmin(axis=1)
    return values[codes], codes.astype(np.uint8)


def _tables_on(device: torch.device, levels: Levels) -> tuple[Tensor, Tensor, tuple[int, int]]:
    values, codes = (torch.from_numpy(table).to(device) for table in _tables(levels))
    return values, codes, (levels[0], levels[-1])
