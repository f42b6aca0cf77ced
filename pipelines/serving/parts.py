"""The parts of a chat reply: its reasoning, its answer, and its calls of tools."""

from collections.abc import Sequence
from dataclasses import dataclass

from pipelines.serving.dialects import Dialect, calls_start

THINK, END_THINK = "<think>", "</think>"


@dataclass(frozen=True)
class Form:
    thinking: bool = False  # the prompt has opened a thought
    dialect: Dialect | None = None  # where tools may be called
    tools: tuple[str, ...] = ()  # their names


@dataclass(frozen=True)
class ReplyParts:
    """As the reply goes on, each only grows."""

    reasoning: str = ""
    content: str = ""
    calls: str = ""


def thought_and_answer(form: Form, text: str) -> tuple[str, str | None]:
    """No answer while the thought is open."""
    text = text.lstrip()
    if not form.thinking and not text.startswith(THINK):
        return "", text
    thought, closed, answer = text.removeprefix(THINK).partition(END_THINK)
    return thought.lstrip(), answer.lstrip() if closed else None


def parts_of(form: Form, text: str, ended: bool) -> ReplyParts:
    """Until it has `ended`, what may turn out to be the start of a mark is held back."""
    if not ended and THINK.startswith(text.lstrip()):
        return ReplyParts()
    thought, answer = thought_and_answer(form, text)
    if answer is None:
        return ReplyParts(before_any(thought, [] if ended else [END_THINK]).rstrip())
    if not (dialect := form.dialect):
        return ReplyParts(thought.rstrip(), answer)
    calls = ""
    if (at := calls_start(dialect, form.tools, answer)) is not None:
        # The whitespace goes with the calls, which are given as text if they cannot be read.
        at = len(answer[:at].rstrip())
        answer, calls = answer[:at], answer[at:]
    elif not ended:
        answer = answer[: calls_start(dialect, form.tools, answer, possible=True)]
        answer = before_any(answer, [dialect.trigger]).rstrip()
    return ReplyParts(thought.rstrip(), answer.replace(dialect.trigger, ""), calls)


def before_any(text: str, words: Sequence[str]) -> str:
    """Without an end that could be the start of one of them."""
    nearest = max(0, len(text) - max(map(len, words), default=0))
    starts = (i for i in range(nearest, len(text)) if any(w.startswith(text[i:]) for w in words))
    return text[: next(starts, len(text))]
