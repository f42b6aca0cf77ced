"""This module computes perplexity, KL divergence and top-1 agreement."""

import math
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from pipelines.validation.uncertainty import standard_error
from quantizers.kernels.matmul import chunks
from quantizers.model.kld import divergence

CHUNK_ELEMENTS = 1 << 19


def token_scores(expected: Tensor, logits: Tensor, labels: Tensor) -> Tensor:
    """Return [3, positions]: the loss, the KLD from the `expected` logits, and top-1 agreement."""
    parts = []
    for rows in chunks(len(logits), logits.shape[1], CHUNK_ELEMENTS):
        source, actual = expected[rows].log_softmax(-1), logits[rows].log_softmax(-1)
        loss = -actual.gather(1, labels[rows, None])[:, 0]
        agrees = actual.max(-1).indices == source.max(-1).indices
        parts.append(torch.stack([loss, divergence(source, actual), agrees]))
    return torch.cat(parts, dim=1).double()


def summarize(sequences: list[Tensor], kinds: tuple[str, ...] = ()) -> dict[str, Any]:
    """Reduce the `token_scores` of each sequence to the manifest's figures, under its keys."""
    scores = torch.stack(sequences)
    losses, klds, agreements = scores.mean(2).T.tolist()
    perplexity = math.exp(min(fmean(losses), 600))
    is_kind = {kind: [other == kind for other in kinds] for kind in kinds}
    return {
        "perplexity": perplexity,
        "perplexity_stderr": standard_error([perplexity * loss for loss in losses]),
        "kld": max(fmean(klds), 0.0),
        "kld_stderr": standard_error(klds),
        "top1": fmean(agreements),
        "top1_stderr": standard_error(agreements),
        "kld_by_window": klds,
        "kld_by_kind": {kind: float(scores[mask, 1].mean()) for kind, mask in is_kind.items()},
    }
