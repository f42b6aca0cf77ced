"""This module quantizes one matrix by GPTQ (Frantar et al., arXiv 2210.17323).

For each row w, GPTQ seeks the quantized row q with the least loss (w − q) H (w − q)ᵀ, where
H = XᵀX is the Hessian of the layer's inputs. It is written here in the equivalent LDLQ form (Chee
et al., arXiv 2307.13304), which needs one Cholesky factorization and no inverse. With H = RRᵀ and
R upper triangular, the loss is a sum over the columns:

    loss = Σⱼ Rⱼⱼ² (tⱼ − qⱼ)²      tⱼ = wⱼ + Σ_{i<j} (wᵢ − qᵢ) Fᵢⱼ      Fᵢⱼ = Rᵢⱼ / Rⱼⱼ

The target tⱼ depends on earlier columns only, so the columns are quantized in turn, each to the
level nearest its target. The code uses these names:

    error      wᵢ − qᵢ, measured from the original weight
    feedback   F, which passes each column's error on to later columns
    carried    the part of tⱼ − wⱼ that comes from the columns quantized so far
    target     tⱼ, which is the paper's updated weight at the moment when column j is quantized

The paper's Cholesky factor of H⁻¹ is R⁻¹. There are three departures from the paper:

- The activation order keeps each group's columns together, so a file needs no `g_idx`.
- A group's scale and offset are searched. The column loop runs through the group once for each
  candidate, and each row keeps the candidate with the least loss.
- The types with a codebook (llama.cpp's IQ1 to IQ3) quantize eight columns at a time.

Start at `factorize` and `_column_loop`. The loop within a group is `search_gptq` in
`kernels/cpu/scalar_search.py`. As in `qtype.py`, a matrix is [N, K], with G groups in a row.

With Triton, the weights and the Hessian may be batches of experts, with one more axis in front. The
result then has the rows of one expert after those of another.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, pairwise

import torch
from torch import Tensor
from torch.linalg import solve_triangular

from quantizers.kernels.cholesky import (
    damped_cholesky,
    diagonal_of,
    divide_in_place,
    flip_in_place,
    gather_columns,
)
from quantizers.kernels.codebook import VECTOR_SIZE, Codebook
from quantizers.kernels.matmul import chunks, fast_dtype, linear, row_chunks
from quantizers.kernels.search import (
    gpu_tables,
    search_codebook,
    search_gptq,
    shortlist_nearest,
    uses_triton,
)
from quantizers.qtypes.candidates import candidates, choose_d_dmin, feedback_trials, only_candidate
from quantizers.qtypes.nearest import quantize_nearest
from quantizers.qtypes.qtype import Quantized, QuantType, d_dmin_by_group, grouped, stack_rows

# The search takes time quadratic in a group's width. Wider groups get their scales before the
# column loop, which then goes through them in segments of `SEGMENT_COLUMNS`.
MAX_SEARCH_WIDTH = 256
SEGMENT_COLUMNS = 32
# On a CPU, only so many candidates go through the column loop: the best for round-to-nearest.
# Feedback within a group changes their ranking little, and most in `o`, whose groups lie in a head.
SHORTLIST = 8
# This is the paper's block size B ("lazy batch updates"). The errors of all earlier batches reach
# a batch through one large matmul, instead of many thin ones.
BATCH_COLUMNS = 256
# Rows are independent, so they are quantized in chunks of this many weights to bound the memory.
CHUNK_ELEMENTS = 1 << 24
# A super-block's d is fixed before its groups are searched. In the types without a minimum it is
# made this much larger, so that the group with the largest scale can try a larger one too.
D_HEADROOM = 1.08


@dataclass(frozen=True)
class HessianFactor:
    """This holds the order in which columns are quantized, and H factorized in that order.

    A *position* is an index into `order`. `feedback` and `pivots` are indexed by position.
    """

    order: Tensor  # [K]: the column at each position
    width: int  # columns in a group
    feedback: Tensor  # [K, K]: F, upper triangular with a unit diagonal
    pivots: Tensor  # [K]: Rⱼⱼ
    importance: Tensor  # [K]: diag(H) in the original order, like llama.cpp's imatrix

    @cached_property
    def loss_weights(self) -> Tensor:
        """Return Rⱼⱼ², scaled to at most 1."""
        return (self.pivots / self.pivots.amax(-1, keepdim=True)) ** 2

    @cached_property
    def groups(self) -> list[int]:
        """Return the index in a row of each position's group."""
        return (self.order // self.width).tolist()

    @cached_property
    def segments(self) -> list[slice]:
        """List the positions that each call of the column loop takes: a group, or part of one."""
        whole, rest = divmod(self.order.shape[-1], self.width)
        widths = [self.width] * whole
        if rest:  # Only then do the segments depend on the order, for which the host must wait.
            widths.insert(self.groups.index(whole) // self.width, rest)
        parts = (s for each in widths for s in chunks(each, 1, _segment_width(self.width)))
        ends = accumulate((part.stop - part.start for part in parts), initial=0)
        return [slice(*pair) for pair in pairwise(ends)]

    @cached_property
    def segment_inverses(self) -> dict[int, Tensor]:
        """Invert each segment's block of F, by its first position. A matmul outruns a solve."""
        blocks = {each.start: self.feedback[each, each] for each in self.segments}
        identity = torch.eye(self.width, device=self.feedback.device)
        return {
            start: solve_triangular(block, identity[: len(block), : len(block)], upper=True)
            for start, block in blocks.items()
        }

    @cached_property
    def vector_terms(self) -> tuple[Tensor, Tensor]:
        """Return `_vector_terms` of all groups at once."""
        blocks = _diagonal_blocks(self.feedback, self.width)
        between, metrics = _vector_terms(blocks, self.loss_weights.view(blocks.shape[:-1]))
        return between.contiguous(), metrics.contiguous()

    def batches(self) -> Iterator[tuple[slice, list[slice]]]:
        """Yield the positions of each batch of columns, and its segments."""
        for batch in chunks(len(self.segments), self.segments[0].stop, BATCH_COLUMNS):
            segments = self.segments[batch]
            yield slice(segments[0].start, segments[-1].stop), segments


def order_widths(qtype: QuantType, columns: int, shared: bool) -> tuple[int, ...]:
    """Return the widths of the runs of columns that stay together in the order, the widest first.

    Types that agree in them can use one factorization. Most types have groups of 16 or 32, so in a
    Hessian that is `shared` among targets, those get one order. That adds under 1% to their loss.
    """
    width = qtype.width(columns)
    if qtype.codebook:
        return width, VECTOR_SIZE
    return (32, 16, 1) if shared and width in (16, 32) and columns % 32 == 0 else (width, 1)


def can_batch(qtype: QuantType | None, columns: int) -> bool:
    """Return whether Triton can quantize several matrices at once. They need the same segments."""
    if qtype is None:
        return True
    width = qtype.width(columns)
    return not qtype.transposed and width <= MAX_SEARCH_WIDTH and columns % width == 0


def factorize(
    hessian: Tensor,
    qtype: QuantType,
    damping: float,
    scales: Tensor | None = None,
    shared: bool = False,
) -> HessianFactor:
    """Choose the order of the columns, and factorize the damped Hessian in that order.

    With smoothing `scales`, the factor is for the inputs divided by them.
    """
    scales = hessian.new_ones(hessian.shape[:-1]) if scales is None else scales
    importance = diagonal_of(hessian) / scales**2
    order = _activation_order(importance, order_widths(qtype, hessian.shape[-1], shared))
    # Cholesky gives H = LLᵀ with L lower triangular. Factorizing H in the reverse order, and then
    # reversing both axes of L, gives the upper triangular R. Dividing R's rows by the scales saves
    # a smoothed copy of H, which other targets share.
    upper = flip_in_place(damped_cholesky(hessian, damping, order.flip(-1), scales))
    pivots = diagonal_of(upper.div_(scales.gather(-1, order)[..., None])).clone()
    feedback = upper.div_(pivots[..., None, :])
    return HessianFactor(order, qtype.width(hessian.shape[-1]), feedback, pivots, importance)


def _activation_order(importance: Tensor, widths: tuple[int, ...]) -> Tensor:
    """Return `HessianFactor.order`: GPTQ's act-order, applied to runs of each width in turn.

    The runs within a wider one are sorted by their largest diag(H), descending.
    """
    padding = -importance.shape[-1] % widths[0]
    padded = torch.nn.functional.pad(importance, (0, padding), value=-torch.inf)
    order = torch.arange(padded.shape[-1], device=padded.device).expand_as(padded)
    for outer, inner in pairwise((padded.shape[-1], *widths)):
        runs = (-1, outer // inner, inner)
        peaks = padded.gather(-1, order).unflatten(-1, runs).amax(-1, keepdim=True)
        ranks = peaks.argsort(dim=-2, descending=True, stable=True)
        order = order.unflatten(-1, runs).take_along_dim(ranks, -2).flatten(-3)
    return order[order < len(importance)] if padding else order


def _segment_width(width: int) -> int:
    return width if width <= MAX_SEARCH_WIDTH else SEGMENT_COLUMNS


def quantize_gptq(
    weight: Tensor, qtype: QuantType, factor: HessianFactor, drift: Tensor | None = None
) -> Quantized:
    """Quantize `weight` [N, K] by GPTQ.

    With a `drift` [N, K], the result approximates weight + drift · H⁻¹ instead. `methods/gptq`
    uses that to make a layer repair the error of the layers before it.
    """
    if qtype.transposed:
        return _quantize_transposed(weight, qtype, factor, drift)
    if weight.ndim == 3:  # A batch of experts is no larger than one chunk.
        return _quantize_rows(weight.float(), qtype, factor, drift)
    parts = []
    for rows in row_chunks(weight, CHUNK_ELEMENTS):
        row_drift = None if drift is None else drift[rows]
        parts.append(_quantize_rows(weight[rows].float(), qtype, factor, row_drift))
    return stack_rows(parts)


def _quantize_rows(
    weight: Tensor, qtype: QuantType, factor: HessianFactor, drift: Tensor | None
) -> Quantized:
    groups = grouped(weight.flatten(0, -2), qtype)
    # A super-block's groups are not consecutive in the order, so a K-quant's d and dmin come from
    # the original weights. The loop then searches each group's integer scale and minimum.
    d_dmin = choose_d_dmin(qtype, groups, D_HEADROOM)
    scales, offsets = weight.new_zeros(2, *groups.shape[:2])  # [N, G] each
    # A group that is too wide to search in the loop keeps the scale that round-to-nearest finds.
    if factor.width > MAX_SEARCH_WIDTH:
        fixed = quantize_nearest(weight, qtype, feedback_trials(qtype), factor.importance)
        scales.copy_(fixed.scales)
        if fixed.offsets is not None:
            offsets.copy_(fixed.offsets)
    drift_shifts = None if drift is None else _drift_shifts(drift, factor)
    loop = _fused_column_loop if uses_triton(weight.device) else _column_loop
    codes = loop(weight, qtype, factor, drift_shifts, d_dmin, scales, offsets)
    return Quantized(qtype, codes, scales.half(), offsets.half() if qtype.offset else None, d_dmin)


def _column_loop(
    weight: Tensor,
    qtype: QuantType,
    factor: HessianFactor,
    drift_shifts: Tensor | None,
    d_dmin: Tensor | None,
    scales: Tensor,
    offsets: Tensor,
) -> Tensor:
    """Run GPTQ's loop over batches of columns, and over the groups in each batch.

    Fill in the scales and offsets, and return the codes.
    """
    search, group_d_dmin = feedback_trials(qtype), d_dmin_by_group(qtype, d_dmin)
    codes = weight.new_empty(weight.shape, dtype=torch.uint8)  # by position
    errors = weight.new_empty(weight.shape, dtype=fast_dtype(weight.device))  # by position
    for batch, segments in factor.batches():
        start, stop = batch.start, batch.stop
        # Carry the errors of all earlier batches to this batch.
        batch_feedback = factor.feedback[:start, start:stop]
        batch_carried = linear(errors[:, :start], batch_feedback.T.to(errors)).float()
        if drift_shifts is not None:
            batch_carried = drift_shifts[:, start:stop] + batch_carried
        # The groups work in these small buffers, which stay in the CPU's cache.
        batch_weights = gather_columns(weight, factor.order[batch])
        batch_errors = torch.empty_like(batch_weights)  # in float32, unlike `errors`
        batch_codes = torch.empty_like(batch_weights, dtype=torch.uint8)

        for positions in segments:
            group = factor.groups[positions.start]
            in_batch = slice(positions.start - start, positions.stop - start)
            original = batch_weights[:, in_batch].contiguous()
            # Add the errors of this batch's earlier groups.
            carried = batch_carried[:, in_batch].addmm(
                batch_errors[:, : in_batch.start],
                factor.feedback[start : positions.start, positions],
            )
            feedback = factor.feedback[positions, positions]
            loss_weights = factor.loss_weights[positions]

            # List the scales and offsets to try.
            if factor.width > MAX_SEARCH_WIDTH:
                tried = only_candidate(qtype, scales[:, group], offsets[:, group])
            else:
                # These values would add no loss: they solve (original − q) F + carried = 0. They
                # are the paper's updated weights at the moment when the loop reaches this group.
                updated = original.addmm(carried, factor.segment_inverses[positions.start])
                shared = None if group_d_dmin is None else group_d_dmin[:, group]
                tried = candidates(qtype, updated, shared, search)
                if weight.is_cpu and not qtype.codebook and len(search.step_factors) > SHORTLIST:
                    ranked = updated, loss_weights, tried.steps, tried.bases
                    tried = tried.subset(shortlist_nearest(qtype.levels, SHORTLIST, *ranked))

            # Quantize the group's columns under each candidate, and keep each row's best.
            if qtype.codebook:
                group_codes, residuals, best = _quantize_vectors(
                    qtype.codebook, updated, feedback, loss_weights, tried.steps
                )
                group_errors = residuals + original - updated
            else:
                inputs = original, carried, feedback, loss_weights, tried.steps, tried.bases
                group_codes, group_errors, best = search_gptq(qtype.levels, *inputs)
            batch_codes[:, in_batch], batch_errors[:, in_batch] = group_codes, group_errors
            scales[:, group], offsets[:, group] = tried.select(best)
        codes[:, batch], errors[:, batch] = batch_codes, batch_errors

    return gather_columns(codes, factor.order.argsort())  # back in the original order


def _fused_column_loop(
    weight: Tensor,
    qtype: QuantType,
    factor: HessianFactor,
    drift_shifts: Tensor | None,
    d_dmin: Tensor | None,
    scales: Tensor,
    offsets: Tensor,
) -> Tensor:
    """Do as `_column_loop` does, with one matmul and one Triton kernel for each batch."""
    from quantizers.kernels.gpu.triton_gptq import KernelSettings, quantize_batch

    search, weight = feedback_trials(qtype), weight.contiguous().view(-1, *weight.shape[-2:])
    feedback = factor.feedback.view(len(weight), *factor.feedback.shape[-2:])
    settings = KernelSettings(
        width=factor.width,
        segment_width=_segment_width(factor.width),
        low=qtype.levels[0],
        high=qtype.levels[-1],
        offset=qtype.offset,
        super_block=qtype.super_block,
        min_scale=qtype.scale_range[0],
        max_scale=qtype.scale_range[1],
        minmax_steps=len(search.step_factors),
    )
    factors = search.step_factors + search.rms_factors
    tried = factors, search.base_shifts * (len(factors) // len(search.base_shifts))
    codes = torch.empty_like(weight, dtype=torch.uint8)
    # Each column of this buffer starts as what is carried to it, and is overwritten by its errors.
    errors = torch.zeros_like(weight) if drift_shifts is None else drift_shifts.view_as(weight)
    vector_terms = factor.vector_terms if qtype.codebook else (None, None)
    inputs = d_dmin, factor.order, feedback, factor.loss_weights, *vector_terms
    outputs, tables = (errors, codes, scales, offsets), gpu_tables(weight.device, qtype.levels)
    for batch, _ in factor.batches():
        if earlier := batch.start:
            errors[..., batch].baddbmm_(errors[..., :earlier], feedback[:, :earlier, batch])
        quantize_batch(settings, qtype.codebook, tables, tried, batch, weight, *inputs, *outputs)
    return codes.flatten(0, 1)


def _drift_shifts(drift: Tensor, factor: HessianFactor) -> Tensor:
    """Return what adding drift · H⁻¹ to the weights would add to each target, by position.

    That is drift · H⁻¹F. Since H = F diag(Rⱼⱼ²) Fᵀ, it equals drift · F⁻ᵀ / Rⱼⱼ², which takes one
    triangular solve where drift · H⁻¹ takes two.
    """
    ordered = gather_columns(drift, factor.order)
    return divide_in_place(ordered, factor.feedback.mT).div_(factor.pivots[..., None, :] ** 2)


def _quantize_vectors(
    codebook: Codebook, updated: Tensor, feedback: Tensor, loss_weights: Tensor, steps: Tensor
) -> list[Tensor]:
    """Quantize one group to a codebook, by block LDLQ (QuIP#, arXiv 2402.04396).

    Return the codes, `updated` − q, and the index of each row's best step.
    """
    between_vectors, metrics = _vector_terms(feedback, loss_weights)
    # The kernel takes several groups in each row, and here it gets one.
    inputs = updated[:, None], between_vectors, metrics[None], steps[:, None]
    return [result[:, 0] for result in search_codebook(codebook, *inputs)]


def _vector_terms(feedback: Tensor, loss_weights: Tensor) -> tuple[Tensor, Tensor]:
    """Return a group's feedback between vectors [..., width, width], and M [..., width, 8].

    A vector's columns are quantized at once, so they cannot compensate for each other. With B the
    block diagonal of F, the feedback between vectors is then F B⁻¹, and a vector that misses its
    target by δ adds δ M δᵀ to the loss, where M is its block of B diag(Rⱼⱼ²) Bᵀ.
    """
    within_vectors = feedback.new_zeros(feedback.shape)
    _diagonal_blocks(within_vectors, VECTOR_SIZE).copy_(_diagonal_blocks(feedback, VECTOR_SIZE))
    between_vectors = solve_triangular(within_vectors, feedback, upper=True, left=False)
    metric = (within_vectors * loss_weights[..., None, :]) @ within_vectors.mT
    return between_vectors, _diagonal_blocks(metric, VECTOR_SIZE).flatten(-3, -2)


def _diagonal_blocks(matrix: Tensor, size: int) -> Tensor:
    """Return a view [..., blocks, size, size] of the blocks on the diagonal."""
    blocks = matrix.unflatten(-1, (-1, size)).unflatten(-3, (-1, size))
    return blocks.diagonal(0, -4, -2).movedim(-1, -3)


def _quantize_transposed(
    weight: Tensor, qtype: QuantType, factor: HessianFactor, drift: Tensor | None
) -> Quantized:
    """Run GPTQ for a type that stores the transpose, so that its groups run down the columns.

    Each column has groups of its own, whose scales are searched once its target is known.
    """
    # Each row of this buffer starts as a column of weights, and is overwritten by its errors.
    errors, quantized = weight.T[factor.order].float(), []
    drift_shifts = None if drift is None else _drift_shifts(drift, factor)
    for batch in chunks(len(errors), 1, BATCH_COLUMNS):
        earlier = slice(batch.start)
        targets = errors[batch].addmm(factor.feedback[earlier, batch].T, errors[earlier])
        if drift_shifts is not None:
            targets += drift_shifts[:, batch].T
        for j, target in enumerate(targets, batch.start):
            target += factor.feedback[batch.start : j, j] @ errors[batch.start : j]
            quantized.append(quantize_nearest(target[None], qtype.stored, feedback_trials(qtype)))
            errors[j] -= quantized[-1].dequantize()[0]
    return replace(stack_rows(quantized).rows(factor.order.argsort()), qtype=qtype)
