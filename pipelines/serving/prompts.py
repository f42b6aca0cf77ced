"""This module turns chat messages into a prompt's token ids."""

import re
import secrets
from collections.abc import Mapping, Sequence
from functools import partial
from math import inf
from typing import Any

from converters.runtime.codec import TextCodec, alternation, encode_with_specials, render
from converters.tokenizer import turns
from converters.tokenizer.template import Messages
from pipelines.serving.json_schema import Json
from pipelines.serving.tool_prompts import ToolSupport, adapt_to_template


def chat_ids(
    codec: TextCodec,
    messages: Sequence[Json],
    tools: Sequence[Json] = (),
    variables: Mapping[str, Any] | None = None,
    tool_support: ToolSupport | None = None,
    limit: float = inf,
) -> list[int]:
    """Apply the chat template, and tokenize the result up to about `limit` ids.

    Only the template itself can produce special tokens. A special token's string in a message, a
    tool or a variable is swapped for a random placeholder while rendering, and so stays text.
    """
    placeholders: dict[str, str] = {}
    special = alternation(codec.specials)

    def placeholder(match: re.Match[str]) -> str:
        return placeholders.setdefault(match[0], f"{secrets.randbits(128):039}")

    def escape(value: Any) -> Any:
        if isinstance(value, Mapping):
            return {escape(key): escape(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return list(map(escape, value))
        return special.sub(placeholder, value) if isinstance(value, str) else value

    def unescape(text: str) -> str:
        originals = {value: key for key, value in placeholders.items()}
        return alternation(originals).sub(lambda match: originals[match[0]], text)

    support = tool_support or ToolSupport()
    messages, tools = adapt_to_template(support, escape(messages), escape(tools))
    text = render(codec, _merge_system_messages(codec, messages), tools or None, escape(variables))
    return encode_with_specials(codec, text, unescape, limit)


def chat_stop_words(codec: TextCodec) -> list[str]:
    """Return the strings that end a reply, for a template whose turns end with no stop token."""
    stop_strings = [text for text, special in codec.specials.items() if special.id in codec.stops]
    return turns.stop_words(turns.infer_turn_layout(partial(render, codec)), stop_strings)


def _merge_system_messages(codec: TextCodec, messages: Messages) -> Messages:
    """Join the system messages into one at the front, or else into the first other message.

    Templates drop or refuse a system message that is not first, and some drop every one.
    """
    system = [message["content"] for message in messages if message["role"] == "system"]
    others = [message for message in messages if message["role"] != "system"]
    if not system:
        return others
    if turns.has_system_role(partial(render, codec)):
        return [{"role": "system", "content": turns.SYSTEM_SEPARATOR.join(system)}, *others]
    first, *rest = others or [{"role": "user", "content": ""}]
    return [first | {"content": turns.SYSTEM_SEPARATOR.join([*system, first["content"]])}, *rest]
