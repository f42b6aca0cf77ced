"""The scales and offsets worth trying for a group, already rounded to what the format stores."""

from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from quantizers.grids.grid import Grid, affine

# A nested grid's units are fixed before its groups are searched; this leaves room to stretch.
UNIT_HEADROOM = 1.08


@dataclass(frozen=True)
class Trials:
    """Departures from the plain fit, in which a group's extremes land on the grid's ends."""

    stretches: tuple[float, ...]  # factors on the step
    shifts: tuple[float, ...]  # of the base, in steps
    # For a codebook, also factors on the step that suits the group's root mean square. That is
    # mostly the better one, but would clip a weight that stands far out.
    for_bulk: tuple[float, ...] = ()


PLAIN = Trials((1.0,), (0.0,))


def _trials(low: float, high: float, count: int, shifts: tuple[float, ...] = (0.0,)) -> Trials:
    stretches = torch.linspace(low, high, count).tolist()
    pairs = [(stretch, shift) for stretch in stretches for shift in shifts]
    return Trials(*zip(*pairs, strict=True))


def _reach(grid: Grid) -> float:
    """The finer the grid, the closer its candidates stay to the plain fit."""
    return 0.6 ** (grid.bits - 4)


@cache
def search_trials(grid: Grid) -> Trials:
    """About 24 candidates. A codebook has only 8 or 16 scales, and each try costs far more."""
    if grid.codebook and grid.codebook.shift:
        return Trials((1.0,), (0.0,), (0.85, 1.0, 1.2))
    if grid.codebook:
        return Trials((0.85, 1.0, 1.15), (0.0,), (0.8, 0.9, 1.0, 1.12, 1.25))
    if grid.bits == 8:
        return PLAIN
    reach = _reach(grid)
    if grid.offset == "zero_point":
        return _trials(1 - 0.16 * reach, 1 + 0.12 * reach, 12, (-0.5, 0.5))
    if grid.offset == "minimum":
        return _trials(1 - 0.12 * reach, 1 + 0.03 * reach, 6, (-0.375, -0.125, 0.125, 0.375))
    if grid.uniform:
        return _trials(1 - 0.14 * reach, 1 + 0.22 * reach, 24)
    # A lopsided table may fit better mirrored.
    positive = _trials(0.88, 1.22, 12).stretches
    return Trials(positive + tuple(-stretch for stretch in positive), (0.0,) * 24)


@cache
def feedback_trials(grid: Grid) -> Trials:
    """Under feedback each candidate takes a path of its own, so a free minimum repays more."""
    if grid.offset != "minimum":
        return search_trials(grid)
    reach = _reach(grid)
    shifts = tuple(torch.linspace(-0.55, 0.55, 8).tolist())
    return _trials(1 - 0.14 * reach, 1 + 0.06 * reach, 12, shifts)


def clip_trials(grid: Grid) -> Trials:
    """The plain fit, and ranges clipped by up to a third."""
    if not grid.uniform or grid.nest:
        return search_trials(grid)
    shifts = (0.0, -0.5, 0.5) if grid.offset else (0.0,)
    return _trials(1.0, 1 - min(0.33, 4 / len(grid.levels)), 12, shifts)


def _plain_fit(grid: Grid, groups: Tensor) -> tuple[Tensor, Tensor]:
    """The step and the middle of each group's range."""
    low, high = groups.amin(-1), groups.amax(-1)
    if grid.offset is None:
        return torch.where(-low > high, low, high) / grid.levels[0], torch.zeros_like(low)
    if grid.offset == "zero_point" or grid.nest:
        low = low.clamp(max=0)
    if grid.offset == "zero_point":
        high = high.clamp(min=0)
    return (high - low) / grid.levels[-1], (high + low) / 2


def _float16(values: Tensor) -> Tensor:
    return values.half().float()


def _ratio(values: Tensor, unit: Tensor) -> Tensor:
    return (values / unit).nan_to_num_(0.0, 0.0, 0.0)


def _storable(grid: Grid, scales: Tensor) -> Tensor:
    if not grid.codebook:
        return scales.round_().clamp_(*grid.scale_range)
    least = grid.scale_range[0]
    return scales.div_(2 * least).floor_().mul_(2 * least).add_(least).clamp_(*grid.scale_range)


def choose_units(grid: Grid, groups: Tensor, headroom: float) -> Tensor | None:
    """For a nested grid, float16 [N, K / nest, 2] from groups [N, G, width]."""
    if not grid.nest:
        return None
    steps, middles = _plain_fit(grid, groups.unflatten(1, (-1, grid.nest // groups.shape[-1])))
    lowest, highest = grid.scale_range
    peak = steps.gather(-1, steps.abs().argmax(-1, keepdim=True))[..., 0]
    if grid.offset is None:
        unit = peak.abs() / highest if grid.codebook else peak / lowest
        return torch.stack([unit * headroom, torch.zeros_like(peak)], dim=-1).half()
    deepest = (middles - steps * grid.levels[-1] / 2).amin(-1)
    return (torch.stack([peak, deepest], dim=-1) / highest).half()


@dataclass(frozen=True)
class Candidates:
    """For each group and trial: what would be stored, and the step and base that it means."""

    scales: Tensor
    offsets: Tensor
    steps: Tensor
    bases: Tensor


def candidates(grid: Grid, groups: Tensor, units: Tensor | None, trials: Trials) -> Candidates:
    """Candidates [..., trials] for groups [..., width], whose units are [..., 2]."""
    step, middle = (fit[..., None] for fit in _plain_fit(grid, groups))
    steps = step * step.new_tensor(trials.stretches)
    if grid.codebook:
        bulk = groups.square().mean(-1, keepdim=True).sqrt_() / grid.codebook.spread
        steps = torch.cat([steps.abs_(), bulk * step.new_tensor(trials.for_bulk)], -1)
    if units is None:
        steps = scales = _float16(steps)
    else:
        units = units[..., None, :]
        scales = _storable(grid, _ratio(steps, units[..., 0]))
        steps = scales * units[..., 0]

    if grid.offset is None:
        offsets = torch.zeros_like(scales)
    else:
        bases = middle + steps * (step.new_tensor(trials.shifts) - grid.levels[-1] / 2)
        if grid.offset == "zero_point":
            offsets = _ratio(-bases, steps).round_().clamp_(0, grid.levels[-1])
        elif units is None:
            offsets = _float16(bases)
        else:
            offsets = _ratio(bases, units[..., 1]).round_().clamp_(*grid.scale_range)
    return Candidates(scales, offsets, *affine(grid, scales, offsets, units))
