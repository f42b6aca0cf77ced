"""These functions estimate how much quality a matrix loses in each quantization type."""

from bisect import bisect_left
from collections.abc import Sequence

import torch
from torch import Tensor

from quantizers.allocation.sensitivity import FEEDBACK, INPUT_GROUPS, NEAREST, Sensitivity
from quantizers.kernels.matmul import chunks
from quantizers.methods.method import Method
from quantizers.methods.rtn import rtn
from quantizers.qtypes.qtype import QuantType

SAMPLED_ROWS = 64


def relative_error(weight: Tensor, qtype: QuantType) -> float:
    """Return ‖Q − W‖² / ‖W‖², which takes the place of an estimated KLD when there is no text."""
    error = total = 0.0
    for rows in chunks(*weight.shape):
        chunk = weight[rows].float()
        error += float((rtn(chunk, qtype).dequantize() - chunk).square_().sum())
        total += float(chunk.square().sum())
    return error / max(total, 1e-30)


def matrix_klds(
    weight: Tensor,
    qtypes: Sequence[QuantType],
    sensitivity: Sensitivity,
    method: Method,
    correction: float = 1.0,
) -> list[float]:
    """Estimate the KLD that the matrix adds in each type.

    A row's importance is the KLD that an error as large as the row itself would cost. Some rows are
    sampled by importance and quantized. Their mean relative error, times the total importance, is
    the weights' share of the KLD, and `correction` multiplies it if the method has error feedback.
    The engine's int8 quantization of the matrix's inputs adds the rest.

    The rows are quantized without error feedback, which is quick. Feedback is modelled by the
    columns' factors instead, as `Sensitivity` explains.
    """
    mode = FEEDBACK if method.calibrated and method.calibrated.feedback else NEAREST
    # One matmul sums each row's squares with the columns' factors, and with each width's noise.
    column_weights = torch.cat([sensitivity.columns[mode, None], sensitivity.noise[mode]]).T
    sums = torch.cat([weight[s].float().square() @ column_weights for s in chunks(*weight.shape)])
    row_squares = sums[:, 0]
    # The noise was measured without the outlier tokens, as the rows' factors for FEEDBACK were.
    input_klds = sensitivity.rows[FEEDBACK] @ sums[:, 1:]  # for each of the INPUT_GROUPS

    cumulative = (sensitivity.rows[mode] * row_squares).double().cumsum(0)
    if not cumulative[-1] > 0:
        return [0.0] * len(qtypes)
    quantiles = (torch.arange(SAMPLED_ROWS) + 0.5) / SAMPLED_ROWS * cumulative[-1]
    sampled = torch.searchsorted(cumulative, quantiles)
    total_importance = cumulative[-1] * (correction if mode == FEEDBACK else 1)
    rows = weight[sampled] * sensitivity.scales[mode]
    columns = sensitivity.columns[mode] / sensitivity.scales[mode] ** 2

    def kld(qtype: QuantType) -> float:
        quantized = method.quantize_matrix(rows, qtype, columns)
        errors = (quantized.dequantize() - rows).square_() @ columns
        # An engine quantizes the inputs in groups as wide as the weights' widest.
        group = bisect_left(INPUT_GROUPS[:-1], qtype.super_block or qtype.group or 0)
        return float(total_importance * (errors / row_squares[sampled]).mean() + input_klds[group])

    return [kld(qtype) for qtype in qtypes]
