"""Rounding to the nearest level, with or without a search for each group's scale."""

from dataclasses import replace

import torch
from torch import Tensor

from quantizers.kernels import loops
from quantizers.kernels.codebook import VECTOR
from quantizers.kernels.matmul import chunks
from quantizers.qtypes.candidates import (
    PLAIN,
    Candidates,
    Trials,
    candidates,
    choose_d_dmin,
    search_trials,
)
from quantizers.qtypes.qtype import Quantized, QuantType, d_dmin_by_group, grouped, stack_rows

CHUNK_ELEMENTS = 1 << 20


def quantize_nearest(
    weight: Tensor, qtype: QuantType, trials: Trials = PLAIN, importance: Tensor | None = None
) -> Quantized:
    """Keep, for each group, the trial with the least squared error weighted by `importance` [K]."""
    if qtype.transposed:  # a group then lies within one column, and is all equally important
        return replace(quantize_nearest(weight.T, qtype.stored, trials), qtype=qtype)
    count, columns = weight.shape
    if importance is None:
        importance = torch.ones(columns, device=weight.device)
    importance = grouped(importance, qtype)

    def round_slab(slab: Tensor) -> Quantized:
        groups = grouped(slab.float(), qtype).contiguous()
        d_dmin = choose_d_dmin(qtype, groups, headroom=1.0)
        tried = candidates(qtype, groups, d_dmin_by_group(qtype, d_dmin), trials)
        codes, choices = _round_groups(qtype, groups, importance, tried)
        best = choices[..., None]
        scales, offsets = (t.gather(-1, best)[..., 0].half() for t in (tried.scales, tried.offsets))
        flat = codes.flatten(1)[:, :columns]
        return Quantized(qtype, flat, scales, offsets if qtype.offset else None, d_dmin)

    return stack_rows([round_slab(weight[rows]) for rows in chunks(count, columns, CHUNK_ELEMENTS)])


def _round_groups(
    qtype: QuantType, groups: Tensor, importance: Tensor, tried: Candidates
) -> tuple[Tensor, ...]:
    if not qtype.codebook:
        return loops.nearest(qtype.levels, groups, importance, tried.steps, tried.bases)
    relative = importance / importance.max().clamp(min=1e-30)
    metrics = relative.unflatten(1, (-1, VECTOR)).diag_embed().flatten(1, 2)
    unlinked = groups.new_zeros(groups.shape[2], groups.shape[2])
    codes, _, choices = loops.on_codebook(qtype.codebook, groups, unlinked, metrics, tried.steps)
    return codes, choices


def quantize_with_search(
    weight: Tensor, qtype: QuantType, importance: Tensor | None = None
) -> Quantized:
    return quantize_nearest(weight, qtype, search_trials(qtype), importance)
