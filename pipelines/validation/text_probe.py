"""This module runs an engine's tokenizer and chat template in the child process."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

from converters.child import error_summary
from converters.format import Format
from converters.runtime.engine import Engine, EngineTokenizer
from converters.tokenizer.template import Messages, Tools
from converters.tokenizer.tokenizer import GREETING

T = TypeVar("T")
# Only the start of a template's error is compared: each engine prints quoted values differently.
ERROR_PREFIX_LENGTH = 16


@dataclass(frozen=True)
class TextInputs:
    """These are the texts, ids and conversations on which an engine's tokenizer is tested."""

    texts: list[str]  # to encode
    id_sequences: list[list[int]]  # to decode
    whitespace_texts: dict[str, str]  # by token that strips whitespace: a text with some beside it
    chats: list[Messages]
    tool_chats: list[tuple[Messages, Tools]]
    template_error: str | None  # the template's message, if it refuses every plain conversation
    stops: tuple[int, ...]  # the stop ids that the engine must know
    max_prefix: int  # how many ids the engine can put before a plain prompt
    special_pattern: re.Pattern[str] | None  # token strings that the engine treats as special

    @property
    def conversations(self) -> list[tuple[Messages, Tools | None]]:
        return [*((chat, None) for chat in self.chats), *self.tool_chats]


@dataclass(frozen=True)
class Failure:
    """A failure takes the place of a result when the engine raised an error."""

    reason: str


@dataclass(frozen=True)
class TokenizerResult:
    encoded: dict[str, list[int]]  # by text
    decoded: dict[tuple[int, ...], str]  # by ids
    prefix: list[int]  # the ids that start a plain prompt


@dataclass(frozen=True)
class StopResult:
    token: int
    stopped: bool
    printed: str


@dataclass(frozen=True)
class TextResults:
    """This is what an engine made of the `TextInputs`."""

    tokenizer: TokenizerResult | Failure
    whitespace_ids: dict[str, list[int] | Failure]  # by token, as in `whitespace_texts`
    chats: list[list[int] | Failure]  # the ids of each of the `conversations`
    parse_failure: Failure | None  # set only for a template that refuses plain conversations
    stops: Sequence[StopResult] | Failure = ()


def observe_text(engine: Engine, inputs: TextInputs) -> TextResults:
    """Run the tokenizer, the chat template and the stop ids of a loaded engine."""
    text = _attempt(engine.native_tokenizer)
    if isinstance(text, Failure):
        return TextResults(
            text, {}, [text] * len(inputs.conversations), parse_failure=text, stops=text
        )

    def try_stops() -> list[StopResult]:
        return [StopResult(i, engine.stops_on(i), text.decode([i])) for i in inputs.stops]

    return replace(probe_tokenizer(text, inputs), stops=_attempt(try_stops))


def probe_tokenizer(text: EngineTokenizer, inputs: TextInputs) -> TextResults:
    """Run everything but the stop ids, which need a loaded model."""

    def tokenize() -> TokenizerResult:
        encoded = {each: text.encode(each) for each in inputs.texts}
        decoded = {tuple(ids): text.decode(ids) for ids in inputs.id_sequences}
        return TokenizerResult(encoded, decoded, text.prefix())

    whitespace_ids = {k: _attempt(text.encode, v) for k, v in inputs.whitespace_texts.items()}
    chats = [_attempt(text.encode_chat, chat, tools) for chat, tools in inputs.conversations]
    return TextResults(_attempt(tokenize), whitespace_ids, chats, _parse_failure(text, inputs))


def observe_files(
    format_: Format, folder: Path, inputs: TextInputs
) -> Iterator[TextResults | Failure]:
    """Run `probe_tokenizer` on a folder that has a format's tokenizer files and no weights."""
    yield _attempt(lambda: probe_tokenizer(format_.engine.load_tokenizer(folder), inputs))


def _parse_failure(text: EngineTokenizer, inputs: TextInputs) -> Failure | None:
    """Return the engine's error if it cannot parse a template that refuses plain conversations.

    An engine that raises the template's own message has parsed it. A syntax error may contain that
    message too, but then as source code, after a quotation mark.
    """
    if inputs.template_error is None:
        return None
    try:
        text.encode_chat(GREETING)
    except Exception as error:
        message = re.escape(inputs.template_error[:ERROR_PREFIX_LENGTH])
        if not re.search(rf"""(?<!['"]){message}""", str(error)):
            return Failure(error_summary(error))
    return None


def _attempt(function: Callable[..., T], *arguments: object) -> T | Failure:
    try:
        return function(*arguments)
    except Exception as error:
        return Failure(error_summary(error))
