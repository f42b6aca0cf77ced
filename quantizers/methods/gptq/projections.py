"""These functions quantize a layer's matrices, once their statistics are known."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from quantizers.kernels.cholesky import damped_cholesky, solve_in_place
from quantizers.kernels.matmul import Matmul, chunks
from quantizers.methods.gptq.row_feedback import quantize_by_heads
from quantizers.methods.method import QuantizedBlock
from quantizers.qtypes.error_feedback import column_order_key, factorize, quantize_gptq
from quantizers.qtypes.qtype import Quantized, QuantType

# These are multiples of the median of diag(H). Both are far heavier than GPTQ's usual 1% of the
# mean: lighter ones fit the calibration text better, and every other kind of text worse.
MIN_DAMPING = 0.5
RIDGE = 3.0
# A Hessian of few tokens is noisy. So between those two, the damping is this · columns / tokens.
DAMPING_GROWTH = 16.0
# This is a multiple of the median token's norm. All tokens attend to one that has massive
# activations, so it still counts for more than the others.
MAX_TOKEN_NORM = 4.0


@dataclass(frozen=True)
class InputStatistics:
    """The input projections of a layer, or of one expert, share these."""

    hessian: Tensor
    tokens: int  # how many are summed in the Hessian
    correction: Tensor  # (X − Y)ᵀY (H + ridge·m·I)⁻¹, so that the target is W + W · correction
    scales: Tensor  # the smoothing scales of the input channels


def damping_for(columns: int, tokens: int) -> float:
    return min(RIDGE, max(MIN_DAMPING, DAMPING_GROWTH * columns / max(tokens, 1)))


def token_norm_limit(vectors: Tensor) -> float:
    return MAX_TOKEN_NORM * float(torch.linalg.vector_norm(vectors, dim=-1).median())


def token_weights(vectors: Tensor, limit: float) -> Tensor:
    """Return the factors that clip each token's norm to `limit`, to weight it in a Hessian.

    The residual stream is normalized wherever it is read, so only relative errors matter. Without
    these weights, an output projection would spend all its columns on correcting the few tokens
    that have massive activations. And where quantization has given a token such activations by
    mistake, the correction would remove them from the tokens that need them too.
    """
    norms = torch.linalg.vector_norm(vectors, dim=-1, keepdim=True)
    return (limit / norms).nan_to_num_(1.0).clamp_(max=1)


def quantize_input_projections(
    originals: Mapping[str, Tensor],
    qtypes: Mapping[str, QuantType],
    inputs: InputStatistics,
    row_scales: Mapping[str, Tensor],
    row_hessians: Mapping[str, Tensor],
    matmul: Matmul,
) -> tuple[QuantizedBlock, dict[str, Tensor]]:
    """Return the matrices to store, and the unsmoothed values of the quantized ones.

    A stored matrix has its columns multiplied by `inputs.scales`, and its rows divided by its
    `row_scales`. A matrix without a quantization type is only smoothed.
    """
    scales, correction = inputs.scales, inputs.correction
    hessian = smooth_in_place(inputs.hessian, scales)
    damping = damping_for(len(hessian), inputs.tokens)
    # Types that visit the columns in the same order share a Cholesky factor.
    by_order = {
        column_order_key(qtypes[r], len(scales)): qtypes[r] for r in originals if r in qtypes
    }
    factors = {order: factorize(hessian, qtype, damping) for order, qtype in by_order.items()}
    results: QuantizedBlock = {}
    dequantized = {}
    for role, weight in originals.items():
        divisors = row_scales.get(role, scales.new_ones(len(weight)))
        target = weight.to(torch.float32, copy=True)
        if role in qtypes:
            target += matmul(weight.to(correction.dtype), correction.T)
        results[role] = target.mul_(scales).div_(divisors[:, None])
        if qtype := qtypes.get(role):
            gptq = partial(
                quantize_gptq, qtype=qtype, factor=factors[column_order_key(qtype, len(scales))]
            )
            if role in row_hessians:
                matrix = quantize_by_heads(target, row_hessians[role], gptq)
            else:
                matrix = gptq(target)
            results[role] = matrix
            dequantized[role] = dequantize_unsmoothed(matrix, correction.dtype, scales, divisors)
    return results, dequantized


def quantize_output_projection(
    weight: Tensor,
    drift: Tensor | None,
    qtype: QuantType,
    hessian: Tensor,
    tokens: int,
    scales: Tensor,
) -> Quantized:
    """Quantize the target `weight + ridge_solve(drift, hessian)`. This frees the Hessian."""
    damping, target = damping_for(len(hessian), tokens), weight.to(torch.float32, copy=True)
    # Where the damping equals the ridge, GPTQ's own Cholesky factor solves for the drift too.
    # The ridge is then added to the smoothed Hessian, which changes the target only slightly.
    if drift is not None and damping < RIDGE:
        target, drift = target.add_(ridge_solve(drift, hessian)), None
    factor = factorize(smooth_in_place(hessian, scales), qtype, damping)
    hessian.untyped_storage().resize_(0)
    drift = None if drift is None else drift.div_(scales)
    return quantize_gptq(target.mul_(scales), qtype, factor, drift)


def ridge_solve(rows: Tensor, hessian: Tensor, ridge: float = RIDGE) -> Tensor:
    """Overwrite `rows` with rows · (H + ridge·m·I)⁻¹, where m is the median of diag(H)."""
    return solve_in_place(rows, damped_cholesky(hessian, ridge))


def smooth_in_place(hessian: Tensor, scales: Tensor) -> Tensor:
    """Turn it, in place, into the Hessian of the inputs divided by `scales`."""
    return hessian.div_(scales).div_(scales[:, None])


def dequantize_unsmoothed(
    matrix: Quantized, dtype: torch.dtype, scales: Tensor, row_scales: Tensor | None = None
) -> Tensor:
    """Dequantize a matrix, and take the smoothing scales of its columns and rows out again."""
    if row_scales is None:
        row_scales = scales.new_ones(matrix.codes.shape[1 if matrix.qtype.transposed else 0])
    if matrix.qtype.transposed:
        stored = replace(matrix, qtype=matrix.qtype.stored)
        return dequantize_unsmoothed(stored, dtype, 1 / row_scales, 1 / scales).T
    values = scales.new_empty(matrix.codes.shape, dtype=dtype)
    for rows in chunks(*values.shape):
        values[rows] = matrix.rows(rows).dequantize().div_(scales).mul_(row_scales[rows, None])
    return values
