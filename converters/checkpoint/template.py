"""Chat templates. They come from checkpoints, so they run in jinja's sandbox."""

import json
from datetime import date
from functools import cache
from typing import NoReturn

from jinja2 import Template, TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment

from converters.engine import Messages
from converters.errors import InputError


def _raise(message: str) -> NoReturn:
    raise TemplateError(message)


@cache
def _compile(template: str) -> Template:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = lambda value, **how: json.dumps(
        value, ensure_ascii=False, **how
    )
    return environment.from_string(template, {"raise_exception": _raise})


def render_chat(
    template: str, messages: Messages, prompt: bool, bos: str, eos: str, today: date
) -> str:
    try:
        return _compile(template).render(
            messages=messages,
            add_generation_prompt=prompt,
            bos_token=bos,
            eos_token=eos,
            strftime_now=today.strftime,
        )
    except (TemplateError, TypeError, ValueError, ArithmeticError, RecursionError) as error:
        raise InputError(
            f"The chat template fails ({error}). Correct the messages, or name another template "
            "in source.chat_template."
        ) from None
