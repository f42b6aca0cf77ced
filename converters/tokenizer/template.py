"""Chat templates. They come from checkpoints, so they run in jinja's sandbox."""

import json
import re
from collections.abc import Mapping
from datetime import date
from functools import cache, partial
from typing import Any, NoReturn

from jinja2 import Template, TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment

from converters.errors import InputError

Messages = list[dict[str, str]]
OWN_VARIABLES = {"messages", "tools", "add_generation_prompt", "bos_token", "eos_token"}

# As transformers sets it up.
_JINJA = ImmutableSandboxedEnvironment(
    trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
)
_JINJA.filters["tojson"] = partial(json.dumps, ensure_ascii=False)


class MessagesRefusedError(InputError):
    """The template is sound, but by its own rule does not take these messages."""


def _refuse(message: str) -> NoReturn:
    raise MessagesRefusedError(f"The chat template refuses the messages: {message}")


@cache
def _compile(template: str) -> Template:
    return _JINJA.from_string(template, {"raise_exception": _refuse})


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
    try:
        return _compile(template).render(
            {"tools": None, "documents": None, **(variables or {})},
            messages=messages,
            add_generation_prompt=prompt,
            bos_token=bos,
            eos_token=eos,
            strftime_now=today.strftime,
        )
    except (
        TemplateError,
        TypeError,
        ValueError,
        ArithmeticError,
        LookupError,
        RecursionError,
    ) as error:
        raise InputError(
            f"The chat template fails ({error}). Name another in source.chat_template."
        ) from None
