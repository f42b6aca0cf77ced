"""This is `cpu/codebook_search.py` as torch operations, on all rows, steps and entries at once."""

from functools import cache

import torch
from torch import Tensor

from quantizers.kernels.codebook import VECTOR_SIZE, Codebook
from quantizers.kernels.gpu.scalar_search import reciprocals
from quantizers.kernels.matmul import chunks, constant

# Rows are taken in chunks, so that at most this many entries' costs are held at once.
MAX_COSTS = 1 << 26


@cache
def book_tables(device: torch.device, book: Codebook) -> tuple[Tensor, Tensor]:
    """Return the entries as columns, and `Codebook.shifts`."""
    entries = torch.tensor(book.entries.T, dtype=torch.float32).contiguous()
    return entries.to(device), torch.from_numpy(book.shifts).to(device)


def search_codebook(
    book: Codebook, groups: Tensor, feedback: Tensor, metrics: Tensor, steps: Tensor
) -> tuple[Tensor, ...]:
    entries, shifts = book_tables(groups.device, book)
    entries, shifts, levels = entries.T, shifts.T[..., None], constant(book.levels, groups.device)
    # The axes are [N, G, candidate steps, rows of `book.shifts`, width].
    each_step = steps[..., None, None].expand(-1, -1, -1, len(book.shifts), 1)
    scaled = groups[:, :, None, None] * reciprocals(each_step)
    chosen, losses = torch.empty_like(scaled), torch.zeros_like(each_step)
    for rows in chunks(len(groups), each_step[0].numel() * len(entries), MAX_COSTS):
        for vector in chunks(groups.shape[2], 1, VECTOR_SIZE):
            earlier, metric = slice(vector.start), metrics[:, None, None, vector]
            errors = scaled[rows, ..., earlier] - chosen[rows, ..., earlier]
            targets = scaled[rows, ..., vector] + errors @ feedback[earlier, vector]
            weights = metric.diagonal(0, -2, -1)
            by_shift = [_nearest_vector(book, entries, targets - s, weights) + s for s in shifts]
            nearest = torch.stack(by_shift)
            deltas = targets - nearest
            terms = (deltas[..., None] * metric).sum(-2) * deltas
            loss, best = terms.sum(-1, keepdim=True).min(0, keepdim=True)
            chosen[rows, ..., vector] = nearest.take_along_dim(best, 0)[0]
            losses[rows] += loss[0]
    picks = (losses * each_step**2).flatten(2).argmin(2, keepdim=True)
    best_levels = chosen.flatten(2, 3).take_along_dim(picks[..., None], 2)[:, :, 0]
    choices = picks // len(book.shifts)
    errors = groups - best_levels * steps.gather(2, choices)
    return torch.bucketize(best_levels, levels).to(torch.uint8), errors, choices[..., 0]


def _nearest_vector(book: Codebook, entries: Tensor, x: Tensor, weights: Tensor) -> Tensor:
    """Return the storable vector of levels with the least Σ weightsⱼ (xⱼ − levelⱼ)²."""
    signs = torch.where(x < 0, -1.0, 1.0) if book.signs else torch.ones_like(x)
    weighted = (x * signs * weights).unflatten(-1, (-1, book.size))
    weights = weights.unflatten(-1, (-1, book.size))
    # The term Σ weightsⱼ xⱼ² is the same for all entries, and is left out.
    costs = weights @ entries.square().T - 2 * weighted @ entries.T
    least, best = costs.min(-1)
    if book.signs != "even":
        return entries[best].flatten(-2) * signs
    # With an odd number of minuses, one level takes the wrong sign, where that costs least.
    flips = weighted[..., :1] * entries[:, 0]
    for j in range(1, book.size):
        torch.minimum(flips, weighted[..., j, None] * entries[:, j], out=flips)
    least_flipped, flipped = costs.add_(flips, alpha=4).min(-1)
    odd = signs.prod(-1, keepdim=True) < 0
    levels = entries[torch.where(odd & _argmin_mask(least_flipped - least), flipped, best)].flatten(
        -2
    )
    return levels * torch.where(odd & _argmin_mask(weighted.flatten(-2) * levels), -signs, signs)


def _argmin_mask(values: Tensor) -> Tensor:
    """Return a mask that is true at the argmin of the last axis, and only there."""
    return values.argmin(-1, keepdim=True) == torch.arange(values.shape[-1], device=values.device)
