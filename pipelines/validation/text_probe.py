"""What an engine makes of text. It runs in the child process, and only observes."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from converters.child import summary
from converters.format import Format
from converters.running.engine import Engine, EngineText
from converters.tokenizer.template import Messages

TextAnswers = dict[str, Any]
Plain = tuple[list[list[int]], list[str], list[int]]  # the texts' ids, the runs' text, the prefix


@dataclass(frozen=True)
class TextQuestions:
    texts: list[str]
    runs: list[list[int]]  # to decode
    chats: list[Messages]
    stops: tuple[int, ...]  # that the engine must know
    most_prefix: int  # how many ids it can put before a plain prompt
    hidden: re.Pattern[str] | None  # spellings that it takes for special tokens


@dataclass(frozen=True)
class Failure:
    """Stands for an answer that the engine could not give."""

    reason: str


def observe_text(engine: Engine, asked: TextQuestions) -> TextAnswers:
    try:
        text = engine.text()
    except Exception as error:
        return dict.fromkeys(("tokenizer", "chat", "stops"), Failure(summary(error)))
    stops = _attempt(lambda: [(engine.stops_on(i), text.decode([i])) for i in asked.stops])
    return observe_tokenizer(text, asked) | {"stops": stops}


def observe_tokenizer(text: EngineText, asked: TextQuestions) -> TextAnswers:
    def plain() -> Plain:
        return [*map(text.encode, asked.texts)], [*map(text.decode, asked.runs)], text.prefix()

    chats = _attempt(lambda: [*map(text.encode_chat, asked.chats)])
    return {"tokenizer": _attempt(plain), "chat": chats}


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
