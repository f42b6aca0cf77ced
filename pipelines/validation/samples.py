"""Sample replies, the source's and each artifact's. They are for reading, and decide no verdict."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile

import psutil
import torch

from converters.tokenizer.tokenizer import Tokenizer
from pipelines.inputs.model import Model, kept_weights
from pipelines.progress import step
from pipelines.store.cache import cached_json
from quantizers.model.sampling import sample

QUESTIONS = (
    "Why is the sky blue?",
    "Write a Python function that reverses a string.",
    "Suggest a name for a bakery, and say why.",
)
OPENINGS = ("The sky is blue because", "def reverse(text):", "The little bakery opened at")
MOST_TOKENS = 40
# So cold that the likeliest token is drawn.
GREEDY = 1e-6


@dataclass(frozen=True)
class Prompt:
    text: str
    ids: list[int]
    most_tokens: int


def prompt_ids(tokenizer: Tokenizer, text: str) -> list[int]:
    if tokenizer.chats:
        return tokenizer.encode(tokenizer.chat([{"role": "user", "content": text}]))
    return [*tokenizer.prefix, *tokenizer.encode(text)]


def sample_prompts(
    tokenizer: Tokenizer, window: int, context: int, given: Sequence[str] = ()
) -> list[Prompt]:
    """Those that fit in `context`. Short windows ask for a quick run, and get short replies."""
    most, texts = min(MOST_TOKENS, window // 4), QUESTIONS if tokenizer.chats else OPENINGS
    ids = {text: prompt_ids(tokenizer, text) for text in given or texts}
    return [Prompt(text, each, most) for text, each in ids.items() if len(each) + most < context]


def as_text(
    tokenizer: Tokenizer, prompts: Sequence[Prompt], replies: Sequence[Sequence[int]]
) -> dict[str, str]:
    """Each prompt's reply. One that was cut short ends in an ellipsis."""
    texts = {}
    for prompt, ids in zip(prompts, replies, strict=True):
        said = list(takewhile(lambda token: token not in tokenizer.stops, ids))
        texts[prompt.text] = tokenizer.codec.decode(said) + "…" * (len(said) == len(ids))
    return texts


def source_replies(model: Model, prompts: Sequence[Prompt]) -> dict[str, str]:
    """None for a source that would be read from disk again for every token."""
    source = model.source
    if not prompts or 2 * source.decoder.parameters > psutil.virtual_memory().total:
        return {}

    def compute() -> list[list[int]]:
        length = max(len(prompt.ids) + prompt.most_tokens for prompt in prompts)
        openers = [(prompt.ids, GREEDY) for prompt in prompts]
        size, random = source.tokenizer.size, torch.Generator().manual_seed(0)
        with step("Asking the source", length - 1) as tick:
            weights = kept_weights(model, model.cache)
            ids = sample(
                source.decoder, weights, openers, length, size, random, torch.float32, tick
            )
        return [
            row[len(p.ids) :][: p.most_tokens] for p, row in zip(prompts, ids.tolist(), strict=True)
        ]

    replies = cached_json(model.cache, "reference", (model.fingerprint, prompts), compute)
    return as_text(source.tokenizer, prompts, replies)
