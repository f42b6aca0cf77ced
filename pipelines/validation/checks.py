"""Judging what an engine did: each function gives one named check, passed or not."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from converters.engine import Logits
from pipelines.recipe import Validation
from pipelines.validation.reference import WRONG_BASES
from pipelines.validation.scores import divergence

Check = dict[str, Any]

# For a file whose coarsest matrix has at least so many bits: the most KLD that passes by default.
DEFAULT_KLD = ((16, 0.05), (8, 0.15), (5, 0.5), (4, 1.0), (0, 2.5))
STEPWISE_KLD = 0.1


def check(name: str, passed: bool, detail: str) -> Check:
    return {"name": name, "passed": bool(passed), "detail": detail}


def quality_checks(kld: float, ratio: float, bits: int, limits: Validation) -> list[Check]:
    default = next(limit for least, limit in DEFAULT_KLD if bits >= least)
    max_kld = limits.max_kld or default
    # Where the source models the text well, the logarithm of the ratio is about the KLD.
    max_ratio = limits.max_perplexity_ratio or round(
        math.exp(1.25 * min(20, max(default, max_kld))), 2
    )
    return [
        check("kld", kld <= max_kld, f"{kld:.4f}; the limit is {max_kld:g}"),
        check(
            "perplexity",
            ratio <= max_ratio,
            f"{ratio:.3f} times the source's; the limit is {max_ratio:g}",
        ),
    ]


def rope_check(base: float, declared: float | None, kld: Tensor, rivals: Sequence[Tensor]) -> Check:
    """`kld` and `rivals` are one window's KLDs, from the source and from it with WRONG_BASES."""
    if declared is not None and not math.isclose(declared, base, rel_tol=1e-4):
        return check("rope", False, f"the file's RoPE base is {declared:g}, the source's {base:g}")
    for (factor, share), rival in zip(WRONG_BASES.items(), rivals, strict=True):
        gain = kld - rival
        if gain.mean() > max(
            share * float(kld.mean()), 3 * float(gain.std()) / len(gain) ** 0.5, 0.005
        ):
            detail = f"KLD {kld.mean():.4f} falls to {rival.mean():.4f} against a source"
            return check("rope", False, f"{detail} with the RoPE base {factor * base:g}")
    return check("rope", True, "no nearer to the source with another RoPE base")


def stepwise_check(at_once: Logits, one_by_one: Logits) -> Check:
    """Single tokens take other kernels, and the cache, which perplexity never runs."""
    expected, found = (torch.tensor(logits).log_softmax(-1) for logits in (at_once, one_by_one))
    kld = float(divergence(expected, found).mean().clamp(min=0))
    detail = f"KLD {kld:.4f} between token-by-token and prefill logits; the limit is {STEPWISE_KLD}"
    return check("stepwise", kld <= STEPWISE_KLD, detail)
