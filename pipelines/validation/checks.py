"""Judging what an engine did: each function gives one named check, passed or not."""

import math
from collections.abc import Sequence
from datetime import date
from typing import Any

import torch
from torch import Tensor

from converters.checkpoint.tokenizer import Tokenizer
from converters.engine import Logits, Messages
from pipelines.recipe import Validation
from pipelines.validation.probe import Failure
from pipelines.validation.reference import WRONG_BASES
from pipelines.validation.scores import divergence

Check = dict[str, Any]

# For a file whose coarsest matrix has at least so many bits: the most KLD that passes by default.
DEFAULT_KLD = ((16, 0.05), (8, 0.15), (5, 0.5), (4, 1.0), (0, 2.5))
STEPWISE_KLD = 0.1

TEXTS = (
    "Hello, world! It's a test.",
    "two  spaces,   three,\ta tab\nand\n\nnew lines",
    "Pi is 3.14159; 1234567890 is more than 42.",
    "你好，世界。今日は晴れです。",
    "Emoji: 🙂 🚀 ✅ and naïve café",
)
CHAT: Messages = [
    {"role": "user", "content": "Hello, who are you?"},
    {"role": "assistant", "content": "I am a model."},
    {"role": "user", "content": "你好! What is 12 + 30?"},
]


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


def probe_texts(tokenizer: Tokenizer) -> list[str]:
    return [*TEXTS, *(f"one{tokenizer.spelling(stop)}two" for stop in tokenizer.stops)]


def tokenizer_check(tokenizer: Tokenizer, found: Sequence[list[int]] | Failure) -> Check:
    if isinstance(found, Failure):
        return check("tokenizer", False, found.reason)
    texts = probe_texts(tokenizer)
    for text, ids in zip(texts, found, strict=True):
        if ids not in (expected := tokenizer.readings(text)):
            return check("tokenizer", False, f"{text!r}: {_difference(ids, expected[0])}")
    return check("tokenizer", True, f"the source's ids for all {len(texts)} texts")


def chat_check(tokenizer: Tokenizer, found: list[int] | Failure) -> Check:
    if isinstance(found, Failure):
        return check("chat", False, found.reason)
    expected = tokenizer.readings(tokenizer.chat(CHAT, today=date.today()))
    if found not in expected:
        return check("chat", False, _difference(found, expected[0]))
    prefix = list(tokenizer.prefix)
    if prefix and found[: 2 * len(prefix)] == 2 * prefix:
        return check("chat", False, f"the prompt starts with the prefix {prefix} twice")
    return check("chat", True, f"the source's {len(found)} ids for a three-turn prompt")


def stops_check(
    tokenizer: Tokenizer, stops: Sequence[int], found: Sequence[tuple[bool, str]] | Failure
) -> Check:
    if isinstance(found, Failure):
        return check("stops", False, found.reason)
    spellings = [tokenizer.spelling(stop) for stop in stops]
    for spelling, (stopped, printed) in zip(spellings, found, strict=True):
        if not stopped or printed:
            fault = f"prints {printed!r} for" if stopped else "does not stop on"
            return check("stops", False, f"the engine {fault} {spelling}")
    return check("stops", True, f"stops silently on {', '.join(spellings)}")


def stepwise_check(at_once: Logits, one_by_one: Logits) -> Check:
    """Single tokens take other kernels, and the cache, which perplexity never runs."""
    expected, found = (torch.tensor(logits).log_softmax(-1) for logits in (at_once, one_by_one))
    kld = float(divergence(expected, found).mean().clamp(min=0))
    detail = f"KLD {kld:.4f} between token-by-token and prefill logits; the limit is {STEPWISE_KLD}"
    return check("stepwise", kld <= STEPWISE_KLD, detail)


def _difference(found: list[int], expected: list[int]) -> str:
    pairs = enumerate(zip(found, expected, strict=False))
    at = next((i for i, (a, b) in pairs if a != b), min(len(found), len(expected)))
    shown = slice(at, at + 6)
    return f"from position {at} the engine has {found[shown]}, the source {expected[shown]}"
