"""Chat, the server and the tasks convert between text and token ids with a `TextCodec`."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import date
from math import inf
from pathlib import Path
from typing import Any

from converters.errors import InputError
from converters.tokenizer.settings import read_settings, token_content
from converters.tokenizer.template import Messages, Tools, render_chat, strip_generation_tags
from converters.tokenizer.vocabulary import (
    decode_tokens,
    demote_indent_tokens,
    read_vocabulary,
    vocabulary_path,
)


@dataclass(frozen=True)
class Special:
    id: int
    lstrip: bool  # as in transformers: the token absorbs the whitespace before it
    rstrip: bool


@dataclass(frozen=True)
class TextCodec:
    """An artifact's tokenizer and chat template are held here in one form for all engines."""

    encode_plain: Callable[[str], list[int]]  # treats special token strings as plain text
    pieces: Sequence[bytes]  # the bytes of each token id; empty for a special token
    specials: Mapping[str, Special]  # by token string
    prefix: Sequence[int]  # the ids that start every prompt, such as BOS
    stops: Collection[int]  # the ids that end a completion
    template: str | None
    bos: str
    eos: str
    tool_template: str | None = None  # replaces `template` when there are tools


def load_codec(folder: Path, eos_token_id: int | list[int] | None = None) -> TextCodec:
    """Load the codec from a folder's Hugging Face tokenizer files."""
    tokenizer = demote_indent_tokens(read_vocabulary(vocabulary_path([folder])))
    settings = read_settings(folder)
    tokenizer.encode_special_tokens = True
    added = {i: t for i, t in tokenizer.get_added_tokens_decoder().items() if t.special}
    bos, eos = (token_content(settings.get(f"{role}_token")) or "" for role in ("bos", "eos"))
    stops = eos_token_id or settings.get("eos_token_id") or []
    stops = [*(stops if isinstance(stops, list) else [stops]), tokenizer.token_to_id(eos)]
    return TextCodec(
        encode_plain=lambda text: tokenizer.encode(text, add_special_tokens=False).ids,
        pieces=decode_tokens(tokenizer),
        specials={t.content: Special(i, t.lstrip, t.rstrip) for i, t in added.items()},
        prefix=tokenizer.encode("").ids,
        stops={stop for stop in stops if stop is not None},
        template=settings.get("chat_template"),
        bos=bos,
        eos=eos,
        tool_template=settings.get("named_templates", {}).get("tool_use"),
    )


def render(
    codec: TextCodec,
    messages: Messages,
    tools: Tools | None = None,
    variables: Mapping[str, Any] | None = None,
    prompted: bool = True,
) -> str:
    """Apply the chat template. If there are tools, the `tool_use` template takes its place."""
    if not codec.template:
        raise InputError("The model has no chat template. Build it with source.chat_template.")
    template = strip_generation_tags((codec.tool_template if tools else None) or codec.template)
    extra = {**(variables or {}), "tools": tools}
    return render_chat(template, messages, prompted, codec.bos, codec.eos, date.today(), extra)


def encode_with_specials(
    codec: TextCodec, text: str, unescape: Callable[[str], str] = str, limit: float = inf
) -> list[int]:
    """Tokenize a text, in which special token strings become special tokens. No prefix is added.

    `unescape` is applied to the text between the special tokens. Tokenizing stops once there are
    `limit` ids, so that a text that is too long can be refused early.
    """
    # The parts alternate between plain text and special token strings.
    parts = alternation(codec.specials).split(text)
    specials = [None, *(codec.specials[string] for string in parts[1::2]), None]
    ids: list[int] = []
    for before, segment, after in zip(specials, parts[::2], specials[1:], strict=False):
        segment = segment.lstrip() if before and before.rstrip else segment
        segment = segment.rstrip() if after and after.lstrip else segment
        if segment:
            ids += codec.encode_plain(unescape(segment))
        if after:
            ids.append(after.id)
        if len(ids) >= limit:
            break
    return ids


def text_ids(codec: TextCodec, text: str, limit: float = inf) -> list[int]:
    """Tokenize a raw prompt, and add the prefix unless the text already starts with it."""
    ids, prefix = encode_with_specials(codec, text, limit=limit), list(codec.prefix)
    return ids if ids[: len(prefix)] == prefix else prefix + ids


def alternation(strings: Iterable[str]) -> re.Pattern[str]:
    """Compile a pattern that captures any one of the strings, and prefers the longest."""
    longest_first = sorted(filter(None, strings), key=len, reverse=True)
    return re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
