"""Convert a tiktoken file to a `tokenizers.Tokenizer` that gives the same ids."""

import base64
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, decoders, models

from converters.errors import InputError
from converters.files import read_bounded
from converters.tokenizer.merges import derive_merges
from converters.tokenizer.pre_tokenizer import CHAR_TO_BYTE, make_pre_tokenizer

_BYTE_TO_CHAR = {byte: char for char, byte in CHAR_TO_BYTE.items()}


def _from_base64(token: str) -> str:
    return base64.b64decode(token, validate=True).decode("latin-1").translate(_BYTE_TO_CHAR)


def is_tiktoken_list(path: Path) -> bool:
    with path.open("rb") as file:
        return bool(re.fullmatch(rb"[A-Za-z0-9+/]+=* 0\r?\n", file.readline(64)))


def from_tiktoken(path: Path, pre_tokenizer_name: str | None) -> Tokenizer:
    """Read a file in which each line has a token's bytes, in base64, and its rank."""
    if not pre_tokenizer_name:
        raise InputError(
            f"{path} is a tiktoken list, and its pre-tokenizer is only in the model's code. Put "
            "the model's tokenizer.json beside it; the model's release for transformers has one."
        )
    backend = ranked_bpe(map(str.split, read_bounded(path).strip().splitlines()))
    backend.pre_tokenizer = make_pre_tokenizer(pre_tokenizer_name)
    return backend


def ranked_bpe(tokens: Iterable[Sequence[Any]], special_tokens: Sequence[str] = ()) -> Tokenizer:
    """Build a BPE tokenizer from pairs of base64 bytes and rank. `special_tokens` come first."""
    ranks = {_from_base64(token): int(rank) for token, rank in tokens}
    ids = {token: index for index, token in enumerate((*special_tokens, *ranks))}
    if list(ranks.values()) != list(range(len(ids) - len(special_tokens))):
        raise ValueError("its ranks are not consecutive")
    backend = Tokenizer(models.BPE(ids, derive_merges(ranks), ignore_merges=True))
    backend.decoder = decoders.ByteLevel()
    return backend
