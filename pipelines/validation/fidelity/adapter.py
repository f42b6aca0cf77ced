"""Whether a file holds an adapter's update, or is the base model's.

The update can be far smaller than the quantization error. But that error has next to no part along
the update, so the file's distance from the base is projected onto it: the result is 1 for the
merged weights, and 0 for the base's. Scales of rows and columns are fitted first, since smoothing
changes them and coarse types shrink them.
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
# The cosine between the quantization error and the update stays within this in one matrix, and
# within so many of its standard deviations for independent errors. GPTQ's are not independent.
MOST_COSINE, DEVIATIONS = 0.05, 6
# The mean cosine over many matrices stays within this.
MOST_MEAN_COSINE = 0.002
# Float32 cannot resolve a smaller update than this, relative to the matrix.
SMALLEST_UPDATE = 1e-5


@dataclass(frozen=True)
class Projection:
    """Inner products with the update of one matrix."""

    whole: float  # of the update itself
    in_bfloat16: float  # of what is left of it in a bfloat16 copy of the merged weights
    found: float  # of the file's difference from the base
    error: float  # of the quantization error, if it were parallel to the update
    elements: int


def sampled_rows(matrix: Tensor) -> Tensor:
    return matrix[:: ceil(matrix.numel() / SAMPLED_ELEMENTS)]


def project(found: Tensor, merged: Tensor, base: Tensor) -> Projection:
    merged, base = merged.float(), base.float()
    change, rounded = merged - base, merged.bfloat16().float() - base.bfloat16().float()
    if _dot(change, change) <= SMALLEST_UPDATE**2 * _dot(base, base):
        return Projection(0, 0, 0, 0, found.numel())
    kept = min(1, _dot(rounded, change) / _dot(change, change))

    scales = torch.ones(())
    for _ in range(2):
        scales = _refitted(found, merged, scales)
    from_merged, from_base = (found - w * _refitted(found, w, scales) for w in (merged, base))
    update = from_base - from_merged
    whole, error = _dot(update, update), min(_dot(x, x) for x in (from_merged, from_base))
    found_part = _dot(from_base, update)
    return Projection(whole, kept * whole, found_part, sqrt(whole * error), found.numel())


def adapter_check(projections: Mapping[str, Sequence[Projection]]) -> Check:
    """Judge the adapted matrices together, and then each alone."""
    every = [each for several in projections.values() for each in several]
    whole, found = sum(each.whole for each in every), sum(each.found for each in every)
    held = f"{found / max(whole, TINY):z.0%} of the adapter's update"
    lacking = [name for name, several in projections.items() if _is_nearer_the_base(several)]
    if lacking or _is_nearer_the_base(every):
        where = f" in matrices such as {lacking[0]}," if lacking else ","
        fault = f"it is nearer the base's weights than the merged ones{where} and holds {held}"
        return check("adapter", False, f"{fault}. It was made without this adapter, or lost it")
    if sum(each.in_bfloat16 for each in every) / 2 <= _margin(every):
        return check("adapter", True, "the update is too small to tell from quantization error")
    return check("adapter", True, f"it holds {held}")


def _is_nearer_the_base(projections: Sequence[Projection]) -> bool:
    """Other tools merge in bfloat16, so no more is asked than survives that."""
    shortfall = sum(each.in_bfloat16 / 2 - each.found for each in projections)
    return shortfall > _margin(projections)


def _margin(projections: Sequence[Projection]) -> float:
    """Return how far the quantization error can move the sum of these projections."""
    scatter = (p.error * max(MOST_COSINE, DEVIATIONS / sqrt(p.elements)) for p in projections)
    return hypot(*scatter) + MOST_MEAN_COSINE * sum(p.error for p in projections)


def _refitted(found: Tensor, weight: Tensor, scales: Tensor) -> Tensor:
    """Improve the scales by least squares, for each row and then for each column."""
    for dim in (1, 0):
        scaled = weight * scales
        sizes = vecdot(scaled, scaled, dim=dim).clamp_(min=TINY)
        scales = scales * (vecdot(found, scaled, dim=dim) / sizes).unsqueeze(dim)
    return scales


def _dot(a: Tensor, b: Tensor) -> float:
    return float(vecdot(a, b).double().sum())
