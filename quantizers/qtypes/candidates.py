"""This module lists the scales and offsets to try for a group.

They are variations on the min-max fit, in which a group's extremes land on the end levels. Each is
already rounded to what the type stores, so a search measures the error that the file will have.
`kernels/gpu/triton_gptq.py` repeats `candidates` inside its kernel.
"""

from dataclasses import dataclass
from functools import cache
from math import ceil

import torch
from torch import Tensor

from quantizers.kernels.matmul import constant
from quantizers.qtypes.qtype import QuantType, steps_and_bases


@dataclass(frozen=True)
class ScaleSearch:
    """This says how each candidate departs from the min-max fit."""

    step_factors: tuple[float, ...]
    base_shifts: tuple[float, ...]  # in steps; one for each factor, or one for all
    # A codebook also tries these factors on the step that suits the group's root mean square. That
    # step is usually the better one, but it would clip an outlier.
    rms_factors: tuple[float, ...] = ()


MINMAX = ScaleSearch((1.0,), (0.0,))


def _sweep(low: float, high: float, count: int, shifts: tuple[float, ...] = (0.0,)) -> ScaleSearch:
    """Pair each of `count` step factors from `low` to `high` with each base shift."""
    factors = torch.linspace(low, high, count).tolist()
    pairs = [(factor, shift) for factor in factors for shift in shifts]
    return ScaleSearch(*zip(*pairs, strict=True))


def _search_radius(qtype: QuantType) -> float:
    """Return 1 at four bits. With more bits, the candidates stay closer to the min-max fit."""
    return 0.6 ** (qtype.bits - 4)


@cache
def rtn_search(qtype: QuantType) -> ScaleSearch:
    """Return the search for round-to-nearest, which has 24 candidates for most types.

    A codebook gets fewer: it can store only 8 or 16 scales, and each candidate costs far more.
    """
    if qtype.codebook and qtype.codebook.shift:
        return ScaleSearch((1.0,), (0.0,), (0.85, 1.0, 1.2))
    if qtype.codebook:
        return ScaleSearch((0.85, 1.0, 1.15), (0.0,), (0.8, 0.9, 1.0, 1.12, 1.25))
    if qtype.bits == 8:
        return MINMAX
    radius = _search_radius(qtype)
    if qtype.offset == "zero_point":
        return _sweep(1 - 0.16 * radius, 1 + 0.12 * radius, 12, (-0.5, 0.5))
    if qtype.offset == "minimum":
        return _sweep(1 - 0.12 * radius, 1 + 0.03 * radius, 6, (-0.375, -0.125, 0.125, 0.375))
    if qtype.uniform:
        return _sweep(1 - 0.14 * radius, 1 + 0.22 * radius, 24)
    # IQ4's levels are not symmetric about zero, so a negative scale may fit better.
    positive = _sweep(0.88, 1.22, 12).step_factors
    return ScaleSearch(positive + tuple(-factor for factor in positive), (0.0,))


@cache
def feedback_trials(qtype: QuantType) -> ScaleSearch:
    """Return the search for GPTQ.

    With error feedback each candidate leads to other targets, so the types with a minimum gain
    from a finer search, of up to 96 candidates.
    """
    if qtype.offset != "minimum":
        return rtn_search(qtype)
    radius, factors, shifts = _search_radius(qtype), 12, 8
    low, high, max_shift = 1 - 0.14 * radius, 1 + 0.06 * radius, 0.55
    if qtype.super_block:
        # Its scales and minimums are small integers, so more candidates would round to the same.
        largest = qtype.scale_range[1]
        factors = min(factors, ceil((high - low) * largest))
        shifts = min(shifts, ceil(2 * max_shift * largest / (qtype.levels[-1] / 2)))
    return _sweep(low, high, factors, tuple(torch.linspace(-max_shift, max_shift, shifts).tolist()))


def clip_trials(qtype: QuantType) -> ScaleSearch:
    """Return the search for AWQ: the min-max fit, and ranges that are clipped by up to a third."""
    if not qtype.uniform or qtype.super_block:
        return rtn_search(qtype)
    shifts = (0.0, -0.5, 0.5) if qtype.offset else (0.0,)
    return _sweep(1.0, 1 - min(0.33, 4 / len(qtype.levels)), 12, shifts)


def _minmax_fit(qtype: QuantType, groups: Tensor) -> tuple[Tensor, Tensor]:
    """Return the step that spans each group's range, and the middle of that range."""
    low, high = groups.amin(-1), groups.amax(-1)
    if qtype.offset is None:
        # As in Q4_0, the weight of the largest magnitude lands on the lowest level, so the step
        # may be negative.
        return torch.where(-low > high, low, high) / qtype.levels[0], torch.zeros_like(low)
    # A K-quant's minimum cannot be positive, and a zero point needs zero within the range.
    if qtype.offset == "zero_point" or qtype.super_block:
        low = low.clamp(max=0)
    if qtype.offset == "zero_point":
        high = high.clamp(min=0)
    return (high - low) / qtype.levels[-1], (high + low) / 2


def _divide_or_zero(values: Tensor, divisors: Tensor) -> Tensor:
    return (values / divisors).nan_to_num_(0.0, 0.0, 0.0)


def _round_scales(qtype: QuantType, scales: Tensor) -> Tensor:
    """Round scales, in multiples of a super-block's d, to the nearest that the type stores."""
    if not qtype.codebook:
        return scales.round_().clamp_(*qtype.scale_range)
    least = qtype.scale_range[0]  # The stored scales are its odd multiples.
    return scales.div_(2 * least).floor_().mul_(2 * least).add_(least).clamp_(*qtype.scale_range)


def choose_d_dmin(qtype: QuantType, groups: Tensor, headroom: float) -> Tensor | None:
    """Return `Quantized.d_dmin` for groups [N, G, width], or None if there are no super-blocks.

    d maps a super-block's largest step to the end of the scales' range, and dmin does the same for
    its lowest base. In the types without a minimum, d is then multiplied by `headroom`.
    """
    if not qtype.super_block:
        return None
    super_blocks = groups.unflatten(1, (-1, qtype.super_block // groups.shape[-1]))
    steps, middles = _minmax_fit(qtype, super_blocks)
    min_scale, max_scale = qtype.scale_range
    largest_step = steps.gather(-1, steps.abs().argmax(-1, keepdim=True))[..., 0]
    if qtype.offset is None:
        # A codebook's scales are positive. The others are signed, with a longer negative end.
        d = largest_step.abs() / max_scale if qtype.codebook else largest_step / min_scale
        return torch.stack([d * headroom, torch.zeros_like(d)], dim=-1).half()
    lowest_base = (middles - steps * qtype.levels[-1] / 2).amin(-1)
    return (torch.stack([largest_step, lowest_base], dim=-1) / max_scale).half()


@dataclass(frozen=True)
class Candidates:
    """This holds the scales and offsets to store, and the steps and bases that they stand for.

    The last axis of each tensor runs over a group's candidates.
    """

    scales: Tensor
    offsets: Tensor
    steps: Tensor
    bases: Tensor

    def subset(self, indices: Tensor) -> "Candidates":
        return Candidates(*(each.gather(-1, indices) for each in vars(self).values()))

    def select(self, best: Tensor) -> tuple[Tensor, Tensor]:
        """Return the scale and the offset of each group's candidate number `best`."""
        index = best[..., None]
        return self.scales.gather(-1, index)[..., 0], self.offsets.gather(-1, index)[..., 0]


def only_candidate(qtype: QuantType, scales: Tensor, offsets: Tensor) -> Candidates:
    """Return each row's scale and offset as its only candidate. There is no super-block."""
    scales, offsets = scales[:, None], offsets[:, None]
    return Candidates(scales, offsets, *steps_and_bases(qtype, scales, offsets, None))


def candidates(
    qtype: QuantType, groups: Tensor, d_dmin: Tensor | None, search: ScaleSearch
) -> Candidates:
    """Return the candidates for groups [..., width], whose super-blocks have `d_dmin` [..., 2]."""
    step, middle = (fit[..., None] for fit in _minmax_fit(qtype, groups))
    device = groups.device
    steps = step * constant(search.step_factors, device)
    if qtype.codebook:
        rms_step = groups.square().mean(-1, keepdim=True).sqrt_() / qtype.codebook.rms
        steps = torch.cat([steps.abs_(), rms_step * constant(search.rms_factors, device)], -1)

    # Round each step to one that can be stored.
    if d_dmin is None:
        steps = scales = steps.half().float()
    else:
        d_dmin = d_dmin[..., None, :]
        scales = _round_scales(qtype, _divide_or_zero(steps, d_dmin[..., 0]))
        steps = scales * d_dmin[..., 0]

    # Centre the levels on the group's range, shift them, and round the base likewise.
    if qtype.offset is None:
        offsets = torch.zeros_like(scales)
    else:
        bases = middle + steps * (constant(search.base_shifts, device) - qtype.levels[-1] / 2)
        if qtype.offset == "zero_point":
            offsets = _divide_or_zero(-bases, steps).round_().clamp_(0, qtype.levels[-1])
        elif d_dmin is None:
            offsets = bases.half().float()
        else:
            offsets = _round_scales(qtype, _divide_or_zero(bases, d_dmin[..., 1]))
    return Candidates(scales, offsets, *steps_and_bases(qtype, scales, offsets, d_dmin))
