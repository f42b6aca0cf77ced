"""The two inner loops of rounding, on any device.

A CPU runs the compiled `kernels`, which document the arguments. A card runs the same steps as
torch operations, on all rows and candidates at once. numba is imported on first use, since it
would delay every refusal.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from quantizers.grids import Grid


def nearest(grid: Grid, *inputs: Tensor) -> tuple[Tensor, ...]:
    from quantizers import kernels

    if inputs[0].is_cpu:
        return _compiled(kernels.round_nearest, inputs, *kernels.level_tables(grid), grid.uniform)
    return _batched_nearest(grid, *inputs)


def with_feedback(grid: Grid, *inputs: Tensor) -> tuple[Tensor, ...]:
    from quantizers import kernels

    if inputs[0].is_cpu:
        levels, (_, codes) = np.array(grid.levels, np.float32), kernels.level_tables(grid)
        return _compiled(kernels.round_with_feedback, inputs, levels, codes)
    return _batched_feedback(grid, *inputs)


def _compiled(
    kernel: Callable[..., Any], inputs: tuple[Tensor, ...], *tables: object
) -> tuple[Tensor, ...]:
    arrays = (tensor.contiguous().numpy() for tensor in inputs)
    return tuple(map(torch.from_numpy, kernel(*arrays, *tables)))


def _tables(grid: Grid, device: torch.device) -> list[Tensor]:
    from quantizers import kernels

    return [torch.from_numpy(table).to(device) for table in kernels.level_tables(grid)]


def _slots(grid: Grid, x: Tensor) -> Tensor:
    low, high = grid.levels[0], grid.levels[-1]
    return x.nan_to_num(low).clamp_(low, high).sub_(low).mul_(2).int()


def _reciprocals(steps: Tensor) -> Tensor:
    return torch.where(steps != 0, 1 / steps, 0)


def _batched_nearest(
    grid: Grid, groups: Tensor, importance: Tensor, steps: Tensor, bases: Tensor
) -> tuple[Tensor, Tensor]:
    levels, codes = _tables(grid, groups.device)
    steps, x = steps[..., None], groups[:, :, None] - bases[..., None]  # [N, G, trials, width]
    slots = _slots(grid, x * _reciprocals(steps))
    choices = ((x - steps * levels[slots]).square_() * importance[:, None]).sum(-1).argmin(-1)
    return codes[slots.take_along_dim(choices[..., None, None], 2)[:, :, 0]], choices


def _batched_feedback(
    grid: Grid,
    weights: Tensor,
    carried: Tensor,
    coupling: Tensor,
    costs: Tensor,
    steps: Tensor,
    bases: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    levels, codes = _tables(grid, weights.device)
    inverses = _reciprocals(steps)
    # [width, N, trials], all relative to the candidate's base.
    originals = weights.T.contiguous()[..., None] - bases
    aims = originals + carried.T.contiguous()[..., None]
    errors, slots = torch.empty_like(aims), torch.empty_like(aims, dtype=torch.int32)
    for j in range(len(aims)):
        slots[j] = _slots(grid, aims[j] * inverses)
        errors[j] = originals[j].addcmul(steps, levels[slots[j]], value=-1)
        aims[j + 1 :].addcmul_(coupling[j, j + 1 :, None, None], errors[j])
    misses = aims.sub_(originals).add_(errors)
    choices = (misses.square_() * costs[:, None, None]).sum(0).argmin(-1)
    slots, errors = (t.take_along_dim(choices[None, :, None], 2)[..., 0].T for t in (slots, errors))
    return codes[slots], errors, choices
