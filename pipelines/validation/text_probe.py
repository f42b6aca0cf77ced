"""What an engine makes of text. It runs in the child process, and only observes."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from converters.child import summary
from converters.format import Format
from converters.running.engine import Engine, EngineText
from converters.tokenizer.template import Messages, Tools
from converters.tokenizer.tokenizer import GREETING

TextAnswers = dict[str, Any]
Plain = tuple[list[list[int]], list[str], list[int]]  # the texts' ids, the runs' text, the prefix
REFUSAL_CHARACTERS = 16  # the rest may quote values, which each engine prints in its own way


@dataclass(frozen=True)
class TextQuestions:
    texts: list[str]
    runs: list[list[int]]  # to decode
    spaced: dict[str, str]  # for each token that strips whitespace, a text that has some beside it
    chats: list[Messages]
    tool_chats: list[tuple[Messages, Tools]]
    refusal: str | None  # the template's own words, if it refuses every plain conversation
    stops: tuple[int, ...]  # that the engine must know
    most_prefix: int  # how many ids it can put before a plain prompt
    hidden: re.Pattern[str] | None  # spellings that it takes for special tokens

    @property
    def conversations(self) -> list[tuple[Messages, Tools | None]]:
        return [*((chat, None) for chat in self.chats), *self.tool_chats]


@dataclass(frozen=True)
class Failure:
    """Stands for an answer that the engine could not give."""

    reason: str


def observe_text(engine: Engine, asked: TextQuestions) -> TextAnswers:
    try:
        text = engine.text()
    except Exception as error:
        failure = Failure(summary(error))
        answers: TextAnswers = dict.fromkeys(("tokenizer", "refusal", "stops"), failure)
        return answers | {"chat": [failure] * len(asked.conversations), "spaced": []}
    stops = _attempt(lambda: [(engine.stops_on(i), text.decode([i])) for i in asked.stops])
    return observe_tokenizer(text, asked) | {"stops": stops}


def observe_tokenizer(text: EngineText, asked: TextQuestions) -> TextAnswers:
    def plain() -> Plain:
        return [*map(text.encode, asked.texts)], [*map(text.decode, asked.runs)], text.prefix()

    return {
        "tokenizer": _attempt(plain),
        "spaced": [_attempt(partial(text.encode, each)) for each in asked.spaced.values()],
        "chat": [_attempt(partial(text.encode_chat, *each)) for each in asked.conversations],
        "refusal": None if asked.refusal is None else _parse_failure(text, asked.refusal),
    }


def _parse_failure(text: EngineText, refusal: str) -> Failure | None:
    """An engine that refuses in the template's own words has parsed it.

    A syntax error may cite those words too, but then as source text, after a quotation mark.
    """
    try:
        text.encode_chat(GREETING)
    except Exception as error:
        if not re.search(rf"""(?<!['"]){re.escape(refusal[:REFUSAL_CHARACTERS])}""", str(error)):
            return Failure(summary(error))
    return None


def observe_files(
    kind: Format, folder: Path, asked: TextQuestions
) -> Iterator[TextAnswers | Failure]:
    """Of a folder that has a format's tokenizer, and no weights."""
    yield _attempt(lambda: observe_tokenizer(kind.engine.text_alone(folder), asked))


def _attempt(ask: Callable[[], Any]) -> Any:
    try:
        return ask()
    except Exception as error:
        return Failure(summary(error))
