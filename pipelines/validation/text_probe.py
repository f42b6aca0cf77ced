"""What an engine makes of text. It runs in the child process, and only observes."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from converters.engine import Engine
from converters.engine_text import Messages
from pipelines.child import summary

TextAnswers = dict[str, Any]


@dataclass(frozen=True)
class TextQuestions:
    texts: list[str]
    chat: Messages | None
    stops: tuple[int, ...]  # that the engine must know


@dataclass(frozen=True)
class Failure:
    """Stands for an answer that the engine could not give."""

    reason: str


def observe_text(engine: Engine, asked: TextQuestions) -> TextAnswers:
    seen = {"tokenizer": _attempt(lambda: [engine.text.encode(text) for text in asked.texts])}
    if chat := asked.chat:
        seen["chat"] = _attempt(lambda: engine.text.encode_chat(chat))
    seen["stops"] = _attempt(
        lambda: [(engine.stops_on(i), engine.text.printed(i)) for i in asked.stops]
    )
    return seen


def _attempt(ask: Callable[[], Any]) -> Any:
    try:
        return ask()
    except Exception as error:
        return Failure(summary(error))
