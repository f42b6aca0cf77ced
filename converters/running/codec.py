"""An artifact's way from text to ids and back, as chat needs it."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import date
from math import inf
from pathlib import Path
from typing import Any

from converters.errors import InputError
from converters.tokenizer.settings import read_settings, spelled
from converters.tokenizer.template import Messages, Tools, render_chat, without_training_marks
from converters.tokenizer.vocabulary import (
    read_vocabulary,
    slices_of,
    vocabulary_path,
    with_plain_indents,
)


@dataclass(frozen=True)
class Special:
    id: int
    lstrip: bool  # it swallows the whitespace before it
    rstrip: bool


@dataclass(frozen=True)
class TextCodec:
    """How an artifact turns text into ids and back."""

    encode_plain: Callable[[str], list[int]]  # takes no spelling for a special token
    pieces: Sequence[bytes]  # what each id prints
    specials: Mapping[str, Special]
    prefix: Sequence[int]
    stops: Collection[int]
    template: str | None
    bos: str
    eos: str
    tool_template: str | None = None  # replaces `template` when there are tools


def folder_codec(folder: Path, configured_stops: int | list[int] | None = None) -> TextCodec:
    codec = with_plain_indents(read_vocabulary(vocabulary_path([folder])))
    settings = read_settings(folder)
    codec.encode_special_tokens = True
    added = codec.get_added_tokens_decoder()
    bos, eos = (spelled(settings.get(f"{role}_token")) or "" for role in ("bos", "eos"))
    stops = configured_stops or settings.get("eos_token_id") or []
    stops = [*(stops if isinstance(stops, list) else [stops]), codec.token_to_id(eos)]
    return TextCodec(
        encode_plain=lambda text: codec.encode(text, add_special_tokens=False).ids,
        pieces=slices_of(codec),
        specials={t.content: Special(i, t.lstrip, t.rstrip) for i, t in added.items() if t.special},
        prefix=codec.encode("").ids,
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
    if not codec.template:
        raise InputError("The model has no chat template. Build it with source.chat_template.")
    template = without_training_marks((codec.tool_template if tools else None) or codec.template)
    further = {**(variables or {}), "tools": tools}
    return render_chat(template, messages, prompted, codec.bos, codec.eos, date.today(), further)


def spelled_ids(
    codec: TextCodec, text: str, unmasked: Callable[[str], str] = str, enough: float = inf
) -> list[int]:
    """Special tokens are recognised by their spellings, and no prefix is added.

    The rest of the text is left out once there are `enough` ids to refuse it as too long.
    """
    parts = any_of(codec.specials).split(text)
    specials = [None, *(codec.specials[spelling] for spelling in parts[1::2]), None]
    ids: list[int] = []
    for before, stretch, after in zip(specials, parts[::2], specials[1:], strict=False):
        stretch = stretch.lstrip() if before and before.rstrip else stretch
        stretch = stretch.rstrip() if after and after.lstrip else stretch
        ids += codec.encode_plain(unmasked(stretch)) if stretch else []
        ids += [after.id] if after else []
        if len(ids) >= enough:
            break
    return ids


def text_ids(codec: TextCodec, text: str, enough: float = inf) -> list[int]:
    """A raw prompt, whose writer spells the special tokens."""
    ids, prefix = spelled_ids(codec, text, enough=enough), list(codec.prefix)
    return ids if ids[: len(prefix)] == prefix else prefix + ids


def any_of(spellings: Iterable[str]) -> re.Pattern[str]:
    longest_first = sorted(filter(None, spellings), key=len, reverse=True)
    return re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
