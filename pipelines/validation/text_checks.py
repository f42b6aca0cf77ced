"""Judging an engine's tokenizer, chat template and stop ids against the source's."""

from collections.abc import Sequence
from datetime import date

from converters.checkpoint.tokenizer import Tokenizer
from converters.engine_text import Messages
from pipelines.validation.checks import Check, check
from pipelines.validation.text_probe import Failure, TextAnswers, TextQuestions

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


def text_questions(tokenizer: Tokenizer, kind: str) -> TextQuestions:
    """PowerInfer knows one stop id."""
    stops = tokenizer.stops[:1] if kind == "powerinfer" else tokenizer.stops
    return TextQuestions(probe_texts(tokenizer), CHAT if tokenizer.chats else None, stops)


def text_checks(tokenizer: Tokenizer, asked: TextQuestions, seen: TextAnswers) -> list[Check]:
    return [
        tokenizer_check(tokenizer, seen["tokenizer"]),
        *([chat_check(tokenizer, seen["chat"])] if asked.chat else []),
        stops_check(tokenizer, asked.stops, seen["stops"]),
    ]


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


def _difference(found: list[int], expected: list[int]) -> str:
    pairs = enumerate(zip(found, expected, strict=False))
    at = next((i for i, (a, b) in pairs if a != b), min(len(found), len(expected)))
    shown = slice(at, at + 6)
    return f"from position {at} the engine has {found[shown]}, the source {expected[shown]}"
