"""Tokenize a user's calibration or validation text, and cut it into sequences."""

from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from pathlib import Path

import torch
from torch import Tensor

from converters.errors import InputError
from converters.tokenizer.components import safe_encode
from converters.tokenizer.tokenizer import Tokenizer
from pipelines.inputs.hub import fetch_text
from pipelines.inputs.text_files import read_plain_text, read_records
from pipelines.inputs.text_records import record_text
from pipelines.recipe.sections import Calibration, Validation

MAX_TOKENS = 1 << 24
# Tokenizing takes over 100 bytes for each character, so it is done a chunk at a time, with a margin
# on both sides. The ids are those of the whole text, unless one word is longer than the margin.
CHUNK, MARGIN = 1 << 14, 1 << 11


def check_text_exists(address: str | None) -> None:
    if address and not address.startswith("hf://") and not Path(address).is_file():
        raise InputError(f"There is no text file {address}. Correct the path.")


def sequence_length(settings: Calibration | Validation, max_length: int) -> int:
    """Return the sequence length to use, given the model's context length.

    The default is shortened to fit. A length that the recipe sets must fit, or it is an error.
    """
    if settings.context > max_length and "context" in settings.model_fields_set:
        raise InputError(
            f"{type(settings).__name__.lower()}.context is {settings.context}, but the model reads "
            f"{max_length} tokens at most. Lower it."
        )
    return min(settings.context, max_length)


def text_sequences(
    address: str, tokenizer: Tokenizer, samples: int, context: int, most: int = 0
) -> Tensor:
    """Cut `samples` sequences from the start of a text, or up to `most` if it is long enough."""
    needed = samples * context
    most = max(samples, most)
    if needed > MAX_TOKENS:
        raise InputError(
            f"{samples} samples of {context} are over the limit of {MAX_TOKENS:,} tokens for a "
            "text. Lower samples or context."
        )
    path = fetch_text(address) if address.startswith("hf://") else Path(address)
    with closing(_read_chunks(path, tokenizer)) as chunks:
        ids = _tokenize_start(chunks, tokenizer, most * context)
    if len(ids) < needed:
        raise InputError(
            f"{address} has {len(ids)} tokens, but {samples} samples of {context} need {needed}. "
            "Use a longer text, or lower samples or context."
        )
    # The prefix counts as the start of the text, as in llama-perplexity.
    count = min(most, len(ids) // context)
    return cut_sequences([*tokenizer.text_prefix, *ids], tokenizer.text_prefix, count, context)


def cut_sequences(ids: Sequence[int], prefix: Sequence[int], samples: int, context: int) -> Tensor:
    """Cut ids into sequences, and overwrite the start of each with the prefix."""
    if len(prefix) > max(2, context // 2):
        raise InputError(
            f"This model's texts start with {len(prefix)} tokens of its chat template, which fill "
            f"most of a context of {context}. Raise context to {2 * len(prefix)} or more."
        )
    sequences = torch.tensor(ids[: samples * context], dtype=torch.int64).view(samples, context)
    sequences[:, : len(prefix)] = torch.tensor(prefix, dtype=torch.int64)
    return sequences


def _read_chunks(path: Path, tokenizer: Tokenizer) -> Generator[str, None, None]:
    """Yield the file's text in chunks, with a blank line between records."""
    if (records := read_records(path)) is None:
        yield from read_plain_text(path)
        return
    separator = ""
    for position, record in records:
        try:
            # JSON can hold half of a surrogate pair, which no tokenizer accepts.
            text = record_text(record, tokenizer).encode(errors="replace").decode()
        except InputError as error:
            raise InputError(f"{path}, {position}: {error}") from None
        if text:
            yield separator
            yield from (text[start : start + CHUNK] for start in range(0, len(text), CHUNK))
            separator = "\n\n"


def _tokenize_start(chunks: Iterator[str], tokenizer: Tokenizer, count: int) -> list[int]:
    """Tokenize until there are at least `count` ids, or the text ends."""
    ids: list[int] = []
    text, start = "", 0
    while len(ids) < count:
        end = start + CHUNK
        while len(text) < end + MARGIN and (more := next(chunks, None)) is not None:
            text += more
        if len(text) <= start:
            break
        encoding = safe_encode(tokenizer.backend, text[: end + MARGIN])
        tokens = zip(encoding.ids, encoding.offsets, strict=True)
        ids += [token for token, (offset, _) in tokens if start <= offset < end]
        text, start = text[end - MARGIN :], MARGIN
    return ids
