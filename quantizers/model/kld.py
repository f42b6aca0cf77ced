"""This module computes the KL divergence (KLD) between two models' next-token distributions."""

import torch
from torch import Tensor


def divergence(expected: Tensor, actual: Tensor) -> Tensor:
    """Return KL(expected ‖ actual) for each row of log-probabilities."""
    return torch.linalg.vecdot(expected.exp(), expected - actual)


def mean_kld(expected: Tensor, actual: Tensor) -> float:
    """Return the mean KLD between rows of logits. NaN logits give NaN, which meets no limit."""
    return float(divergence(expected.log_softmax(-1), actual.log_softmax(-1)).mean().clamp(min=0))
