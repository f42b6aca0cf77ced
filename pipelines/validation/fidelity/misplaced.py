"""Rows that belong in another place.

The rows of special tokens, and neighbours in q and k, can be so alike that a swap stays within the
limits on a row's error.
"""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from torch.nn.functional import normalize

from pipelines.validation.fidelity.channels import TINY, Channels, Outlier
from quantizers.kernels.matmul import chunks

# So many rows are looked up, if their errors are so many times those of plain rounding.
SUSPECTS, LEAST_SUSPICION = 32, 1.25
# Another row's direction must be this much nearer. No quantization error points so straight at one.
NEARER = 0.7
# Float32 cannot tell smaller distances apart, as a share of the row's norm.
LEAST_DISTANCE = 0.01


def suspicion(rows: Channels) -> Tensor:
    """Return each row's error, in units of what rounding it should cost."""
    errors = rows.errors / rows.scales.square().clamp(min=TINY)
    telling = rows.resolved & (errors > LEAST_DISTANCE**2 * rows.sizes)
    return (errors / rows.noise.clamp(min=TINY)).sqrt().where(telling, 0)


def misplaced_rows(
    name: str,
    found: Callable[[Tensor], Tensor],
    source: Tensor,
    column_scales: Tensor,
    suspicions: Tensor,
) -> Iterator[Outlier]:
    """Search the source for the file's worst rows, which `found` gives by their indices."""
    ids = suspicions.topk(min(SUSPECTS, int((suspicions > LEAST_SUSPICION).sum()))).indices
    if not len(ids):
        return
    suspects, runs = normalize(found(ids)), chunks(*source.shape)
    cosines = torch.cat([suspects @ normalize(source[run] * column_scales).T for run in runs], 1)
    # One minus the cosine is half the squared distance between two directions.
    best, own = cosines.max(1), cosines[torch.arange(len(ids)), ids]
    wrong = (1 - best.values < NEARER**2 * (1 - own)).nonzero()
    if len(wrong):
        fault = f"is nearer the source's row {int(best.indices[wrong[0]])} than its own"
        yield Outlier((name,), "row", int(ids[wrong[0]]), len(wrong), fault)
