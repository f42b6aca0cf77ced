"""Chat templates. They come from checkpoints, so they run in jinja's sandbox, within limits."""

import json
import re
from collections.abc import Callable, Mapping
from datetime import date
from functools import lru_cache, partial
from typing import Any, NoReturn

from jinja2 import Template
from jinja2.sandbox import ImmutableSandboxedEnvironment

from converters.errors import InputError
from converters.limits import LimitError, Result, limited

Messages = list[dict[str, str]]
Tools = list[dict[str, Any]]
OWN_VARIABLES = {"messages", "tools", "add_generation_prompt", "bos_token", "eos_token"}
LONGEST_TEMPLATE = 1 << 18
# A prompt may be this many times as long as its template and messages, and 64 Ki characters more.
MOST_GROWTH = 16
# Gemma 4's template looks through all the messages for each of them.
SECONDS_PER_PAIR, MOST_SECONDS = 2e-5, 30
CURE = "Name another in source.chat_template"

# As transformers sets it up.
_JINJA = ImmutableSandboxedEnvironment(
    trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
)
_JINJA.filters["tojson"] = partial(json.dumps, ensure_ascii=False)


class MessagesRefusedError(InputError):
    """The template is sound, but by its own rule does not take these messages."""


def _refuse(message: str) -> NoReturn:
    raise MessagesRefusedError(f"The chat template refuses the messages: {message!s:.1000}")


@lru_cache(64)
def _compile(template: str) -> Template:
    return _JINJA.from_string(template, {"raise_exception": _refuse})


def on_template(
    function: Callable[..., Result], template: str, *arguments: Any, seconds: float = 0
) -> Result:
    """Return `function(template, *arguments)`, within the limits. That is for rendering, and also
    for our own patterns, which take quadratic time on some text."""
    if len(template) > LONGEST_TEMPLATE:
        raise LimitError(f"The chat template has over {LONGEST_TEMPLATE:,} characters. {CURE}.")
    return limited("The chat template", CURE, function, template, *arguments, seconds=seconds)


def without_training_marks(template: str) -> str:
    """Only transformers knows `{% generation %}`, which marks the text to train on."""
    return re.sub(
        r"(\{%-?)\s*(end)?generation\s*(-?%\})",
        lambda tag: f"{tag[1]} {'endif' if tag[2] else 'if true'} {tag[3]}",
        template,
    )


def trimmed(template: str) -> str:
    """The same template for engines that keep the whitespace around block tags, or that drop the
    indent before an expression."""
    parts: list[str] = []
    for _, kind, text in _JINJA.lex(template):
        if text == "{{" and kind == "variable_begin" and parts:
            parts[-1] = re.sub(r"(?<=\n)[ \t]+\Z", r"{{ '\g<0>' }}", parts[-1])
        parts.append(text.rstrip() if kind in ("block_end", "comment_end") else text)
    return "".join(parts)


def render_chat(
    template: str,
    messages: Messages,
    prompt: bool,
    bos: str,
    eos: str,
    today: date,
    variables: Mapping[str, Any] | None = None,
) -> str:
    given = {"tools": None, "documents": None, **(variables or {})}
    given |= {"messages": messages, "add_generation_prompt": prompt}
    given |= {"bos_token": bos, "eos_token": eos, "strftime_now": today.strftime}
    seconds = min(SECONDS_PER_PAIR * len(messages) ** 2, MOST_SECONDS)
    try:
        return on_template(_rendered, template, given, seconds=seconds)
    except RecursionError:
        raise InputError("The messages or tools are nested too deeply. Flatten them.") from None


def _rendered(template: str, variables: dict[str, Any]) -> str:
    try:
        text = _compile(template).render(variables)
        longest = MOST_GROWTH * (len(template) + len(repr(variables))) + (1 << 16)
    except (InputError, MemoryError):
        raise
    except Exception as error:  # a template can call any method of a string or list
        raise InputError(f"The chat template fails ({error!s:.400}). {CURE}.") from None
    if len(text) > longest:
        raise LimitError(
            f"The chat template prints {len(text):,} characters, where the limit for these "
            f"messages is {longest:,}. {CURE}."
        )
    return text
