"""This module defines the `kld`, `perplexity` and `stepwise` checks, and their default limits."""

import math
from collections.abc import Sequence
from statistics import fmean

import torch

from converters.readback.contents import Contents
from converters.runtime.engine import Logits
from pipelines.recipe.sections import Validation
from pipelines.store.manifest import Check
from quantizers.model.decoder import Decoder
from quantizers.model.kld import mean_kld

# The highest KLD that passes by default, as a table for `for_bits`. A small model that is quantized
# by round-to-nearest comes close to it.
DEFAULT_KLD = ((16, 0.02), (8, 0.05), (6, 0.1), (5, 0.2), (4, 0.5), (3, 0.75), (0, 0.9))
STEPWISE_KLD = 0.1


def check(name: str, passed: bool, detail: str) -> Check:
    return Check(name=name, passed=bool(passed), detail=detail)


def default_max_kld(decoder: Decoder, contents: Contents | None, max_bits: int) -> float:
    """Return the mean limit over the blocks' weights, counting none as wider than `max_bits`."""
    if contents is None:  # the file could not be read back, so it gets the loosest limit
        return for_bits(DEFAULT_KLD, 0)
    matrices = [contents.tensors[name] for name in decoder.projections()]
    limits = [for_bits(DEFAULT_KLD, min(matrix.bits, max_bits)) for matrix in matrices]
    return round(fmean(limits, [math.prod(matrix.shape) for matrix in matrices]), 3)


def for_bits(limits: Sequence[tuple[int, float]], bits: int) -> float:
    """Look `bits` up in a table of (minimum bits, limit), which starts with the widest."""
    return next(limit for min_bits, limit in limits if bits >= min_bits)


def quality_checks(kld: float, ratio: float, default: float, settings: Validation) -> list[Check]:
    """Check the KLD, and the `ratio` of the perplexity to the source's."""
    max_kld = settings.max_kld or default
    # Where the source models the text well, the logarithm of the ratio is about the KLD.
    default_ratio = round(math.exp(1.25 * min(20, max(default, max_kld))), 2)
    max_ratio = settings.max_perplexity_ratio or default_ratio
    detail = f"{ratio:.3f} times the source's; the limit is {max_ratio:g}"
    return [
        check("kld", kld <= max_kld, f"{kld:.4f}; the limit is {max_kld:g}"),
        check("perplexity", ratio <= max_ratio, detail),
    ]


def stepwise_check(prefill: Logits, stepwise: Logits) -> Check:
    """Check decoding, which uses the KV cache and other kernels than the scored prefill does."""
    kld = mean_kld(torch.tensor(prefill), torch.tensor(stepwise))
    detail = f"KLD {kld:.4f} between token-by-token and prefill logits; the limit is {STEPWISE_KLD}"
    return check("stepwise", kld <= STEPWISE_KLD, detail)
