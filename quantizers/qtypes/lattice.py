"""Weights from quantization-aware training (QAT) already lie on a 4-bit lattice.

A group's largest weight need not have the largest code, so its scale cannot be read off as usual.
Quantizing such weights again would add as much error as training has removed.
"""

import torch
from torch import Tensor

from quantizers.kernels.matmul import row_chunks
from quantizers.qtypes.qtype import Quantized, grouped, integer_qtype, stack_rows

LATTICE = integer_qtype(4, 32)  # Q4_0
# Saving as bfloat16 moves a weight by up to 0.4%. Other weights are about 10% from any lattice.
MAX_ERROR = 0.005
SAMPLED_ROWS = 16


def on_lattice(weight: Tensor) -> bool:
    """Judge by a sample of the rows."""
    rows = weight[:: -(-len(weight) // SAMPLED_ROWS)].float()
    if rows.shape[1] % LATTICE.width(0):
        return False
    return bool((recover(rows).dequantize() - rows).norm() < MAX_ERROR * rows.norm())


def recover(weight: Tensor) -> Quantized:
    return stack_rows([_recover_rows(weight[rows].float()) for rows in row_chunks(weight)])


def _recover_rows(rows: Tensor) -> Quantized:
    """Try each level for a group's largest weight, and fit the scale to the codes that follow."""
    groups, lowest, highest = grouped(rows, LATTICE), LATTICE.levels[0], LATTICE.levels[-1]
    peaks = groups.take_along_dim(groups.abs().argmax(-1, keepdim=True), -1)
    best, least = torch.zeros_like(groups), torch.full_like(peaks, torch.inf)
    for level in range(lowest, 0):
        levels = (groups * (level / peaks)).nan_to_num_(0, 0, 0).round_().clamp_(lowest, highest)
        errors = (levels * _scales(groups, levels) - groups).square_().sum(-1, keepdim=True)
        best, least = torch.where(errors < least, levels, best), least.minimum(errors)
    codes = (best - lowest).flatten(1).to(torch.uint8)
    return Quantized(LATTICE, codes, _scales(groups, best)[..., 0].half())


def _scales(groups: Tensor, levels: Tensor) -> Tensor:
    squares = levels.square().sum(-1, keepdim=True).clamp_(min=1)
    return (groups * levels).sum(-1, keepdim=True) / squares
