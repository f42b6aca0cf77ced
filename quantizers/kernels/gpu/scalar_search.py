"""This is `cpu/scalar_search.py` as torch operations, on all rows and candidates at once."""

import torch
from torch import Tensor

# These are `search.lookup_tables` on the GPU, and the lowest and highest levels.
LookupTables = tuple[Tensor, Tensor, tuple[int, int]]


def _table_indices(ends: tuple[int, int], x: Tensor) -> Tensor:
    low, high = ends
    return x.nan_to_num(low).clamp_(low, high).sub_(low).mul_(2).int()


def reciprocals(steps: Tensor) -> Tensor:
    return torch.where(steps != 0, 1 / steps, 0)


def search_nearest(
    tables: LookupTables, groups: Tensor, importance: Tensor, steps: Tensor, bases: Tensor
) -> tuple[Tensor, Tensor]:
    levels, codes, ends = tables
    steps, x = steps[..., None], groups[:, :, None] - bases[..., None]  # [N, G, C, width]
    indices = _table_indices(ends, x * reciprocals(steps))
    choices = ((x - steps * levels[indices]).square_() * importance[:, None]).sum(-1).argmin(-1)
    return codes[indices.take_along_dim(choices[..., None, None], 2)[:, :, 0]], choices


def search_gptq(
    tables: LookupTables,
    weights: Tensor,
    carried: Tensor,
    feedback: Tensor,
    loss_weights: Tensor,
    steps: Tensor,
    bases: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    levels, codes, ends = tables
    inverses = reciprocals(steps)
    # These are [width, N, C], and relative to the candidate's base.
    originals = weights.T.contiguous()[..., None] - bases
    targets = originals + carried.T.contiguous()[..., None]
    errors, indices = torch.empty_like(targets), torch.empty_like(targets, dtype=torch.int32)
    for j in range(len(targets)):
        indices[j] = _table_indices(ends, targets[j] * inverses)
        errors[j] = originals[j].addcmul(steps, levels[indices[j]], value=-1)
        targets[j + 1 :].addcmul_(feedback[j, j + 1 :, None, None], errors[j])
    residuals = targets.sub_(originals).add_(errors)
    choices = (residuals.square_() * loss_weights[:, None, None]).sum(0).argmin(-1)
    best = choices[None, :, None]
    indices, errors = (t.take_along_dim(best, 2)[..., 0].T for t in (indices, errors))
    return codes[indices], errors, choices
