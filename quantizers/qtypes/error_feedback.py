"""Rounding one matrix with error feedback: GPTQ (Frantar et al., arXiv 2210.17323).

It is written in the equivalent LDLQ form (Chee et al., arXiv 2307.13304), which needs one
Cholesky factor of H and no inverse. With H = RRᵀ and R upper triangular, column j is rounded
towards wⱼ + Σ_{i<j} (wᵢ − qᵢ) Rᵢⱼ / Rⱼⱼ, and each unit by which it misses costs Rⱼⱼ².
"""

from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor
from torch.linalg import solve_triangular

from quantizers.kernels import loops
from quantizers.kernels.cholesky import damped_cholesky, divide_in_place, reversed_in_place
from quantizers.kernels.codebook import VECTOR, Codebook
from quantizers.kernels.matmul import chunks, fast_dtype, linear
from quantizers.qtypes.candidates import UNIT_HEADROOM, candidates, choose_d_dmin, feedback_trials
from quantizers.qtypes.nearest import quantize_nearest
from quantizers.qtypes.qtype import (
    Quantized,
    QuantType,
    affine,
    d_dmin_by_group,
    grouped,
    stack_rows,
)

# The search under feedback is quadratic in a group's width. Wider groups get their scales first.
WIDEST_SEARCH = 256
# Errors reach the columns outside such a run by one large product instead of many thin ones.
RUN_COLUMNS = 256
CHUNK_ELEMENTS = 1 << 24


@dataclass(frozen=True)
class Factor:
    """A Hessian, factored in the order in which columns are visited."""

    order: Tensor
    spans: list[tuple[int, slice]]  # a stored group, and the places in `order` of its columns
    coupling: Tensor  # [j, i] = Rᵢⱼ / Rⱼⱼ
    pivots: Tensor  # Rⱼⱼ
    diagonal: Tensor

    @cached_property
    def costs(self) -> Tensor:
        return (self.pivots / self.pivots.max()) ** 2


def visiting(qtype: QuantType, columns: int) -> tuple[int, int]:
    """How many columns form a group, and how many of those are rounded at once."""
    return qtype.width(columns), VECTOR if qtype.codebook else 1


def factorize(hessian: Tensor, qtype: QuantType, damping: float) -> Factor:
    """Order groups by their largest diag(H), and the columns in each by diag(H), both falling.

    A group's columns stay together, so the stored layout needs no `g_idx`. So do a vector's.
    """
    diagonal, (width, together) = hessian.diagonal().cpu(), visiting(qtype, len(hessian))
    members = torch.arange(len(diagonal)).split(width)
    peaks = torch.stack([diagonal[columns].max() for columns in members])
    visits, spans, start = [], [], 0
    for group in peaks.argsort(descending=True, stable=True).tolist():
        vectors = members[group].view(-1, together)
        columns = vectors[diagonal[vectors].amax(1).argsort(descending=True, stable=True)].flatten()
        for part in columns.split(width if width <= WIDEST_SEARCH else 32):
            visits.append(part)
            spans.append((group, slice(start, start + len(part))))
            start += len(part)
    order = torch.cat(visits).to(hessian.device)

    coupling = reversed_in_place(damped_cholesky(hessian, damping, order.flip(0))).T
    pivots = coupling.diagonal().clone()
    return Factor(order, spans, coupling.div_(pivots[:, None]), pivots, hessian.diagonal().clone())


def quantize_gptq(
    weight: Tensor, qtype: QuantType, factor: Factor, drift: Tensor | None = None
) -> Quantized:
    """With a `drift`, it aims at weight + drift · H⁻¹, which takes only half of that solve."""
    if qtype.transposed:
        return _round_columns(weight, qtype, factor, _shifts(drift, factor))
    return stack_rows(
        [
            _round_rows(weight[rows].float(), qtype, factor, _shifts(drift, factor, rows))
            for rows in chunks(len(weight), weight.shape[1], CHUNK_ELEMENTS)
        ]
    )


def _shifts(drift: Tensor | None, factor: Factor, rows: slice = slice(None)) -> Tensor | None:
    """What the drift adds to each column's aim, in the order of visiting."""
    if drift is None:
        return None
    visited = drift[rows].gather(1, factor.order.expand_as(drift[rows]))
    return divide_in_place(visited, factor.coupling).div_(factor.pivots**2)


def _round_columns(
    weight: Tensor, qtype: QuantType, factor: Factor, shifts: Tensor | None
) -> Quantized:
    """A column has its own groups here, so their scales are searched once its aim is known."""
    # Each column gives way to its error.
    columns, trials, done = weight.T[factor.order].float(), feedback_trials(qtype), []
    for run in chunks(len(columns), 1, RUN_COLUMNS):
        aims = columns[run].addmm(factor.coupling[run, : run.start], columns[: run.start])
        if shifts is not None:
            aims += shifts[:, run].T
        for place, aim in enumerate(aims, run.start):
            near = slice(run.start, place)
            aim += factor.coupling[place, near] @ columns[near]
            done.append(quantize_nearest(aim[None], qtype.stored, trials))
            columns[place] -= done[-1].dequantize()[0]
    return replace(stack_rows(done).rows(factor.order.argsort()), qtype=qtype)


def _round_rows(
    weight: Tensor, qtype: QuantType, factor: Factor, shifts: Tensor | None
) -> Quantized:
    groups = grouped(weight, qtype)
    trials = feedback_trials(qtype)
    d_dmin = choose_d_dmin(qtype, groups, UNIT_HEADROOM)
    each_unit = d_dmin_by_group(qtype, d_dmin)
    scales, offsets = weight.new_zeros(2, *groups.shape[:2])
    searching = groups.shape[2] <= WIDEST_SEARCH
    if not searching:
        fixed = quantize_nearest(weight, qtype, trials, factor.diagonal)
        scales = fixed.scales.float()
        offsets = offsets if fixed.offsets is None else fixed.offsets.float()

    codes = weight.new_empty(weight.shape, dtype=torch.uint8)
    history = weight.new_empty(weight.shape, dtype=fast_dtype(weight.device))
    spans_per_run = max(1, RUN_COLUMNS // factor.spans[0][1].stop)
    for run in chunks(len(factor.spans), 1, spans_per_run):
        spans = factor.spans[run]
        first, last = spans[0][1].start, spans[-1][1].stop
        carried = linear(history[:, :first], factor.coupling[first:last, :first].to(history))
        carried = carried.float() if shifts is None else shifts[:, first:last] + carried
        errors = torch.empty_like(carried)
        for group, span in spans:
            columns, here = factor.order[span], slice(span.start - first, span.stop - first)
            visited = weight.gather(1, columns.expand(len(weight), -1))
            earlier = factor.coupling[span, first : span.start]
            carry = carried[:, here].addmm(errors[:, : here.start], earlier.T)
            within = factor.coupling[span, span].T
            if searching:
                # Where the group's weights would best lie, given all that is rounded so far.
                ideal = visited + solve_triangular(within, carry, upper=True, left=False)
                unit = None if each_unit is None else each_unit[:, group]
                tried = candidates(qtype, ideal, unit, trials)
                steps, bases = tried.steps, tried.bases
            else:
                steps, bases = affine(qtype, scales[:, [group]], offsets[:, [group]], None)
            if book := qtype.codebook:
                codes[:, span], misses, choices = _by_vectors(
                    book, ideal, within, factor.costs[span], steps
                )
                errors[:, here] = misses.add_(visited).sub_(ideal)
            else:
                codes[:, span], errors[:, here], choices = loops.with_feedback(
                    qtype.levels, visited, carry, within, factor.costs[span], steps, bases
                )
            if searching:
                scales[:, group] = tried.scales.gather(1, choices[:, None])[:, 0]
                offsets[:, group] = tried.offsets.gather(1, choices[:, None])[:, 0]
        history[:, first:last] = errors

    stored = codes.gather(1, factor.order.argsort().expand_as(codes))
    return Quantized(qtype, stored, scales.half(), offsets.half() if qtype.offset else None, d_dmin)


def _by_vectors(
    book: Codebook, ideal: Tensor, within: Tensor, costs: Tensor, steps: Tensor
) -> list[Tensor]:
    """One group, by the block form of LDLQ (QuIP#, arXiv 2402.04396).

    A vector's columns cannot make up for each other, so what would pass through them to later
    vectors is passed on at once, and their own coupling becomes the metric of the vector's error.
    """
    own = torch.block_diag(*(within[run, run] for run in chunks(len(within), 1, VECTOR)))
    coupling = solve_triangular(own, within, upper=True, left=False)
    whole = (own * costs) @ own.T
    metrics = torch.cat([whole[run, run] for run in chunks(len(within), 1, VECTOR)])
    found = loops.on_codebook(book, ideal[:, None], coupling, metrics[None], steps[:, None])
    return [each[:, 0] for each in found]
