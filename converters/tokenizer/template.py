"""Render chat templates. They are untrusted, so they run in Jinja's sandbox, within limits."""

import json
import re
from collections.abc import Callable, Mapping
from datetime import date
from functools import lru_cache, partial
from typing import Any, NoReturn

from jinja2 import Environment, Template
from jinja2.sandbox import ImmutableSandboxedEnvironment

from converters.errors import InputError
from converters.limits import LimitError, Result, run_limited

Messages = list[dict[str, str]]
Tools = list[dict[str, Any]]
RESERVED_VARIABLES = {"messages", "tools", "add_generation_prompt", "bos_token", "eos_token"}
MAX_TEMPLATE_LENGTH = 1 << 18
# A prompt may be this many times as long as its template and messages, and 64 Ki characters more.
MAX_GROWTH = 16
# Gemma 4's template loops over all messages for each message, so the time limit is quadratic.
SECONDS_PER_PAIR, MAX_SECONDS = 2e-5, 30
FIX = "Name another in source.chat_template"
TOO_DEEP = "The messages or tools are nested too deeply. Flatten them."

# The environment has the same settings as in transformers.
_JINJA = ImmutableSandboxedEnvironment(
    trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
)
_JINJA.filters["tojson"] = partial(json.dumps, ensure_ascii=False)


class RenderError(InputError):
    """The template cannot render these messages. Unlike after a `LimitError`, others may work."""


class MessagesRefusedError(RenderError):
    """The template works, but calls `raise_exception` for these messages."""


def _raise_exception(message: str) -> NoReturn:
    raise MessagesRefusedError(f"The chat template refuses the messages: {message!s:.1000}")


@lru_cache(64)
def _compile(template: str) -> Template:
    return _JINJA.from_string(template, {"raise_exception": _raise_exception})


def run_on_template(
    function: Callable[..., Result], template: str, *arguments: Any, seconds: float = 0
) -> Result:
    """Return `function(template, *arguments)`, computed within the time and memory limits.

    Besides rendering, this is for Quantkiln's own regular expressions, which take quadratic time on
    some templates.
    """
    if len(template) > MAX_TEMPLATE_LENGTH:
        raise LimitError(f"The chat template has over {MAX_TEMPLATE_LENGTH:,} characters. {FIX}.")
    return run_limited("The chat template", FIX, function, template, *arguments, seconds=seconds)


def strip_generation_tags(template: str) -> str:
    """Disable `{% generation %}` tags, which mark text to train on and only transformers has."""
    tags = re.compile(r"(\{%-?)\s*(end)?generation\s*(-?%\})")
    return tags.sub(lambda tag: f"{tag[1]} {'endif' if tag[2] else 'if true'} {tag[3]}", template)


def lex(environment: Environment, template: str) -> list[tuple[str, str]]:
    """Return each token's type and text. The whitespace that the tags strip is gone.

    A brace that is left just before a tag would run into it, so it becomes an expression.
    """
    tokens = []
    for _, token_type, text in environment.lex(template):
        brace = token_type == "data" and text.endswith("{")
        tokens.append((token_type, text[:-1] + "{{ '{' }}" if brace else text))
    return tokens


def expand_trim_blocks(template: str) -> str:
    """Return an equivalent template that does not rely on `trim_blocks` and `lstrip_blocks`.

    Some engines keep the whitespace around block tags, and some drop the indent before an
    expression.
    """
    parts: list[str] = []
    for token_type, text in lex(_JINJA, template):
        if text == "{{" and token_type == "variable_begin" and parts:
            parts[-1] = re.sub(r"(?<=\n)[ \t]+\Z", r"{{ '\g<0>' }}", parts[-1])
        parts.append(text.rstrip() if token_type in ("block_end", "comment_end") else text)
    return "".join(parts)


def render_chat(
    template: str | None,
    messages: Messages,
    add_generation_prompt: bool,
    bos: str,
    eos: str,
    today: date,
    variables: Mapping[str, Any] | None = None,
) -> str:
    if template is None:
        raise RenderError("The model has no chat template. Name one in source.chat_template.")
    context = {"tools": None, "documents": None, **(variables or {})}
    context |= {"messages": messages, "add_generation_prompt": add_generation_prompt}
    context |= {"bos_token": bos, "eos_token": eos, "strftime_now": today.strftime}
    seconds = min(SECONDS_PER_PAIR * len(messages) ** 2, MAX_SECONDS)
    try:
        return run_on_template(_render, template, context, seconds=seconds)
    except RecursionError:
        raise RenderError(TOO_DEEP) from None


def _render(template: str, variables: dict[str, Any]) -> str:
    try:
        text = _compile(template).render(variables)
        max_length = MAX_GROWTH * (len(template) + len(repr(variables))) + (1 << 16)
    except (InputError, MemoryError):
        raise
    except Exception as error:  # a template can call any method of a string or list
        raise RenderError(f"The chat template fails ({error!s:.400}). {FIX}.") from None
    if len(text) > max_length:
        raise LimitError(
            f"The chat template prints {len(text):,} characters, where the limit for these "
            f"messages is {max_length:,}. {FIX}."
        )
    return text
