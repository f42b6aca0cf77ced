"""Smoothing moves magnitude between a layer's input channels and the columns that read them.

A channel is divided by its scale and its column is multiplied by it, so the float model is
unchanged (SmoothQuant, arXiv 2211.10438). The columns of a group share one quantization step. So a
small column gains precision by growing, and so does the column of an outlier channel. A smaller
outlier also suffers less when the engine quantizes its inputs to int8.
"""

from collections.abc import Iterable

import torch
from torch import Tensor

from quantizers.kernels.matmul import row_chunks

INPUT_POWER = 0.25
COLUMN_POWER = 0.6
# The scale of a dead column must stay bounded, since some engines compute in float16.
MAX_COLUMN_RATIO = 4.0


def column_rms(matrices: Iterable[Tensor]) -> Tensor:
    """Return each column's root mean square, relative to the median column's.

    Rows have their own quantization steps, so each row is normalized first.
    """
    squares = (m[..., rows, :].float().square() for m in matrices for rows in row_chunks(m))
    sums = [(s / s.sum(-1, keepdim=True).clamp_(min=1e-30)).sum(-2) for s in squares]
    rms = _relative(torch.stack(sums).sum(0)).sqrt_()
    return rms.clamp_(1 / MAX_COLUMN_RATIO, MAX_COLUMN_RATIO)


def channel_scales(hessian_diagonal: Tensor, columns: Tensor) -> Tensor:
    """Return the scales, given diag(H) and `column_rms`. The median channel keeps its size."""
    input_rms = ((1 + _relative(hessian_diagonal)) / 2).sqrt_()
    return input_rms**INPUT_POWER / columns**COLUMN_POWER


def smoothing_scales(hessian_diagonal: Tensor, matrices: Iterable[Tensor], smooth: bool) -> Tensor:
    """Return the scales of the input that the matrices share, or ones if smoothing is off."""
    if not smooth:
        return torch.ones_like(hessian_diagonal)
    return channel_scales(hessian_diagonal, column_rms(matrices))


def norm_scales(hessian_diagonal: Tensor, matrices: Iterable[Tensor], smooth: bool) -> Tensor:
    """Return the scales for a norm's output, with the common factor that changes it least.

    Quantization is blind to that factor, but a LoRA that reads the output at run time is not.
    """
    scales = smoothing_scales(hessian_diagonal, matrices, smooth)
    factor = (hessian_diagonal / scales**2).sum() / (hessian_diagonal / scales).sum()
    return scales * factor.nan_to_num(1.0)


def _relative(values: Tensor) -> Tensor:
    return (values / values.median(-1, keepdim=True).values).nan_to_num_(1.0, 1.0)
