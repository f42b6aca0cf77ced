"""Perplexity, KL divergence and top-1 agreement."""

import math
from typing import Any

import torch
from torch import Tensor


def divergence(expected: Tensor, found: Tensor) -> Tensor:
    """KL(expected ‖ found) for each row of log-probabilities."""
    return torch.linalg.vecdot(expected.exp(), expected - found)


def token_scores(expected: Tensor, logits: Tensor, answers: Tensor) -> Tensor:
    """[3, positions]: the loss, the KLD from `expected`, and whether the top ids agree."""
    found = logits.log_softmax(-1)
    loss = -found.gather(1, answers[:, None])[:, 0]
    agrees = found.argmax(-1) == expected.argmax(-1)
    return torch.stack([loss, divergence(expected, found), agrees]).double()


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
