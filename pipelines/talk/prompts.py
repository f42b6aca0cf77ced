"""From text and messages to ids."""

import re
import secrets
from datetime import date
from functools import partial

from converters.errors import InputError
from converters.running.codec import TextCodec, any_of, spelled_ids
from converters.tokenizer.template import Messages, render_chat, without_training_marks
from converters.tokenizer.turns import SYSTEM_BREAK, layout_of, stop_words, takes_system


def text_ids(codec: TextCodec, text: str) -> list[int]:
    """A raw prompt, whose writer spells the special tokens."""
    ids, prefix = spelled_ids(codec, text), list(codec.prefix)
    return ids if ids[: len(prefix)] == prefix else prefix + ids


def chat_ids(codec: TextCodec, messages: Messages) -> list[int]:
    """Only the template's own spellings become special tokens: those in messages wear a mask."""
    masks: dict[str, str] = {}

    def masked(found: re.Match[str]) -> str:
        return masks.setdefault(found[0], f"{secrets.randbits(128):039}")

    def unmasked(stretch: str) -> str:
        spellings = {mask: spelling for spelling, mask in masks.items()}
        return any_of(spellings).sub(lambda found: spellings[found[0]], stretch)

    special = any_of(codec.specials)
    safe = [message | {"content": special.sub(masked, message["content"])} for message in messages]
    return spelled_ids(codec, _render(codec, _with_one_system(codec, safe)), unmasked)


def chat_stop_words(codec: TextCodec) -> list[str]:
    spellings = [text for text, special in codec.specials.items() if special.id in codec.stops]
    return stop_words(layout_of(partial(_render, codec)), spellings)


def _render(codec: TextCodec, messages: Messages) -> str:
    if not codec.template:
        raise InputError("The model has no chat template. Build it with source.chat_template.")
    template = without_training_marks(codec.template)
    return render_chat(template, messages, True, codec.bos, codec.eos, date.today())


def _with_one_system(codec: TextCodec, messages: Messages) -> Messages:
    """Templates drop or refuse a system message that is not first, and some drop any."""
    orders = [message["content"] for message in messages if message["role"] == "system"]
    turns = [message for message in messages if message["role"] != "system"]
    if not orders:
        return turns
    if takes_system(partial(_render, codec)):
        return [{"role": "system", "content": SYSTEM_BREAK.join(orders)}, *turns]
    first, *rest = turns or [{"role": "user", "content": ""}]
    return [first | {"content": SYSTEM_BREAK.join([*orders, first["content"]])}, *rest]
