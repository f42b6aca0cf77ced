"""All engines share this sampler, so that a sampling parameter means the same on each."""

from collections import Counter, deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from converters.runtime.engine import Logits

# Sorting a whole vocabulary takes as long as a small model's step, so top-p tries these first.
TOP_P_CANDIDATES = 256
CHUNK_SIZE = 256


@dataclass(frozen=True)
class SamplerOptions:
    temperature: float = 0
    top_k: int = 0  # 0 disables it
    top_p: float = 1
    min_p: float = 0
    presence_penalty: float = 0
    frequency_penalty: float = 0
    repetition_penalty: float = 1
    repeat_last_n: int | None = None  # the tokens that `repetition_penalty` covers; None for all
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    seed: int | None = None


def make_sampler(params: SamplerOptions, prompt: Sequence[int] = ()) -> Callable[[Logits], int]:
    """Return a function that samples each next token of one completion from its logits."""
    rng = np.random.default_rng(None if params.seed is None else params.seed % 2**64)
    counts: Counter[int] = Counter()
    history = deque(prompt, params.repeat_last_n)

    def sample(logits: Logits) -> int:
        logits = logits.copy()
        if params.logit_bias:
            logits[list(params.logit_bias)] += np.fromiter(params.logit_bias.values(), np.float32)
        if history and params.repetition_penalty != 1:
            seen, penalty = list(set(history)), params.repetition_penalty
            logits[seen] *= np.where(logits[seen] > 0, 1 / penalty, penalty)
        if counts and (params.presence_penalty or params.frequency_penalty):
            times = np.fromiter(counts.values(), np.float32)
            logits[list(counts)] -= params.presence_penalty + params.frequency_penalty * times
        token = _sample(logits, params, rng) if params.temperature > 1e-5 else int(logits.argmax())
        counts[token] += 1
        history.append(token)
        return token

    return sample


def _sample(logits: Logits, params: SamplerOptions, rng: np.random.Generator) -> int:
    # These are the probabilities, scaled so that the largest is 1.
    weights = np.exp((logits - logits.max()) / params.temperature)
    if 0 < params.top_k < len(weights):
        weights *= weights >= np.partition(weights, -params.top_k)[-params.top_k]
    if params.top_p < 1:
        weights *= weights >= _top_p_threshold(weights, params.top_p * weights.sum())
    if params.min_p:
        weights *= weights >= params.min_p
    # A cumulative sum cannot be vectorised, so draw a chunk first, and then a token within it.
    chunks = np.pad(weights, (0, -len(weights) % CHUNK_SIZE)).reshape(-1, CHUNK_SIZE)
    chunk = _multinomial(chunks.sum(1), rng)
    return chunk * CHUNK_SIZE + _multinomial(chunks[chunk], rng)


def _multinomial(weights: Logits, rng: np.random.Generator) -> int:
    totals = weights.cumsum(dtype=np.float64)
    return int(totals.searchsorted(rng.random() * totals[-1], side="right"))


def _top_p_threshold(weights: Logits, mass: float) -> float:
    """Return the smallest weight among the top tokens whose weights add up to `mass`."""
    top = np.partition(weights, -min(TOP_P_CANDIDATES, len(weights)))[-TOP_P_CANDIDATES:]
    descending = np.sort(top if top.sum() >= mass else weights)[::-1]
    return float(descending[min(int(descending.cumsum().searchsorted(mass)), len(descending) - 1)])
