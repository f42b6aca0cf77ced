"""Users' texts, read and cut into windows of ids."""

from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from pathlib import Path

import torch
from torch import Tensor

from converters.errors import InputError
from converters.tokenizer.steps import encoded
from converters.tokenizer.tokenizer import Tokenizer
from pipelines.inputs.hub import fetch_text
from pipelines.inputs.text_files import kind_of, prose, records
from pipelines.inputs.text_records import document
from pipelines.recipe.sections import Calibration, Validation

MOST_TOKENS = 1 << 24
# A tokenizer takes over 100 bytes for each character, so it gets a piece at a time, with a margin
# on both sides. The ids are those of the whole text, unless one word is longer than the margin.
PIECE, MARGIN = 1 << 14, 1 << 11


def check_text_exists(address: str | None) -> None:
    if address and not address.startswith("hf://") and not Path(address).is_file():
        raise InputError(f"There is no text file {address}. Correct the path.")


def sequence_length(wanted: Calibration | Validation, longest: int) -> int:
    """The default gives way to a model's shorter context; a length that was asked for cannot."""
    if wanted.context > longest and "context" in wanted.model_fields_set:
        raise InputError(
            f"{type(wanted).__name__.lower()}.context is {wanted.context}, but the model reads "
            f"{longest} tokens at most. Lower it."
        )
    return min(wanted.context, longest)


def text_sequences(
    address: str, tokenizer: Tokenizer, samples: int, context: int, most: int = 0
) -> Tensor:
    """The text tokenized once and cut from its start: `samples` windows, or up to `most`."""
    wanted, most = samples * context, max(samples, most)
    if wanted > MOST_TOKENS:
        raise InputError(
            f"{samples} samples of {context} are over the limit of {MOST_TOKENS:,} tokens for a "
            "text. Lower samples or context."
        )
    path = fetch_text(address) if address.startswith("hf://") else Path(address)
    with closing(_stretches(path, tokenizer)) as stretches:
        ids = _leading_ids(stretches, tokenizer, most * context)
    if len(ids) < wanted:
        raise InputError(
            f"{address} has {len(ids)} tokens, but {samples} samples of {context} need {wanted}. "
            "Use a longer text, or lower samples or context."
        )
    # The prefix counts as the start of the text, as in llama-perplexity.
    count = min(most, len(ids) // context)
    return cut_sequences([*tokenizer.prefix, *ids], tokenizer.prefix, count, context)


def cut_sequences(ids: Sequence[int], prefix: Sequence[int], samples: int, context: int) -> Tensor:
    sequences = torch.tensor(ids[: samples * context], dtype=torch.int64).view(samples, context)
    sequences[:, : len(prefix)] = torch.tensor(prefix, dtype=torch.int64)
    return sequences


def _stretches(path: Path, tokenizer: Tokenizer) -> Generator[str, None, None]:
    """Joined, they are the file's text."""
    if (kind := kind_of(path)) == "prose":
        yield from prose(path)
        return
    gap = ""
    for place, record in records(path, kind):
        try:
            text = document(record, tokenizer)
        except InputError as error:
            raise InputError(f"{path}, {place}: {error}") from None
        if text:
            yield gap
            yield from (text[start : start + PIECE] for start in range(0, len(text), PIECE))
            gap = "\n\n"


def _leading_ids(stretches: Iterator[str], tokenizer: Tokenizer, count: int) -> list[int]:
    """At least `count`, if the text has as many."""
    ids: list[int] = []
    text, start = "", 0
    while len(ids) < count:
        end = start + PIECE
        while len(text) < end + MARGIN and (more := next(stretches, None)) is not None:
            text += more
        if len(text) <= start:
            break
        found = encoded(tokenizer.codec, text[: end + MARGIN])
        ids += [i for i, (at, _) in zip(found.ids, found.offsets, strict=True) if start <= at < end]
        text, start = text[end - MARGIN :], MARGIN
    return ids
