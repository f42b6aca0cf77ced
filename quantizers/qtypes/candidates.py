"""The scales and offsets worth trying for a group, already rounded to what the format stores."""

from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from quantizers.qtypes.qtype import QuantType, affine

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


def _reach(qtype: QuantType) -> float:
    """The finer the grid, the closer its candidates stay to the plain fit."""
    return 0.6 ** (qtype.bits - 4)


@cache
def search_trials(qtype: QuantType) -> Trials:
    """About 24 candidates. A codebook has only 8 or 16 scales, and each try costs far more."""
    if qtype.codebook and qtype.codebook.shift:
        return Trials((1.0,), (0.0,), (0.85, 1.0, 1.2))
    if qtype.codebook:
        return Trials((0.85, 1.0, 1.15), (0.0,), (0.8, 0.9, 1.0, 1.12, 1.25))
    if qtype.bits == 8:
        return PLAIN
    reach = _reach(qtype)
    if qtype.offset == "zero_point":
        return _trials(1 - 0.16 * reach, 1 + 0.12 * reach, 12, (-0.5, 0.5))
    if qtype.offset == "minimum":
        return _trials(1 - 0.12 * reach, 1 + 0.03 * reach, 6, (-0.375, -0.125, 0.125, 0.375))
    if qtype.uniform:
        return _trials(1 - 0.14 * reach, 1 + 0.22 * reach, 24)
    # A lopsided table may fit better mirrored.
    positive = _trials(0.88, 1.22, 12).stretches
    return Trials(positive + tuple(-stretch for stretch in positive), (0.0,) * 24)


@cache
def feedback_trials(qtype: QuantType) -> Trials:
    """Under feedback each candidate takes a path of its own, so a free minimum repays more."""
    if qtype.offset != "minimum":
        return search_trials(qtype)
    reach = _reach(qtype)
    shifts = tuple(torch.linspace(-0.55, 0.55, 8).tolist())
    return _trials(1 - 0.14 * reach, 1 + 0.06 * reach, 12, shifts)


def clip_trials(qtype: QuantType) -> Trials:
    """The plain fit, and ranges clipped by up to a third."""
    if not qtype.uniform or qtype.super_block:
        return search_trials(qtype)
    shifts = (0.0, -0.5, 0.5) if qtype.offset else (0.0,)
    return _trials(1.0, 1 - min(0.33, 4 / len(qtype.levels)), 12, shifts)


def _plain_fit(qtype: QuantType, groups: Tensor) -> tuple[Tensor, Tensor]:
    """The step and the middle of each group's range."""
    low, high = groups.amin(-1), groups.amax(-1)
    if qtype.offset is None:
        return torch.where(-low > high, low, high) / qtype.levels[0], torch.zeros_like(low)
    if qtype.offset == "zero_point" or qtype.super_block:
        low = low.clamp(max=0)
    if qtype.offset == "zero_point":
        high = high.clamp(min=0)
    return (high - low) / qtype.levels[-1], (high + low) / 2


def _float16(values: Tensor) -> Tensor:
    return values.half().float()


def _ratio(values: Tensor, unit: Tensor) -> Tensor:
    return (values / unit).nan_to_num_(0.0, 0.0, 0.0)


def _storable(qtype: QuantType, scales: Tensor) -> Tensor:
    if not qtype.codebook:
        return scales.round_().clamp_(*qtype.scale_range)
    least = qtype.scale_range[0]
    return scales.div_(2 * least).floor_().mul_(2 * least).add_(least).clamp_(*qtype.scale_range)


def choose_d_dmin(qtype: QuantType, groups: Tensor, headroom: float) -> Tensor | None:
    """For a nested grid, float16 [N, K / nest, 2] from groups [N, G, width]."""
    if not qtype.super_block:
        return None
    steps, middles = _plain_fit(
        qtype, groups.unflatten(1, (-1, qtype.super_block // groups.shape[-1]))
    )
    lowest, highest = qtype.scale_range
    peak = steps.gather(-1, steps.abs().argmax(-1, keepdim=True))[..., 0]
    if qtype.offset is None:
        unit = peak.abs() / highest if qtype.codebook else peak / lowest
        return torch.stack([unit * headroom, torch.zeros_like(peak)], dim=-1).half()
    deepest = (middles - steps * qtype.levels[-1] / 2).amin(-1)
    return (torch.stack([peak, deepest], dim=-1) / highest).half()


@dataclass(frozen=True)
class Candidates:
    """For each group and trial: what would be stored, and the step and base that it means."""

    scales: Tensor
    offsets: Tensor
    steps: Tensor
    bases: Tensor


def candidates(
    qtype: QuantType, groups: Tensor, d_dmin: Tensor | None, trials: Trials
) -> Candidates:
    """Candidates [..., trials] for groups [..., width], whose units are [..., 2]."""
    step, middle = (fit[..., None] for fit in _plain_fit(qtype, groups))
    steps = step * step.new_tensor(trials.stretches)
    if qtype.codebook:
        bulk = groups.square().mean(-1, keepdim=True).sqrt_() / qtype.codebook.spread
        steps = torch.cat([steps.abs_(), bulk * step.new_tensor(trials.for_bulk)], -1)
    if d_dmin is None:
        steps = scales = _float16(steps)
    else:
        d_dmin = d_dmin[..., None, :]
        scales = _storable(qtype, _ratio(steps, d_dmin[..., 0]))
        steps = scales * d_dmin[..., 0]

    if qtype.offset is None:
        offsets = torch.zeros_like(scales)
    else:
        bases = middle + steps * (step.new_tensor(trials.shifts) - qtype.levels[-1] / 2)
        if qtype.offset == "zero_point":
            offsets = _ratio(-bases, steps).round_().clamp_(0, qtype.levels[-1])
        elif d_dmin is None:
            offsets = _float16(bases)
        else:
            offsets = _ratio(bases, d_dmin[..., 1]).round_().clamp_(*qtype.scale_range)
    return Candidates(scales, offsets, *affine(qtype, scales, offsets, d_dmin))
