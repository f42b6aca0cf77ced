"""A tiktoken list, as a `tokenizers.Tokenizer` that gives the same ids."""

import base64
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, decoders, models

from converters.errors import InputError
from converters.files import read_small
from converters.tokenizer.merges import merges_of
from converters.tokenizer.splitting import HIDDEN_BYTES, splitter_for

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
    codec = ranked_bpe(map(str.split, read_small(path).strip().splitlines()))
    codec.pre_tokenizer = splitter_for(rule)
    return codec


def ranked_bpe(words: Iterable[Sequence[Any]], first: Sequence[str] = ()) -> Tokenizer:
    """Each word is its bytes in base64 and its rank. `first` has the tokens before them."""
    ranks = {
        base64.b64decode(word, validate=True).decode("latin-1").translate(_STAND_INS): int(rank)
        for word, rank in words
    }
    ids = {token: index for index, token in enumerate((*first, *ranks))}
    if list(ranks.values()) != list(range(len(ids) - len(first))):
        raise ValueError("its ranks do not count up")
    codec = Tokenizer(models.BPE(ids, merges_of(ranks), ignore_merges=True))
    codec.decoder = decoders.ByteLevel()
    return codec
