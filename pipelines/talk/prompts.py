"""From text and messages to ids."""

import re
import secrets
from datetime import date
from functools import partial

from converters.checkpoint.template import render_chat, without_training_marks
from converters.engine_text import Messages
from converters.errors import InputError
from converters.lexicon import any_of, spelled_ids
from converters.session import Lexicon
from converters.turns import SYSTEM_BREAK, layout_of, stop_words, takes_system


def text_ids(lexicon: Lexicon, text: str) -> list[int]:
    """A raw prompt, whose writer spells the special tokens."""
    ids, prefix = spelled_ids(lexicon, text), list(lexicon.prefix)
    return ids if ids[: len(prefix)] == prefix else prefix + ids


def chat_ids(lexicon: Lexicon, messages: Messages) -> list[int]:
    """Only the template's own spellings become special tokens: those in messages wear a mask."""
    masks: dict[str, str] = {}

    def masked(found: re.Match[str]) -> str:
        return masks.setdefault(found[0], f"{secrets.randbits(128):039}")

    def unmasked(stretch: str) -> str:
        spellings = {mask: spelling for spelling, mask in masks.items()}
        return any_of(spellings).sub(lambda found: spellings[found[0]], stretch)

    special = any_of(lexicon.specials)
    safe = [message | {"content": special.sub(masked, message["content"])} for message in messages]
    return spelled_ids(lexicon, _render(lexicon, _with_one_system(lexicon, safe)), unmasked)


def chat_stop_words(lexicon: Lexicon) -> list[str]:
    spellings = [text for text, special in lexicon.specials.items() if special.id in lexicon.stops]
    return stop_words(layout_of(partial(_render, lexicon)), spellings)


def _render(lexicon: Lexicon, messages: Messages) -> str:
    if not lexicon.template:
        raise InputError("The model has no chat template. Build it with source.chat_template.")
    template = without_training_marks(lexicon.template)
    return render_chat(template, messages, True, lexicon.bos, lexicon.eos, date.today())


def _with_one_system(lexicon: Lexicon, messages: Messages) -> Messages:
    """Templates drop or refuse a system message that is not first, and some drop any."""
    orders = [message["content"] for message in messages if message["role"] == "system"]
    turns = [message for message in messages if message["role"] != "system"]
    if not orders:
        return turns
    if takes_system(partial(_render, lexicon)):
        return [{"role": "system", "content": SYSTEM_BREAK.join(orders)}, *turns]
    first, *rest = turns or [{"role": "user", "content": ""}]
    return [first | {"content": SYSTEM_BREAK.join([*orders, first["content"]])}, *rest]
