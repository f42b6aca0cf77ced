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

Start at `factorize` and `_quantize_rows`. The column loop within a group is `search_gptq` in
`kernels/cpu/scalar_search.py`. As in `qtype.py`, a matrix is [N, K], with G groups in a row.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor
from torch.linalg import solve_triangular

from quantizers.kernels.cholesky import damped_cholesky, divide_in_place, flip_in_place
from quantizers.kernels.codebook import VECTOR_SIZE, Codebook
from quantizers.kernels.matmul import chunks, fast_dtype, linear
from quantizers.kernels.search import search_codebook, search_gptq
from quantizers.qtypes.candidates import candidates, choose_d_dmin, feedback_trials, only_candidate
from quantizers.qtypes.nearest import quantize_nearest
from quantizers.qtypes.qtype import Quantized, QuantType, d_dmin_by_group, grouped, stack_rows

# The search takes time quadratic in a group's width. Wider groups get their scales before the
# column loop, which then goes through them in segments of `SEGMENT_COLUMNS`.
MAX_SEARCH_WIDTH = 256
SEGMENT_COLUMNS = 32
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
    # A segment is what one call of the column loop quantizes: a group, or a part of a wide one.
    segments: list[tuple[int, slice]]  # the index of its group in a row, and its positions
    feedback: Tensor  # [K, K]: F, upper triangular with a unit diagonal
    pivots: Tensor  # [K]: Rⱼⱼ
    importance: Tensor  # [K]: diag(H) in the original order, like llama.cpp's imatrix

    @cached_property
    def loss_weights(self) -> Tensor:
        """Return Rⱼⱼ², scaled to at most 1."""
        return (self.pivots / self.pivots.max()) ** 2


def column_order_key(qtype: QuantType, columns: int) -> tuple[int, int]:
    """Return how many columns form a group, and how many are quantized at a time.

    Types that agree in both can share a `HessianFactor`.
    """
    return qtype.width(columns), VECTOR_SIZE if qtype.codebook else 1


def factorize(
    hessian: Tensor, qtype: QuantType, damping: float, scales: Tensor | None = None
) -> HessianFactor:
    """Choose the order of the columns, and factorize the damped Hessian in that order.

    With smoothing `scales`, the factor is for the inputs divided by them.
    """
    scales = hessian.new_ones(len(hessian)) if scales is None else scales
    importance = hessian.diagonal() / scales**2
    order, segments = _activation_order(importance.cpu(), *column_order_key(qtype, len(hessian)))
    order = order.to(hessian.device)
    # Cholesky gives H = LLᵀ with L lower triangular. Factorizing H in the reverse order, and then
    # reversing both axes of L, gives the upper triangular R. Dividing R's rows by the scales saves
    # a smoothed copy of H, which other targets share.
    upper = flip_in_place(damped_cholesky(hessian, damping, order.flip(0), scales))
    pivots = upper.div_(scales[order, None]).diagonal().clone()
    return HessianFactor(order, segments, upper.div_(pivots), pivots, importance)


def _activation_order(
    importance: Tensor, width: int, vector_size: int
) -> tuple[Tensor, list[tuple[int, slice]]]:
    """Return `HessianFactor.order` and `segments`: GPTQ's act-order, applied group by group.

    Groups are sorted by their largest diag(H), and the columns of each group by diag(H), both
    descending. The columns of a codebook's vector stay together.
    """
    groups = torch.arange(len(importance)).split(width)
    peaks = torch.stack([importance[columns].max() for columns in groups])
    segment_width = width if width <= MAX_SEARCH_WIDTH else SEGMENT_COLUMNS
    order, segments, start = [], [], 0
    for group in peaks.argsort(descending=True, stable=True).tolist():
        vectors = groups[group].view(-1, vector_size)
        vectors = vectors[importance[vectors].amax(1).argsort(descending=True, stable=True)]
        for columns in vectors.flatten().split(segment_width):
            order.append(columns)
            segments.append((group, slice(start, start + len(columns))))
            start += len(columns)
    return torch.cat(order), segments


def quantize_gptq(
    weight: Tensor, qtype: QuantType, factor: HessianFactor, drift: Tensor | None = None
) -> Quantized:
    """Quantize `weight` [N, K] by GPTQ.

    With a `drift` [N, K], the result approximates weight + drift · H⁻¹ instead. `methods/gptq`
    uses that to make a layer repair the error of the layers before it.
    """
    if qtype.transposed:
        return _quantize_transposed(weight, qtype, factor, drift)
    parts = []
    for rows in chunks(len(weight), weight.shape[1], CHUNK_ELEMENTS):
        row_drift = None if drift is None else drift[rows]
        parts.append(_quantize_rows(weight[rows].float(), qtype, factor, row_drift))
    return stack_rows(parts)


def _quantize_rows(
    weight: Tensor, qtype: QuantType, factor: HessianFactor, drift: Tensor | None
) -> Quantized:
    """Run GPTQ's loop over batches of columns, and over the groups in each batch."""
    search, groups = feedback_trials(qtype), grouped(weight, qtype)
    # A super-block's groups are not consecutive in the order, so a K-quant's d and dmin come from
    # the original weights. The loop then searches each group's integer scale and minimum.
    d_dmin = choose_d_dmin(qtype, groups, D_HEADROOM)
    group_d_dmin = d_dmin_by_group(qtype, d_dmin)
    # A group that is too wide to search in the loop keeps the scale that round-to-nearest finds.
    fixed = None
    if groups.shape[2] > MAX_SEARCH_WIDTH:
        fixed = quantize_nearest(weight, qtype, search, factor.importance)
    drift_shifts = None if drift is None else _drift_shifts(drift, factor)

    scales, offsets = weight.new_zeros(2, *groups.shape[:2])  # [N, G] each
    codes = weight.new_empty(weight.shape, dtype=torch.uint8)  # by position
    errors = weight.new_empty(weight.shape, dtype=fast_dtype(weight.device))  # by position
    segment_width = factor.segments[0][1].stop
    for batch in chunks(len(factor.segments), segment_width, BATCH_COLUMNS):
        segments = factor.segments[batch]
        start, stop = segments[0][1].start, segments[-1][1].stop
        # Carry the errors of all earlier batches to this batch.
        batch_feedback = factor.feedback[:start, start:stop]
        batch_carried = linear(errors[:, :start], batch_feedback.T.to(errors)).float()
        if drift_shifts is not None:
            batch_carried = drift_shifts[:, start:stop] + batch_carried
        batch_errors = torch.empty_like(batch_carried)  # in float32, unlike `errors`

        for group, positions in segments:
            in_batch = slice(positions.start - start, positions.stop - start)
            original = weight.gather(1, factor.order[positions].expand(len(weight), -1))
            # Add the errors of this batch's earlier groups.
            carried = batch_carried[:, in_batch].addmm(
                batch_errors[:, : in_batch.start],
                factor.feedback[start : positions.start, positions],
            )
            feedback = factor.feedback[positions, positions]
            loss_weights = factor.loss_weights[positions]

            # List the scales and offsets to try.
            if fixed:
                tried = only_candidate(fixed, group)
            else:
                # These values would add no loss: they solve (original − q) F + carried = 0. They
                # are the paper's updated weights at the moment when the loop reaches this group.
                updated = original + solve_triangular(feedback, carried, upper=True, left=False)
                shared = None if group_d_dmin is None else group_d_dmin[:, group]
                tried = candidates(qtype, updated, shared, search)

            # Quantize the group's columns under each candidate, and keep each row's best.
            if qtype.codebook:
                group_codes, residuals, best = _quantize_vectors(
                    qtype.codebook, updated, feedback, loss_weights, tried.steps
                )
                group_errors = residuals + original - updated
            else:
                inputs = original, carried, feedback, loss_weights, tried.steps, tried.bases
                group_codes, group_errors, best = search_gptq(qtype.levels, *inputs)
            codes[:, positions], batch_errors[:, in_batch] = group_codes, group_errors
            scales[:, group], offsets[:, group] = tried.select(best)
        errors[:, start:stop] = batch_errors

    codes = codes.gather(1, factor.order.argsort().expand_as(codes))  # back in the original order
    return Quantized(qtype, codes, scales.half(), offsets.half() if qtype.offset else None, d_dmin)


def _drift_shifts(drift: Tensor, factor: HessianFactor) -> Tensor:
    """Return what adding drift · H⁻¹ to the weights would add to each target, by position.

    That is drift · H⁻¹F. Since H = F diag(Rⱼⱼ²) Fᵀ, it equals drift · F⁻ᵀ / Rⱼⱼ², which takes one
    triangular solve where drift · H⁻¹ takes two.
    """
    ordered = drift.gather(1, factor.order.expand_as(drift))
    return divide_in_place(ordered, factor.feedback.T).div_(factor.pivots**2)


def _quantize_vectors(
    codebook: Codebook, updated: Tensor, feedback: Tensor, loss_weights: Tensor, steps: Tensor
) -> list[Tensor]:
    """Quantize one group to a codebook, by block LDLQ (QuIP#, arXiv 2402.04396).

    A vector's columns are quantized at once, so they cannot compensate for each other. With B the
    block diagonal of F, the feedback between vectors is then F B⁻¹, and a vector that misses its
    target by δ adds δ M δᵀ to the loss, where M is its block of B diag(Rⱼⱼ²) Bᵀ.

    Return the codes, `updated` − q, and the index of each row's best step.
    """
    vectors = list(chunks(len(feedback), 1, VECTOR_SIZE))
    within_vectors = torch.block_diag(*(feedback[vector, vector] for vector in vectors))
    between_vectors = solve_triangular(within_vectors, feedback, upper=True, left=False)
    metric = (within_vectors * loss_weights) @ within_vectors.T
    metrics = torch.cat([metric[vector, vector] for vector in vectors])
    # The kernel takes several groups in each row, and here it gets one.
    inputs = updated[:, None], between_vectors, metrics[None], steps[:, None]
    return [result[:, 0] for result in search_codebook(codebook, *inputs)]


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
