"""Rounding a layer's matrices, once their statistics are known."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from quantizers.kernels.cholesky import damped_cholesky, solve_in_place
from quantizers.kernels.matmul import chunks, layer_product
from quantizers.methods.gptq.heads import round_by_heads
from quantizers.model.layers import Block
from quantizers.qtypes.error_feedback import factorize, quantize_gptq, visiting
from quantizers.qtypes.qtype import Quantized, QuantType, Stored

# Multiples of the median diag(H). Both are heavy on purpose: lighter ones fit the calibration
# text better and every other kind of text worse.
LEAST_DAMPING = 0.5
RIDGE = 3.0
# A Hessian is the noisier, the fewer tokens it has for each column.
DAMPING_GROWTH = 16.0
# In medians. A long token is one that all others attend to, so it still counts for many.
LONGEST_TOKEN = 4.0


def damping_for(columns: int, tokens: int) -> float:
    return min(RIDGE, max(LEAST_DAMPING, DAMPING_GROWTH * columns / max(tokens, 1)))


def longest_token(stream: Tensor) -> float:
    return LONGEST_TOKEN * float(torch.linalg.vector_norm(stream, dim=-1).median())


def token_weights(vectors: Tensor, longest: float) -> Tensor:
    """For a writer's sums: what shortens each of the vectors to `longest`.

    The stream is normalised when read, so only relative errors count. Unweighted, the few tokens
    that are a hundred times longer than the rest would have all of a writer's columns bent to
    repair them. And one that rounding has made so long would have it unlearn to make any.
    """
    lengths = torch.linalg.vector_norm(vectors, dim=-1, keepdim=True)
    return (longest / lengths).nan_to_num_(1.0).clamp_(max=1)


def round_readers(
    originals: Block,
    qtypes: Mapping[str, QuantType],
    hessian: Tensor,
    tokens: int,
    correction: Tensor,
    scales: Tensor,
    row_scales: Mapping[str, Tensor],
    row_metrics: Mapping[str, Tensor],
) -> tuple[dict[str, Stored], Block]:
    """As stored: columns multiplied by `scales`, and rows divided by theirs. And the values of the
    rounded ones without either, to compute on."""
    balance(hessian, scales)
    orders = {
        visiting(qtypes[part], len(scales)): qtypes[part] for part in originals if part in qtypes
    }
    damping = damping_for(len(hessian), tokens)
    factors = {order: factorize(hessian, qtype, damping) for order, qtype in orders.items()}
    results: dict[str, Stored] = {}
    values = {}
    for part, weight in originals.items():
        divisors = row_scales.get(part, scales.new_ones(len(weight)))
        target = weight.to(torch.float32, copy=True)
        if part in qtypes:
            target += layer_product(weight.to(correction.dtype), correction.T)
        results[part] = target.mul_(scales).div_(divisors[:, None])
        if qtype := qtypes.get(part):
            factor = factors[visiting(qtype, len(scales))]
            round_rows = partial(quantize_gptq, qtype=qtype, factor=factor)
            if part in row_metrics:
                results[part] = q = round_by_heads(target, row_metrics[part], round_rows)
            else:
                results[part] = q = round_rows(target)
            values[part] = unbalanced(q, correction.dtype, scales, divisors)
    return results, values


def round_writer(
    weight: Tensor,
    drift: Tensor | None,
    qtype: QuantType,
    hessian: Tensor,
    tokens: int,
    scales: Tensor,
) -> Quantized:
    """Aimed at weight + `solve`(drift, hessian). Frees `hessian`."""
    damping, target = damping_for(len(hessian), tokens), weight.to(torch.float32, copy=True)
    if drift is not None and damping < RIDGE:  # otherwise one factor serves both
        target, drift = target.add_(solve(drift, hessian)), None
    factor = factorize(balance(hessian, scales), qtype, damping)
    hessian.untyped_storage().resize_(0)
    drift = None if drift is None else drift.div_(scales)
    return quantize_gptq(target.mul_(scales), qtype, factor, drift)


def solve(drift: Tensor, hessian: Tensor, ridge: float = RIDGE) -> Tensor:
    """drift · (H + ridge·m·I)⁻¹"""
    return solve_in_place(drift, damped_cholesky(hessian, ridge))


def balance(hessian: Tensor, scales: Tensor) -> Tensor:
    return hessian.div_(scales).div_(scales[:, None])


def unbalanced(
    matrix: Quantized, dtype: torch.dtype, scales: Tensor, divisors: Tensor | None = None
) -> Tensor:
    """Its values, to compute on."""
    if divisors is None:
        divisors = scales.new_ones(matrix.codes.shape[matrix.qtype.transposed])
    if matrix.qtype.transposed:
        stored = replace(matrix, qtype=matrix.qtype.stored)
        return unbalanced(stored, dtype, 1 / divisors, 1 / scales).T
    values = scales.new_empty(matrix.codes.shape, dtype=dtype)
    for rows in chunks(*values.shape):
        values[rows] = matrix.rows(rows).dequantize().div_(scales).mul_(divisors[rows, None])
    return values
