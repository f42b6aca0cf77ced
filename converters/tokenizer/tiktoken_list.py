"""A tiktoken list, as a `tokenizers.Tokenizer` that gives the same ids."""

import base64
import re
from pathlib import Path

from tokenizers import Tokenizer, decoders, models

from converters.errors import InputError
from converters.files import read_small
from converters.tokenizer.splitting import HIDDEN_BYTES, splitter_for

LONGEST_WORD = 1024
_STAND_INS = {byte: letter for letter, byte in HIDDEN_BYTES.items()}


def is_tiktoken_list(path: Path) -> bool:
    with path.open("rb") as file:
        return bool(re.fullmatch(rb"[A-Za-z0-9+/]+=* 0\r?\n", file.readline(64)))


def from_tiktoken(path: Path, rule: str | None) -> Tokenizer:
    """Each line has a word's bytes and its rank. `rule` cuts text into words."""
    if not rule:
        raise InputError(
            f"{path} is a tiktoken list, and the rule that splits its text is only in the model's "
            "code. Put the model's tokenizer.json beside it; its edition for transformers has one."
        )
    ids = {
        base64.b64decode(word, validate=True).decode("latin-1").translate(_STAND_INS): int(rank)
        for word, rank in map(str.split, read_small(path).strip().splitlines())
    }
    if list(ids.values()) != list(range(len(ids))) or max(map(len, ids)) > LONGEST_WORD:
        raise ValueError(f"its ranks do not count up, or a word has over {LONGEST_WORD} bytes")
    # tiktoken joins the neighbours that make the earliest word, so each way of cutting a word in
    # two is a merge of that word's rank.
    merges = [
        (word[:cut], word[cut:])
        for word in ids
        for cut in range(1, len(word))
        if word[:cut] in ids and word[cut:] in ids
    ]
    codec = Tokenizer(models.BPE(ids, merges, ignore_merges=True))
    codec.pre_tokenizer, codec.decoder = splitter_for(rule), decoders.ByteLevel()
    return codec
