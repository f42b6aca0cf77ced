"""Judging what an engine did: each function gives one named check, passed or not."""

import math
from collections.abc import Sequence
from statistics import fmean

import torch

from converters.readback.contents import Contents
from converters.running.engine import Logits
from pipelines.recipe.sections import Validation
from pipelines.store.manifest import Check
from pipelines.validation.scores import mean_kld
from quantizers.model.decoder import Decoder
from quantizers.model.names import in_block

# For matrices of at least so many bits: the most KLD that passes by default. Plain rounding of a
# small model comes near it.
DEFAULT_KLD = ((16, 0.02), (8, 0.05), (6, 0.1), (5, 0.2), (4, 0.5), (3, 0.75), (0, 0.9))
LOOSEST_KLD = DEFAULT_KLD[-1][1]
STEPWISE_KLD = 0.1


def check(name: str, passed: bool, detail: str) -> Check:
    return Check(name=name, passed=bool(passed), detail=detail)


def default_limit(decoder: Decoder, contents: Contents, most_bits: int) -> float:
    """A mix's is the mean over its blocks' weights."""
    names = decoder.matrices()
    matrices = [t for n, t in contents.tensors.items() if in_block(n) and n in names]
    limits = [for_bits(DEFAULT_KLD, min(matrix.bits, most_bits)) for matrix in matrices]
    return round(fmean(limits, [math.prod(matrix.shape) for matrix in matrices]), 3)


def for_bits(limits: Sequence[tuple[int, float]], bits: int) -> float:
    return next(limit for least, limit in limits if bits >= least)


def quality_checks(kld: float, ratio: float, default: float, limits: Validation) -> list[Check]:
    max_kld = limits.max_kld or default
    # Where the source models the text well, the logarithm of the ratio is about the KLD.
    default_ratio = round(math.exp(1.25 * min(20, max(default, max_kld))), 2)
    max_ratio = limits.max_perplexity_ratio or default_ratio
    detail = f"{ratio:.3f} times the source's; the limit is {max_ratio:g}"
    return [
        check("kld", kld <= max_kld, f"{kld:.4f}; the limit is {max_kld:g}"),
        check("perplexity", ratio <= max_ratio, detail),
    ]


def stepwise_check(at_once: Logits, one_by_one: Logits) -> Check:
    """Single tokens take other kernels, and the cache, which perplexity never runs."""
    kld = mean_kld(torch.tensor(at_once), torch.tensor(one_by_one))
    detail = f"KLD {kld:.4f} between token-by-token and prefill logits; the limit is {STEPWISE_KLD}"
    return check("stepwise", kld <= STEPWISE_KLD, detail)
