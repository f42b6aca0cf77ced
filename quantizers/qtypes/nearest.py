"""This module quantizes by round-to-nearest, with or without a search for each group's scale."""

from dataclasses import replace

import torch
from torch import Tensor

from quantizers.kernels.codebook import VECTOR_SIZE
from quantizers.kernels.matmul import GPU_CHUNK_ELEMENTS, chunks
from quantizers.kernels.search import search_codebook, search_nearest, uses_triton
from quantizers.qtypes.candidates import MINMAX, ScaleSearch, candidates, choose_d_dmin, rtn_search
from quantizers.qtypes.qtype import Quantized, QuantType, d_dmin_by_group, grouped, stack_rows

CHUNK_ELEMENTS = 1 << 20
CANDIDATE_VALUES = 6  # that `candidates` holds for each candidate, with its temporaries


def quantize_nearest(
    weight: Tensor, qtype: QuantType, search: ScaleSearch = MINMAX, importance: Tensor | None = None
) -> Quantized:
    """Round each weight to the nearest level, under its group's best candidate from `search`.

    The best candidate has the least squared error, weighted by each column's `importance` [K].
    """
    if qtype.transposed:
        # A group then lies within one column, so all of its weights are equally important.
        return replace(quantize_nearest(weight.T, qtype.stored, search), qtype=qtype)
    if importance is None:
        importance = torch.ones(weight.shape[1], device=weight.device)
    importance = grouped(importance, qtype)
    if uses_triton(weight.device) and not qtype.codebook:
        # The kernel does not copy a weight for each candidate, so a chunk can be far larger.
        listed = CANDIDATE_VALUES * len(importance) * len(search.step_factors)
        row_chunks = chunks(len(weight), weight.shape[1] + listed, GPU_CHUNK_ELEMENTS)
    else:
        row_chunks = chunks(len(weight), weight.shape[1], CHUNK_ELEMENTS)
    return stack_rows([_nearest_rows(weight[r], qtype, search, importance) for r in row_chunks])


def quantize_with_search(
    weight: Tensor, qtype: QuantType, importance: Tensor | None = None
) -> Quantized:
    """Round to nearest with the type's usual scale search, as `llama-quantize` does."""
    return quantize_nearest(weight, qtype, rtn_search(qtype), importance)


def _nearest_rows(
    weight: Tensor, qtype: QuantType, search: ScaleSearch, importance: Tensor
) -> Quantized:
    groups = grouped(weight.float(), qtype).contiguous()
    d_dmin = choose_d_dmin(qtype, groups, headroom=1.0)
    tried = candidates(qtype, groups, d_dmin_by_group(qtype, d_dmin), search)
    if qtype.codebook:
        # This is GPTQ's codebook search with a diagonal Hessian, which feeds no error back.
        relative = importance / importance.max().clamp(min=1e-30)
        metrics = relative.unflatten(1, (-1, VECTOR_SIZE)).diag_embed().flatten(1, 2)
        no_feedback = groups.new_zeros(groups.shape[2], groups.shape[2])
        codes, _, best = search_codebook(qtype.codebook, groups, no_feedback, metrics, tried.steps)
    else:
        codes, best = search_nearest(qtype.levels, groups, importance, tried.steps, tried.bases)
    scales, offsets = tried.select(best)
    codes = codes.flatten(1)[:, : weight.shape[1]]  # without the padding of a short last group
    return Quantized(qtype, codes, scales.half(), offsets.half() if qtype.offset else None, d_dmin)
