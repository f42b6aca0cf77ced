"""The two inner loops as torch operations, on all rows and candidates at once."""

import torch
from torch import Tensor


def _slots(ends: tuple[int, int], x: Tensor) -> Tensor:
    low, high = ends
    return x.nan_to_num(low).clamp_(low, high).sub_(low).mul_(2).int()


def reciprocals(steps: Tensor) -> Tensor:
    return torch.where(steps != 0, 1 / steps, 0)


def quantize_nearest(
    levels: Tensor,
    codes: Tensor,
    ends: tuple[int, int],
    groups: Tensor,
    importance: Tensor,
    steps: Tensor,
    bases: Tensor,
) -> tuple[Tensor, Tensor]:
    steps, x = steps[..., None], groups[:, :, None] - bases[..., None]  # [N, G, trials, width]
    slots = _slots(ends, x * reciprocals(steps))
    choices = ((x - steps * levels[slots]).square_() * importance[:, None]).sum(-1).argmin(-1)
    return codes[slots.take_along_dim(choices[..., None, None], 2)[:, :, 0]], choices


def quantize_gptq(
    levels: Tensor,
    codes: Tensor,
    ends: tuple[int, int],
    weights: Tensor,
    carried: Tensor,
    coupling: Tensor,
    costs: Tensor,
    steps: Tensor,
    bases: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    inverses = reciprocals(steps)
    # [width, N, trials], all relative to the candidate's base.
    originals = weights.T.contiguous()[..., None] - bases
    aims = originals + carried.T.contiguous()[..., None]
    errors, slots = torch.empty_like(aims), torch.empty_like(aims, dtype=torch.int32)
    for j in range(len(aims)):
        slots[j] = _slots(ends, aims[j] * inverses)
        errors[j] = originals[j].addcmul(steps, levels[slots[j]], value=-1)
        aims[j + 1 :].addcmul_(coupling[j, j + 1 :, None, None], errors[j])
    misses = aims.sub_(originals).add_(errors)
    choices = (misses.square_() * costs[:, None, None]).sum(0).argmin(-1)
    slots, errors = (t.take_along_dim(choices[None, :, None], 2)[..., 0].T for t in (slots, errors))
    return codes[slots], errors, choices
