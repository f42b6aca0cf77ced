"""These functions quantize a layer's matrices, once their statistics are known."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial

import torch
from torch import Tensor

from quantizers.kernels.cholesky import damped_cholesky, solve_in_place
from quantizers.kernels.matmul import Matmul, row_chunks
from quantizers.methods.gptq.row_feedback import quantize_by_heads
from quantizers.methods.method import QuantizedLayer
from quantizers.model.params import Params
from quantizers.qtypes.error_feedback import (
    HessianFactor,
    factorize,
    order_widths,
    quantize_gptq,
)
from quantizers.qtypes.qtype import Quantized, QuantType, Stored

# These are multiples of the median of diag(H). Both are far heavier than GPTQ's usual 1% of the
# mean: lighter ones fit the calibration text better, and every other kind of text worse.
MIN_DAMPING = 0.5
RIDGE = 3.0
# A Hessian of few tokens is noisy. So between those two, the damping is this · columns / tokens.
DAMPING_GROWTH = 16.0
# An expert gets only tokens of its own kind, so few of them say more about those of another text.
EXPERT_DAMPING_GROWTH = 3.0
# A Hessian's Cholesky factors are kept for other targets only while they take less than this.
MAX_FACTOR_BYTES = 1 << 28


@dataclass(frozen=True)
class Hessian:
    """This is the Hessian of some matrices' inputs. It keeps its factorizations for reuse."""

    matrix: Tensor  # of the unsmoothed inputs
    tokens: int  # how many are summed in it
    scales: Tensor  # the smoothing scales of the input channels
    shared: bool = False  # other targets use it too
    damping_growth: float = DAMPING_GROWTH
    _factors: dict[tuple[int, ...], HessianFactor] = field(default_factory=dict)

    @property
    def damping(self) -> float:
        noise = self.damping_growth * self.matrix.shape[-1] / max(self.tokens, 1)
        return min(RIDGE, max(MIN_DAMPING, noise))

    def factor(self, qtype: QuantType) -> HessianFactor:
        """Return the factor for the smoothed inputs. Types with one column order share it."""
        columns = self.matrix.shape[-1]
        key = order_widths(qtype, columns, self.shared)
        if key not in self._factors:
            if len(self._factors) * self.matrix.nbytes >= MAX_FACTOR_BYTES:
                self.free_factors()
            self._factors[key] = factorize(
                self.matrix, qtype, self.damping, self.scales, self.shared
            )
        if self._factors[key].width != qtype.width(columns):
            self._factors[key] = replace(self._factors[key], width=qtype.width(columns))
        return self._factors[key]

    def free_factors(self) -> None:
        self._factors.clear()


def ridge_solve(rows: Tensor, hessian: Tensor, ridge: float = RIDGE) -> Tensor:
    """Overwrite `rows` with rows · (H + ridge·m·I)⁻¹, where m is the median of diag(H)."""
    return solve_in_place(rows, damped_cholesky(hessian, ridge))


def quantize_input_projections(
    originals: Mapping[str, Tensor],
    qtypes: Mapping[str, QuantType],
    hessian: Hessian,
    correction: Tensor | None,
    row_scales: Mapping[str, Tensor],
    row_hessians: Mapping[str, Tensor],
    matmul: Matmul,
) -> QuantizedLayer:
    """Quantize W + W · correction for each matrix W. One without a type is only smoothed.

    A stored matrix has its columns multiplied by `hessian.scales`, and its rows divided by its
    `row_scales`.
    """
    results: QuantizedLayer = {}
    for role, weight in originals.items():
        adjusted, qtype = weight.to(torch.float32, copy=True), qtypes.get(role)
        if qtype and correction is not None:
            adjusted += matmul(weight.to(correction.dtype), correction.T)
        results[role] = adjusted.mul_(hessian.scales[..., None, :])
        if role in row_scales:
            adjusted /= row_scales[role][..., None]
        if qtype:
            gptq = partial(quantize_gptq, qtype=qtype, factor=hessian.factor(qtype))
            rows = row_hessians.get(role)
            results[role] = (
                gptq(adjusted) if rows is None else quantize_by_heads(adjusted, rows, gptq)
            )
    return results


def quantize_output_projection(
    weight: Tensor, qtype: QuantType | None, hessian: Hessian, drift: Tensor | None = None
) -> Stored:
    """Quantize `weight + ridge_solve(drift, H)`. Without a type it is only smoothed.

    This frees the Hessian, unless it is shared.
    """
    scales = hessian.scales[..., None, :]
    if not qtype:
        return weight * scales
    adjusted = weight.to(torch.float32, copy=True)
    # Where the damping equals the ridge, GPTQ's own Cholesky factor solves for the drift too.
    # The ridge is then added to the smoothed Hessian, which changes the result only slightly.
    if drift is not None and hessian.damping < RIDGE:
        adjusted, drift = adjusted.add_(ridge_solve(drift, hessian.matrix)), None
    factor = hessian.factor(qtype)
    if not hessian.shared:
        hessian.matrix.untyped_storage().resize_(0)
    drift = None if drift is None else drift.div_(scales)
    return quantize_gptq(adjusted.mul_(scales), qtype, factor, drift)


def dequantize_projections(
    results: QuantizedLayer,
    params: Params,
    dtype: torch.dtype,
    scales: Tensor,
    row_scales: Mapping[str, Tensor],
) -> Params:
    """Return `params`, with the unsmoothed values of the results that are quantized."""
    dequantized = {
        role: dequantize_unsmoothed(matrix, dtype, scales, row_scales.get(role))
        for role, matrix in results.items()
        if isinstance(matrix, Quantized)
    }
    return params.replace(dequantized)


def dequantize_unsmoothed(
    matrix: Quantized, dtype: torch.dtype, scales: Tensor, row_scales: Tensor | None = None
) -> Tensor:
    """Dequantize a matrix, and take the smoothing scales of its columns and rows out again."""
    if scales.ndim == 2:  # a batch of experts
        batch = matrix.dequantize().unflatten(0, (len(scales), -1)).div_(scales[:, None])
        return (batch if row_scales is None else batch.mul_(row_scales[..., None])).to(dtype)
    if row_scales is None:
        row_scales = scales.new_ones(matrix.codes.shape[1 if matrix.qtype.transposed else 0])
    if matrix.qtype.transposed:
        stored = replace(matrix, qtype=matrix.qtype.stored)
        return dequantize_unsmoothed(stored, dtype, 1 / row_scales, 1 / scales).T
    values = scales.new_empty(matrix.codes.shape, dtype=dtype)
    for rows in row_chunks(values):
        values[rows] = matrix.rows(rows).dequantize().div_(scales).mul_(row_scales[rows, None])
    return values
