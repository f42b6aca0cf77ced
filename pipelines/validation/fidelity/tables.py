"""Rows of the embedding and the head that belong to another token.

Special tokens can have rows so alike that a swap stays within the error of a 4-bit type.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from converters.readback.contents import FileTensor
from pipelines.validation.fidelity.channels import TINY, Channels, Outlier, distances
from quantizers.kernels.products import slabs

SUSPECTS = 64
# Another row must be this much nearer. No quantization error points so straight at one, and rows
# that are closer to each other than that error can be swapped at no cost.
NEARER = 0.8
# Float32 cannot tell smaller distances apart, as a share of the row's norm.
LEAST_DISTANCE = 0.01


def suspicion(rows: Channels) -> Tensor:
    """Return each row's error, in units of what rounding it should cost."""
    errors = distances(rows)
    telling = rows.resolved & (errors > LEAST_DISTANCE * rows.sizes.sqrt())
    return (errors / rows.noise.sqrt().clamp(min=TINY)).where(telling, 0)


def misplaced_rows(
    name: str, stored: FileTensor, source: Tensor, column_scales: Tensor, suspicions: Tensor
) -> Iterator[Outlier]:
    """Search the source for the rows that are nearest to the file's worst ones."""
    ids = suspicions.topk(min(SUSPECTS, int((suspicions > 0).sum()))).indices
    if not len(ids):
        return
    found = stored.taking(ids.numpy()).values()
    runs = slabs(*source.shape)
    apart = torch.cat([torch.cdist(found, source[run] * column_scales) for run in runs], 1)
    nearest = apart.min(1)
    wrong = (nearest.values < NEARER * apart[torch.arange(len(ids)), ids]).nonzero()
    if len(wrong):
        fault = f"is nearer the source's row {int(nearest.indices[wrong[0]])} than its own"
        yield Outlier((name,), "row", int(ids[wrong[0]]), len(wrong), fault)
