"""From text and messages to ids."""

import re
import secrets
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from math import inf
from typing import Any

from converters.running.codec import TextCodec, any_of, render, spelled_ids
from converters.tokenizer.template import Messages
from converters.tokenizer.turns import SYSTEM_BREAK, layout_of, stop_words, takes_system
from pipelines.serving.tools import Tool, Turn

# Puts tools and their calls into the form that a template takes.
Arrange = Callable[[Sequence[Turn], Sequence[Tool]], tuple[list[Turn], list[Tool] | None]]


def chat_ids(
    codec: TextCodec,
    messages: Sequence[Turn],
    tools: Sequence[Tool] = (),
    variables: Mapping[str, Any] | None = None,
    arranged: Arrange = lambda messages, _: (list(messages), None),
    enough: float = inf,
) -> list[int]:
    """Only the template's own spellings become special tokens: those in its inputs wear a mask."""
    masks: dict[str, str] = {}
    special = any_of(codec.specials)

    def mask(found: re.Match[str]) -> str:
        return masks.setdefault(found[0], f"{secrets.randbits(128):039}")

    def masked(value: Any) -> Any:
        if isinstance(value, Mapping):
            return {masked(key): masked(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return list(map(masked, value))
        return special.sub(mask, value) if isinstance(value, str) else value

    def unmasked(stretch: str) -> str:
        spellings = {mask: spelling for spelling, mask in masks.items()}
        return any_of(spellings).sub(lambda found: spellings[found[0]], stretch)

    turns, listed = arranged(masked(messages), masked(tools))
    text = render(codec, _with_one_system(codec, turns), listed, masked(variables))
    return spelled_ids(codec, text, unmasked, enough)


def chat_stop_words(codec: TextCodec) -> list[str]:
    spellings = [text for text, special in codec.specials.items() if special.id in codec.stops]
    return stop_words(layout_of(partial(render, codec)), spellings)


def _with_one_system(codec: TextCodec, messages: Messages) -> Messages:
    """Templates drop or refuse a system message that is not first, and some drop any."""
    orders = [message["content"] for message in messages if message["role"] == "system"]
    turns = [message for message in messages if message["role"] != "system"]
    if not orders:
        return turns
    if takes_system(partial(render, codec)):
        return [{"role": "system", "content": SYSTEM_BREAK.join(orders)}, *turns]
    first, *rest = turns or [{"role": "user", "content": ""}]
    return [first | {"content": SYSTEM_BREAK.join([*orders, first["content"]])}, *rest]
