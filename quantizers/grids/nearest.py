"""Rounding to the nearest level, with or without a search for each group's scale."""

from dataclasses import replace

import torch
from torch import Tensor

from quantizers.grids.candidates import (
    PLAIN,
    Candidates,
    Trials,
    candidates,
    choose_units,
    search_trials,
)
from quantizers.grids.grid import Grid, Quantized, group_units, grouped, stack_rows
from quantizers.kernels import loops
from quantizers.kernels.codebook import VECTOR
from quantizers.kernels.products import slabs

SLAB_ELEMENTS = 1 << 20


def round_nearest(
    weight: Tensor, grid: Grid, trials: Trials = PLAIN, importance: Tensor | None = None
) -> Quantized:
    """Keep, for each group, the trial with the least squared error weighted by `importance` [K]."""
    if grid.transposed:  # a group then lies within one column, and is all equally important
        return replace(round_nearest(weight.T, grid.stored, trials), grid=grid)
    count, columns = weight.shape
    if importance is None:
        importance = torch.ones(columns, device=weight.device)
    importance = grouped(importance, grid)

    def round_slab(slab: Tensor) -> Quantized:
        groups = grouped(slab.float(), grid).contiguous()
        units = choose_units(grid, groups, headroom=1.0)
        tried = candidates(grid, groups, group_units(grid, units), trials)
        codes, choices = _round_groups(grid, groups, importance, tried)
        best = choices[..., None]
        scales, offsets = (t.gather(-1, best)[..., 0].half() for t in (tried.scales, tried.offsets))
        flat = codes.flatten(1)[:, :columns]
        return Quantized(grid, flat, scales, offsets if grid.offset else None, units)

    return stack_rows([round_slab(weight[rows]) for rows in slabs(count, columns, SLAB_ELEMENTS)])


def _round_groups(
    grid: Grid, groups: Tensor, importance: Tensor, tried: Candidates
) -> tuple[Tensor, ...]:
    if not grid.codebook:
        return loops.nearest(grid.levels, groups, importance, tried.steps, tried.bases)
    relative = importance / importance.max().clamp(min=1e-30)
    metrics = relative.unflatten(1, (-1, VECTOR)).diag_embed().flatten(1, 2)
    unlinked = groups.new_zeros(groups.shape[2], groups.shape[2])
    codes, _, choices = loops.on_codebook(grid.codebook, groups, unlinked, metrics, tried.steps)
    return codes, choices


def round_searched(weight: Tensor, grid: Grid, importance: Tensor | None = None) -> Quantized:
    return round_nearest(weight, grid, search_trials(grid), importance)
