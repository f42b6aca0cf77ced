"""Users' texts, read and cut into windows of ids."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from converters.checkpoint.files import open_text, read_text
from converters.checkpoint.tokenizer import Tokenizer
from converters.errors import InputError
from pipelines.hub import fetch_text
from pipelines.recipe import Calibration, Validation

# Far more than a token ever spans on average, so that a huge file is not tokenized whole.
CHARACTERS_PER_TOKEN = 16


def check_text_exists(address: str | None) -> None:
    if address and not address.startswith("hf://") and not Path(address).is_file():
        raise InputError(f"There is no text file {address}. Correct the path.")


def window_length(wanted: Calibration | Validation, longest: int) -> int:
    """The default gives way to a model's shorter context; a length that was asked for cannot."""
    if wanted.context > longest and "context" in wanted.model_fields_set:
        raise InputError(
            f"{type(wanted).__name__.lower()}.context is {wanted.context}, but the model reads "
            f"{longest} tokens at most. Lower it."
        )
    return min(wanted.context, longest)


def text_windows(
    address: str, tokenizer: Tokenizer, samples: int, context: int, most: int = 0
) -> Tensor:
    """The text tokenized once and cut from its start: `samples` windows, or up to `most`."""
    path = fetch_text(address) if address.startswith("hf://") else Path(address)
    wanted, most = samples * context, max(samples, most)
    text = _leading_text(path, tokenizer, most * context * CHARACTERS_PER_TOKEN)
    ids = tokenizer.encode(text)
    if len(ids) < wanted:
        raise InputError(
            f"{address} has {len(ids)} tokens, but {samples} samples of {context} need {wanted}. "
            "Use a longer text, or lower samples or context."
        )
    # The prefix counts as the start of the text, as in llama-perplexity.
    count = min(most, len(ids) // context)
    return cut_windows([*tokenizer.prefix, *ids], tokenizer.prefix, count, context)


def cut_windows(ids: Sequence[int], prefix: Sequence[int], samples: int, context: int) -> Tensor:
    windows = torch.tensor(ids[: samples * context]).view(samples, context)
    windows[:, : len(prefix)] = torch.tensor(prefix, dtype=torch.int64)
    return windows


def _leading_text(path: Path, tokenizer: Tokenizer, characters: int) -> str:
    match path.suffix.lower():
        case ".jsonl" | ".ndjson":
            records = _json_records(path)
        case ".parquet":
            records = _parquet_records(path)
        case ".json" | ".csv" | ".gz" | ".zip" | ".pdf" | ".docx":
            raise InputError(f"{path} cannot be read as a text. Use .txt, .jsonl or .parquet.")
        case _:
            return read_text(path, characters)
    documents = []
    for place, record in records:
        documents.append(_document(record, tokenizer, f"{path}, {place}"))
        characters -= len(documents[-1])
        if characters <= 0:
            break
    return "\n\n".join(filter(None, documents))


def _json_records(path: Path) -> Iterator[tuple[str, Any]]:
    with open_text(path) as file:
        for number, line in enumerate(file, 1):
            try:
                if line.strip():
                    yield f"line {number}", json.loads(line)
            except (ValueError, RecursionError) as error:
                raise InputError(
                    f"{path}, line {number} is not JSON ({error}). Write one object a line."
                ) from None


def _parquet_records(path: Path) -> Iterator[tuple[str, Any]]:
    import pyarrow.parquet

    try:
        batches = pyarrow.parquet.ParquetFile(path).iter_batches(256)
        rows = (row for batch in batches for row in batch.to_pylist())
        yield from ((f"row {number}", row) for number, row in enumerate(rows, 1))
    except pyarrow.ArrowException as error:
        raise InputError(f"{path} is not a Parquet file ({error}). Download it again.") from None


def _document(record: Any, tokenizer: Tokenizer, place: str) -> str:
    match record:
        case str(text) | {"text": str(text)}:
            # JSON can spell half of a surrogate pair, which no tokenizer takes.
            return text.encode(errors="replace").decode()
        case {"messages": [_, *_] as messages} | ([_, *_] as messages) if all(
            map(_is_message, messages)
        ):
            return _document(tokenizer.chat(list(messages), prompt=False), tokenizer, place)
    raise InputError(
        f'{place} is neither {{"text": "..."}} nor '
        '{"messages": [{"role": "...", "content": "..."}]}. Write it as one of them.'
    )


def _is_message(value: Any) -> bool:
    return isinstance(value, dict) and all(
        isinstance(value.get(k), str) for k in ("role", "content")
    )
