"""Distillation can help one kind of text and hurt another, so its result is judged on each."""

from collections.abc import Sequence

import torch
from torch import Tensor

# A smaller relative gain on so few sequences does not carry over to other text.
MIN_IMPROVEMENT = 0.01
STANDARD_ERRORS = 2
# Neighbouring tokens are correlated, and a kind has too few sequences for a standard error. So it
# is taken over runs of this many tokens.
RUN_TOKENS = 32


def objection(before: Tensor, after: Tensor, kinds: Sequence[str]) -> str | None:
    """Say why a result is not kept, given the KLDs [sequences, tokens] and each sequence's kind."""
    if not after.isfinite().all():
        return "it diverged"
    if after.mean() >= (1 - MIN_IMPROVEMENT) * before.mean():
        return f"it gains under {MIN_IMPROVEMENT:.0%}"
    runs = (after - before).tensor_split(max(2, before.shape[1] // RUN_TOKENS), dim=1)
    changes = torch.stack([run.mean(1) for run in runs], 1)
    for kind in dict.fromkeys(kinds):
        own = changes[[each == kind for each in kinds]].flatten()
        if own.mean() > STANDARD_ERRORS * own.std() / len(own) ** 0.5:
            return f"it is worse on {kind}"
    return None
