"""This module generates the report's sample replies. They do not affect the verdict."""

from collections.abc import Mapping, Sequence
from itertools import takewhile

import psutil
import torch

from converters.tokenizer.tokenizer import Tokenizer
from pipelines.inputs.model import Model, preload_weights
from pipelines.progress import step
from pipelines.store.cache import cached_json
from pipelines.validation.probe import Prompt
from quantizers.model.sampling import sample

CHAT_PROMPTS = (
    "Why is the sky blue?",
    "Write a Python function that reverses a string.",
    "Suggest a name for a bakery, and say why.",
)
PLAIN_PROMPTS = ("The sky is blue because", "def reverse(text):", "The little bakery opened at")
REPLY_TOKENS = 40  # at most
# At this temperature the sampler always draws the most likely token.
GREEDY_TEMPERATURE = 1e-6


def prompt_ids(tokenizer: Tokenizer, text: str) -> list[int]:
    if tokenizer.supports_chat:
        return tokenizer.encode(tokenizer.render_chat([{"role": "user", "content": text}]))
    return [*tokenizer.prefix, *tokenizer.encode(text)]


def sample_prompts(
    tokenizer: Tokenizer, sequence_length: int, context: int, custom: Sequence[str] = ()
) -> list[Prompt]:
    """Return the prompts that fit in `context` with their replies.

    A user who validates on short sequences wants a quick run, and so gets short replies too.
    """
    length = min(REPLY_TOKENS, sequence_length // 4)
    texts = custom or (CHAT_PROMPTS if tokenizer.supports_chat else PLAIN_PROMPTS)
    prompts = (Prompt(text, prompt_ids(tokenizer, text), length) for text in dict.fromkeys(texts))
    return [prompt for prompt in prompts if len(prompt.ids) + length < context]


def decode_replies(tokenizer: Tokenizer, replies: Mapping[str, Sequence[int]]) -> dict[str, str]:
    """Decode each prompt's reply. One that was cut short ends in an ellipsis."""
    texts = {}
    for prompt, ids in replies.items():
        reply = list(takewhile(lambda token: token not in tokenizer.stops, ids))
        texts[prompt] = tokenizer.backend.decode(reply) + ("…" if len(reply) == len(ids) else "")
    return texts


def source_replies(model: Model, prompts: Sequence[Prompt]) -> dict[str, str]:
    """Return the source's replies, or none if it would be read from disk for every token."""
    source = model.source
    if not prompts or 2 * source.decoder.parameters > psutil.virtual_memory().total:
        return {}

    def compute() -> dict[str, list[int]]:
        length = max(len(prompt.ids) + prompt.max_tokens for prompt in prompts)
        starts = [(prompt.ids, GREEDY_TEMPERATURE) for prompt in prompts]
        size, random = source.tokenizer.size, torch.Generator().manual_seed(0)
        with step("Asking the source", length - 1) as tick:
            weights = preload_weights(model, model.cache)
            ids = sample(source.decoder, weights, starts, length, size, random, torch.float32, tick)
        rows = zip(prompts, ids.tolist(), strict=True)
        return {prompt.text: row[len(prompt.ids) :][: prompt.max_tokens] for prompt, row in rows}

    replies = cached_json(model.cache, "reference", (model.fingerprint, prompts), compute)
    return decode_replies(source.tokenizer, replies)
