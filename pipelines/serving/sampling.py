"""Choosing the next token. One way for all engines, so that an option means the same on each."""

from collections import Counter, deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from converters.running.engine import Logits

# Sorting a whole vocabulary takes as long as a small model's step.
LIKELY_FEW = 256
BLOCK = 256


@dataclass(frozen=True)
class SamplerOptions:
    temperature: float = 0
    top_k: int = 0  # 0: all
    top_p: float = 1
    min_p: float = 0
    presence_penalty: float = 0
    frequency_penalty: float = 0
    repetition_penalty: float = 1
    reach: int | None = None  # of that, in tokens of the prompt and the reply; None: all
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    seed: int | None = None


def sampler(how: SamplerOptions, prompt: Sequence[int] = ()) -> Callable[[Logits], int]:
    """For one reply. The options apply in the order in which they are read here."""
    random = np.random.default_rng(None if how.seed is None else how.seed % 2**64)
    counts: Counter[int] = Counter()
    history = deque(prompt, how.reach)

    def choose(logits: Logits) -> int:
        if how.logit_bias:
            logits = logits.copy()
            logits[list(how.logit_bias)] += np.fromiter(how.logit_bias.values(), np.float32)
        if history and how.repetition_penalty != 1:
            logits, seen, penalty = logits.copy(), list(set(history)), how.repetition_penalty
            logits[seen] *= np.where(logits[seen] > 0, 1 / penalty, penalty)
        if counts and (how.presence_penalty or how.frequency_penalty):
            logits, times = logits.copy(), np.fromiter(counts.values(), np.float32)
            logits[list(counts)] -= how.presence_penalty + how.frequency_penalty * times
        token = _draw(logits, how, random) if how.temperature > 1e-5 else int(logits.argmax())
        counts[token] += 1
        history.append(token)
        return token

    return choose


def _draw(logits: Logits, how: SamplerOptions, random: np.random.Generator) -> int:
    weights = np.exp((logits - logits.max()) / how.temperature)  # the likeliest has 1
    if 0 < how.top_k < len(weights):
        weights *= weights >= np.partition(weights, -how.top_k)[-how.top_k]
    if how.top_p < 1:
        weights *= weights >= _least_in_nucleus(weights, how.top_p * weights.sum())
    if how.min_p:
        weights *= weights >= how.min_p
    # First a block and then a token in it, since a running sum cannot be vectorised.
    blocks = np.pad(weights, (0, -len(weights) % BLOCK)).reshape(-1, BLOCK)
    block = _pick(blocks.sum(1), random)
    return block * BLOCK + _pick(blocks[block], random)


def _pick(weights: Logits, random: np.random.Generator) -> int:
    totals = weights.cumsum(dtype=np.float64)
    return int(totals.searchsorted(random.random() * totals[-1], side="right"))


def _least_in_nucleus(weights: Logits, mass: float) -> float:
    likely = np.partition(weights, -min(LIKELY_FEW, len(weights)))[-LIKELY_FEW:]
    falling = np.sort(likely if likely.sum() >= mass else weights)[::-1]
    return float(falling[min(int(falling.cumsum().searchsorted(mass)), len(falling) - 1)])
