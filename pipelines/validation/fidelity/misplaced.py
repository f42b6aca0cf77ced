"""This module finds rows that are in the wrong place.

The rows of special tokens, and neighbours in q and k, can be so similar that a swap stays within
the limits on a row's error.
"""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from torch.nn.functional import normalize

from pipelines.validation.fidelity.channels import TINY, Channels, Violation
from quantizers.kernels.matmul import chunks

# At most this many rows are looked up, of those whose error is this many times round-to-nearest's.
MAX_CANDIDATES, MIN_ERROR_RATIO = 32, 1.25
# Another row's direction must be this much nearer. Quantization error does not point at one.
DISTANCE_RATIO = 0.7
# Float32 cannot tell smaller distances apart, as a fraction of the row's norm.
MIN_DISTANCE = 0.01


def error_ratios(rows: Channels) -> Tensor:
    """Return each row's error, relative to the error of round-to-nearest."""
    errors = rows.sq_errors / rows.scales.square().clamp(min=TINY)
    significant = rows.measurable & (errors > MIN_DISTANCE**2 * rows.sq_norms)
    return (errors / rows.noise.clamp(min=TINY)).sqrt().where(significant, 0)


def misplaced_rows(
    name: str,
    read_rows: Callable[[Tensor], Tensor],
    source: Tensor,
    column_scales: Tensor,
    ratios: Tensor,
) -> Iterator[Violation]:
    """Search the source for the file's worst rows, which `read_rows` returns by their indices."""
    ids = ratios.topk(min(MAX_CANDIDATES, int((ratios > MIN_ERROR_RATIO).sum()))).indices
    if not len(ids):
        return
    rows, parts = normalize(read_rows(ids)), chunks(*source.shape)
    cosines = torch.cat([rows @ normalize(source[part] * column_scales).T for part in parts], 1)
    # One minus the cosine is half the squared distance between two directions.
    best, in_place = cosines.max(1), cosines[torch.arange(len(ids)), ids]
    wrong = (1 - best.values < DISTANCE_RATIO**2 * (1 - in_place)).nonzero()
    if len(wrong):
        problem = f"is nearer the source's row {int(best.indices[wrong[0]])} than its own"
        yield Violation((name,), "row", int(ids[wrong[0]]), len(wrong), problem)
