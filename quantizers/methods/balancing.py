"""Scales that move size between a layer's input channels and the columns that read them.

A channel is divided by its scale and its column multiplied, so the float model is unchanged. The
columns of a group share one step: a small column gains precision by growing, and so does one whose
input is loud. A quieter input also suffers less when the engine rounds it to 8 bits, in blocks
whose largest value sets the step (as in SmoothQuant, arXiv 2211.10438).
"""

from collections.abc import Iterable

import torch
from torch import Tensor

from quantizers.kernels.matmul import chunks

INPUT_POWER = 0.25
COLUMN_POWER = 0.6
# Scales must not follow a dead column to infinity: some engines compute in float16.
WIDEST_COLUMN_RATIO = 4.0


def column_sizes(matrices: Iterable[Tensor]) -> Tensor:
    """Root mean squares, relative to the median. Rows have their own steps, so all count alike."""
    squares = (m[rows].float().square() for m in matrices for rows in chunks(*m.shape))
    shares = [(s / s.sum(1, keepdim=True).clamp_(min=1e-30)).sum(0) for s in squares]
    sizes = _relative(torch.stack(shares).sum(0)).sqrt_()
    return sizes.clamp_(1 / WIDEST_COLUMN_RATIO, WIDEST_COLUMN_RATIO)


def balancing_scales(energies: Tensor, sizes: Tensor) -> Tensor:
    """From diag(H) and `column_sizes`. The median channel keeps its size."""
    loudness = ((1 + _relative(energies)) / 2).sqrt_()
    return loudness**INPUT_POWER / sizes**COLUMN_POWER


def smoothing_scales(energies: Tensor, matrices: Iterable[Tensor], smooth: bool) -> Tensor:
    """Return the scales of the input that the matrices share, or ones if smoothing is off."""
    if not smooth:
        return torch.ones_like(energies)
    return balancing_scales(energies, column_sizes(matrices))


def norm_scales(energies: Tensor, matrices: Iterable[Tensor], smooth: bool) -> Tensor:
    """Return the scales for a norm's output, with the common factor that changes it least.

    Quantization is blind to that factor, but a LoRA that reads the output at run time is not.
    """
    scales = smoothing_scales(energies, matrices, smooth)
    factor = (energies / scales**2).sum() / (energies / scales).sum()
    return scales * factor.nan_to_num(1.0)


def _relative(values: Tensor) -> Tensor:
    return (values / values.median()).nan_to_num_(1.0, 1.0)
