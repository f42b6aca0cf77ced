"""Perplexity, KL divergence and top-1 agreement."""

import math
from typing import Any

import torch
from torch import Tensor

from quantizers.products import slabs

SLAB_ELEMENTS = 1 << 19


def divergence(expected: Tensor, found: Tensor) -> Tensor:
    """KL(expected ‖ found) for each row of log-probabilities."""
    return torch.linalg.vecdot(expected.exp(), expected - found)


def token_scores(expected: Tensor, logits: Tensor, answers: Tensor) -> Tensor:
    """[3, positions]: the loss, the KLD from the `expected` logits, and top-1 agreement."""
    parts = []
    for rows in slabs(len(logits), logits.shape[1], SLAB_ELEMENTS):
        source, found = expected[rows].log_softmax(-1), logits[rows].log_softmax(-1)
        loss = -found.gather(1, answers[rows, None])[:, 0]
        agrees = found.max(-1).indices == source.max(-1).indices
        parts.append(torch.stack([loss, divergence(source, found), agrees]))
    return torch.cat(parts, dim=1).double()


def summarize(scores: Tensor, kinds: tuple[str, ...]) -> dict[str, Any]:
    """From [windows, 3, positions]. Standard errors are over tokens, as llama-perplexity's are."""
    tokens = scores.transpose(0, 1).flatten(1)
    loss, kld, top1 = tokens.mean(1).tolist()
    loss_error, kld_error, top1_error = (tokens.std(1) / tokens.shape[1] ** 0.5).tolist()
    perplexity = math.exp(min(loss, 600))
    figures = {
        "perplexity": perplexity,
        "perplexity_stderr": perplexity * loss_error,
        "kld": max(kld, 0.0),
        "kld_stderr": kld_error,
        "top1": top1,
        "top1_stderr": top1_error,
    }
    by_kind = {
        kind: float(scores[[k == kind for k in kinds], 1].mean()) for kind in dict.fromkeys(kinds)
    }
    return figures | ({"kld_by_kind": by_kind} if kinds else {})
