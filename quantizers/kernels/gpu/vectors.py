"""`cpu/vectors.py` as torch operations, on all rows, steps and entries at once."""

import torch
from torch import Tensor

from quantizers.kernels.codebook import VECTOR, Codebook
from quantizers.kernels.gpu.batched import reciprocals
from quantizers.kernels.matmul import chunks

MOST_COSTS = 1 << 26


def quantize_vectors(
    book: Codebook, groups: Tensor, coupling: Tensor, metrics: Tensor, steps: Tensor
) -> tuple[Tensor, ...]:
    entries, levels = (groups.new_tensor(each) for each in (book.entries, book.levels))
    shifts = groups.new_tensor(book.shifts.T)[..., None]
    # [N, G, trials, patterns of shifts, width]
    each_step = steps[..., None, None].expand(-1, -1, -1, len(book.shifts), 1)
    scaled = groups[:, :, None, None] * reciprocals(each_step)
    chosen, losses = torch.empty_like(scaled), torch.zeros_like(each_step)
    for rows in chunks(len(groups), each_step[0].numel() * len(entries), MOST_COSTS):
        for vector in chunks(groups.shape[2], 1, VECTOR):
            done, metric = slice(vector.start), metrics[:, None, None, vector]
            errors = scaled[rows, ..., done] - chosen[rows, ..., done]
            aims = scaled[rows, ..., vector] + errors @ coupling[done, vector]
            weights = metric.diagonal(0, -2, -1)
            found = torch.stack([_nearest(book, entries, aims - s, weights) + s for s in shifts])
            misses = aims - found
            loss, best = ((misses[..., None] * metric).sum(-2) * misses).sum(-1, True).min(0, True)
            chosen[rows, ..., vector] = found.take_along_dim(best, 0)[0]
            losses[rows] += loss[0]
    picks = (losses * each_step**2).flatten(2).argmin(2, keepdim=True)
    kept = chosen.flatten(2, 3).take_along_dim(picks[..., None], 2)[:, :, 0]
    choices = picks // len(book.shifts)
    errors = groups - kept * steps.gather(2, choices)
    return torch.bucketize(kept, levels).to(torch.uint8), errors, choices[..., 0]


def _nearest(book: Codebook, entries: Tensor, x: Tensor, weights: Tensor) -> Tensor:
    signs = torch.where(x < 0, -1.0, 1.0) if book.signs else torch.ones_like(x)
    pulls, weights = (t.unflatten(-1, (-1, book.size)) for t in (x * signs * weights, weights))
    costs = weights @ entries.square().T - 2 * pulls @ entries.T
    least, best = costs.min(-1)
    if book.signs != "even":
        return entries[best].flatten(-2) * signs
    flips = pulls[..., :1] * entries[:, 0]
    for j in range(1, book.size):
        torch.minimum(flips, pulls[..., j, None] * entries[:, j], out=flips)
    dearer, flipped = costs.add_(flips, alpha=4).min(-1)
    odd = signs.prod(-1, keepdim=True) < 0
    sizes = entries[torch.where(odd & _is_least(dearer - least), flipped, best)].flatten(-2)
    return sizes * torch.where(odd & _is_least(pulls.flatten(-2) * sizes), -signs, signs)


def _is_least(values: Tensor) -> Tensor:
    """True in one place of the last axis."""
    return values.argmin(-1, keepdim=True) == torch.arange(values.shape[-1], device=values.device)
