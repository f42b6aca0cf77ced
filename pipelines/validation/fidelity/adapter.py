"""This module checks that a file holds an adapter's update, and is not just the base model.

The update can be far smaller than the quantization error. But that error is nearly orthogonal to
the update, so the file's difference from the base is projected onto the update: the result is 1 for
the merged weights, and 0 for the base's. Scales of rows and columns are fitted first, since
smoothing changes them and low-bit types shrink them.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import ceil, hypot, sqrt

import torch
from torch import Tensor
from torch.linalg import vecdot

from pipelines.store.manifest import Check
from pipelines.validation.checks import check
from pipelines.validation.fidelity.channels import TINY

SAMPLED_ELEMENTS = 1 << 20
# In one matrix, the cosine between the quantization error and the update is bounded by the larger
# of MAX_COSINE, since GPTQ's errors are correlated, and this many standard deviations.
MAX_COSINE, DEVIATIONS = 0.05, 6
# The mean cosine over many matrices stays within this.
MAX_MEAN_COSINE = 0.002
# Float32 cannot resolve a smaller update than this, relative to the matrix.
MIN_UPDATE = 1e-5


@dataclass(frozen=True)
class Projection:
    """These are the inner products of one matrix's update with four other matrices."""

    total: float  # with itself
    in_bfloat16: float  # with what is left of it in a bfloat16 copy of the merged weights
    measured: float  # with the file's difference from the base
    error: float  # with the quantization error, if that were parallel to the update
    elements: int


def sample_rows(matrix: Tensor) -> Tensor:
    return matrix[:: ceil(matrix.numel() / SAMPLED_ELEMENTS)]


def project(actual: Tensor, merged: Tensor, base: Tensor) -> Projection:
    """Project the file's matrix, `actual`, onto the update from `base` to `merged`."""
    merged, base = merged.float(), base.float()
    change, rounded = merged - base, merged.bfloat16().float() - base.bfloat16().float()
    if _dot(change, change) <= MIN_UPDATE**2 * _dot(base, base):
        return Projection(0, 0, 0, 0, actual.numel())
    kept = min(1, _dot(rounded, change) / _dot(change, change))

    scales = torch.ones(())
    for _ in range(2):
        scales = _refit_scales(actual, merged, scales)
    from_merged, from_base = (actual - w * _refit_scales(actual, w, scales) for w in (merged, base))
    update = from_base - from_merged
    total, error = _dot(update, update), min(_dot(x, x) for x in (from_merged, from_base))
    measured = _dot(from_base, update)
    return Projection(total, kept * total, measured, sqrt(total * error), actual.numel())


def adapter_check(projections: Mapping[str, Sequence[Projection]]) -> Check:
    """Check the adapted matrices together, and then each alone."""
    combined = [each for group in projections.values() for each in group]
    total, measured = sum(each.total for each in combined), sum(each.measured for each in combined)
    amount = f"{measured / max(total, TINY):z.0%} of the adapter's update"
    missing = [name for name, group in projections.items() if _is_nearer_the_base(group)]
    if missing or _is_nearer_the_base(combined):
        where = f" in matrices such as {missing[0]}," if missing else ","
        problem = f"it is nearer the base's weights than the merged ones{where} and holds {amount}"
        return check("adapter", False, f"{problem}. It was made without this adapter, or lost it")
    if sum(each.in_bfloat16 for each in combined) / 2 <= _margin(combined):
        return check("adapter", True, "the update is too small to tell from quantization error")
    return check("adapter", True, f"it holds {amount}")


def _is_nearer_the_base(projections: Sequence[Projection]) -> bool:
    """Other tools merge in bfloat16, so only the part that survives that is required."""
    shortfall = sum(each.in_bfloat16 / 2 - each.measured for each in projections)
    return shortfall > _margin(projections)


def _margin(projections: Sequence[Projection]) -> float:
    """Return how far the quantization error can move the sum of these projections."""
    deviations = (p.error * max(MAX_COSINE, DEVIATIONS / sqrt(p.elements)) for p in projections)
    return hypot(*deviations) + MAX_MEAN_COSINE * sum(p.error for p in projections)


def _refit_scales(actual: Tensor, weight: Tensor, scales: Tensor) -> Tensor:
    """Improve the scales by least squares, for each row and then for each column."""
    for dim in (1, 0):
        scaled = weight * scales
        sq_norms = vecdot(scaled, scaled, dim=dim).clamp_(min=TINY)
        scales = scales * (vecdot(actual, scaled, dim=dim) / sq_norms).unsqueeze(dim)
    return scales


def _dot(a: Tensor, b: Tensor) -> float:
    return float(vecdot(a, b).double().sum())
