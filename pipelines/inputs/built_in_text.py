"""Provide the calibration text for recipes that name none.

Calibrating on a narrow text overfits: the quantized model does well on that kind of text and badly
on others. So this one mixes prose, code, other languages, and chats in the model's own template.
"""

from contextlib import suppress
from functools import cache
from itertools import chain, cycle, islice
from pathlib import Path

from converters.files import read_text
from converters.tokenizer.template import MessagesRefusedError
from converters.tokenizer.tokenizer import Tokenizer
from quantizers.model.sampling import SeedPrompt

FOLDER = Path(__file__).parent / "calibration_texts"
# Each genre has a share of the passages, until it runs out, and a temperature for text that the
# model generates from them. A high temperature varies prose, but breaks code and answers.
GENRES = {"prose": (0.5, 1.05), "chats": (0.2, 0.9), "code": (0.17, 0.9), "languages": (0.13, 1.05)}
PASSAGE_SEPARATOR, TURN_SEPARATOR = "\n=====\n", "\n-----\n"
# This keeps a language that the vocabulary encodes byte by byte from crowding out the others.
MAX_PASSAGE_TOKENS = 400
PROMPT_TOKENS = 4


@cache
def passages() -> list[tuple[str, str]]:
    """Return (genre, text) pairs, interleaved so that every prefix of the list is a mix."""
    keyed = []
    for genre, (share, _) in GENRES.items():
        texts = read_text(FOLDER / f"{genre}.txt").strip().split(PASSAGE_SEPARATOR)
        keyed += [(index / share, genre, text) for index, text in enumerate(texts)]
    return [(genre, text) for _, genre, text in sorted(keyed)]


def built_in_ids(tokenizer: Tokenizer, count: int) -> list[int]:
    """Return the first `count` token ids of the built-in text, or all of them if it is shorter."""
    ids = (_encode(tokenizer, genre, text.split(TURN_SEPARATOR)) for genre, text in passages())
    return list(islice(chain.from_iterable(ids), count))


def seed_prompts(tokenizer: Tokenizer, count: int, length: int) -> list[SeedPrompt]:
    """Return prompts, with temperatures, that a model can continue to `length` ids.

    A prompt is a passage's first few tokens, or a chat's first user message. Some templates put a
    long system prompt before that. It loses its start, so that the answer gets half the length.
    """
    prompts = []
    for genre, text in passages()[:count]:
        ids = _encode(tokenizer, genre, text.split(TURN_SEPARATOR)[:1])
        prefix = len(tokenizer.prefix if genre == "chats" else tokenizer.text_prefix)
        opening = ids[prefix:][-length // 2 :] if genre == "chats" else ids[prefix:][:PROMPT_TOKENS]
        prompts.append((ids[:prefix] + opening, GENRES[genre][1]))
    return list(islice(cycle(prompts), count))


def _encode(tokenizer: Tokenizer, genre: str, turns: list[str]) -> list[int]:
    if genre == "chats" and tokenizer.supports_chat:
        roles = cycle(("user", "assistant"))
        messages = [{"role": role, "content": t} for role, t in zip(roles, turns, strict=False)]
        with suppress(MessagesRefusedError):
            text = tokenizer.render_chat(messages, add_generation_prompt=len(turns) == 1)
            return tokenizer.encode(text)
    return [*tokenizer.text_prefix, *tokenizer.encode("\n\n".join(turns))[:MAX_PASSAGE_TOKENS]]
