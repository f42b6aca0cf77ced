"""Rounding a layer's matrices, once their statistics are known."""

from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from quantizers.grids.feedback import factorize, round_with_feedback
from quantizers.grids.grid import Grid, Quantized, Stored
from quantizers.kernels.products import linear, slabs
from quantizers.kernels.triangles import damped_cholesky, solve_in_place
from quantizers.model.layers import Block

# Multiples of the median diag(H). Both are heavy on purpose: lighter ones fit the calibration
# text better and every other kind of text worse.
DAMPING = 0.5
RIDGE = 3.0


def round_readers(
    originals: Block,
    grids: Mapping[str, Grid],
    hessian: Tensor,
    correction: Tensor,
    scales: Tensor,
    row_scales: Mapping[str, Tensor],
) -> tuple[dict[str, Stored], Block]:
    """As stored: columns multiplied by `scales`, and rows divided by theirs. And the values of the
    rounded ones without either, to compute on."""
    balance(hessian, scales)
    widths = {grids[part].width(len(scales)) for part in originals if part in grids}
    factors = {width: factorize(hessian, width, DAMPING) for width in widths}
    results: dict[str, Stored] = {}
    values = {}
    for part, weight in originals.items():
        divisors = row_scales.get(part, scales.new_ones(len(weight)))
        target = weight.to(torch.float32, copy=True)
        if part in grids:
            target += linear(weight.to(correction.dtype), correction.T)
        results[part] = target.mul_(scales).div_(divisors[:, None])
        if grid := grids.get(part):
            results[part] = q = round_with_feedback(target, grid, factors[grid.width(len(scales))])
            values[part] = _unbalanced(q, scales, divisors, correction.dtype)
    return results, values


def round_writer(
    target: Tensor, grid: Grid, hessian: Tensor, scales: Tensor, dtype: torch.dtype
) -> tuple[Quantized, Tensor]:
    """As stored, and to compute on. Frees `hessian`."""
    factor = factorize(balance(hessian, scales), grid.width(len(hessian)), DAMPING)
    hessian.untyped_storage().resize_(0)
    rounded = round_with_feedback(target.mul_(scales), grid, factor)
    return rounded, _unbalanced(rounded, scales, scales.new_ones(len(target)), dtype)


def solve(drift: Tensor, hessian: Tensor, ridge: float = RIDGE) -> Tensor:
    """drift · (H + ridge·m·I)⁻¹"""
    return solve_in_place(drift, damped_cholesky(hessian, ridge))


def balance(hessian: Tensor, scales: Tensor) -> Tensor:
    return hessian.div_(scales).div_(scales[:, None])


def _unbalanced(matrix: Quantized, scales: Tensor, divisors: Tensor, dtype: torch.dtype) -> Tensor:
    if matrix.grid.transposed:
        stored = replace(matrix, grid=matrix.grid.stored)
        return _unbalanced(stored, 1 / divisors, 1 / scales, dtype).T
    values = scales.new_empty(matrix.codes.shape, dtype=dtype)
    for rows in slabs(*values.shape):
        values[rows] = matrix.rows(rows).dequantize().div_(scales).mul_(divisors[rows, None])
    return values
