"""Read a text or dataset file lazily, either as plain text or as records."""

import csv
import io
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, TextIO

import pyarrow

from converters.errors import InputError
from converters.files import open_text
from pipelines.inputs.text_records import COLUMNS, EXPECTED, column_name, has_text, is_message

COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd"}
ARCHIVES = (".zip", ".tar", ".tgz", ".xz", ".7z")
UNSUPPORTED = (*ARCHIVES, ".pdf", ".docx", ".rtf", ".xlsx", ".xls", ".arrow")
MAX_RECORD_CHARS = 64 << 20
CHUNK = 1 << 16
MAX_LINES_ABOVE_HEADER = 10
# The last one occurs in no text. It is for a table with one column, whose commas are content.
DELIMITERS = ",\t;|\x1f"

Records = Iterator[tuple[str, Any]]  # each record comes with its position, such as "line 3"


def read_records(path: Path) -> Records | None:
    """Return the records of a JSON, CSV, TSV or Parquet file, or None if it is plain text.

    Browsers and editors append .txt to names, so a .txt file that starts like JSON is JSON.
    """
    name = path.name.lower().removesuffix(".txt")
    name = Path(name).stem if Path(name).suffix in COMPRESSIONS else name
    suffix = Path(name.removesuffix(".txt")).suffix
    if suffix in (".json", ".jsonl", ".ndjson"):
        return _json_records(path)
    if suffix in (".csv", ".tsv"):
        return _table_records(path)
    if suffix == ".parquet":
        return _parquet_records(path)
    if suffix in UNSUPPORTED and path.suffix.lower() != ".txt":
        raise InputError(
            f"{path} cannot be read as a text. Unpack it, or save it as .txt, .jsonl or .csv."
        )
    with _open(path) as file:
        return _json_records(path) if re.match(r'\s*(\[\s*){0,2}\{\s*"', file.read(CHUNK)) else None


def read_plain_text(path: Path) -> Iterator[str]:
    with _open(path) as file:
        for chunk in iter(partial(file.read, CHUNK), ""):
            if "\0" in chunk:
                raise UnicodeError
            yield chunk


@contextmanager
def _open(path: Path) -> Iterator[TextIO]:
    method = COMPRESSIONS.get(Path(path.name.lower().removesuffix(".txt")).suffix)
    try:
        with open_text(path, lambda f: io.BufferedReader(pyarrow.input_stream(f, method))) as text:
            yield text
    except OSError as error:
        fix = "Download it again, or name it by what it is" if method else "Check the file"
        raise InputError(f"{path} cannot be read ({error.strerror or error}). {fix}.") from None


def _too_long_error(path: Path, position: str) -> InputError:
    return InputError(
        f"{path}, {position} is over {MAX_RECORD_CHARS:,} characters, the limit for a record. "
        "Split it, or save it as plain text."
    )


def _json_records(path: Path) -> Records:
    """Yield the JSON values that follow each other, on any number of lines, or fill an array."""
    decoder, separators = json.JSONDecoder(strict=False), re.compile(r"[\s,]*")
    text, at = "", 0  # the buffer, and the position in it
    line, in_array = 1, False
    with _open(path) as file:
        while True:
            start = separators.match(text, at).end()  # type: ignore[union-attr]
            line, at = line + text.count("\n", at, start), start
            try:
                if text.startswith("]" if in_array else "[", at):
                    inside = separators.match(text, at + 1).end()  # type: ignore[union-attr]
                    empty = text.startswith("]", inside)
                    # A list of messages is one record.
                    if in_array or empty or not is_message(decoder.raw_decode(text, inside)[0]):
                        in_array, at = not in_array, at + 1
                        continue
                value, end = decoder.raw_decode(text, at)
            except (ValueError, RecursionError) as error:
                text, at = text[at:], 0
                # Reading more helps only if the value was cut off by the end of the buffer.
                truncated = isinstance(error, json.JSONDecodeError) and (
                    error.msg.startswith("Unterminated") or len(error.doc) - error.pos < 16
                )
                if truncated and len(text) > MAX_RECORD_CHARS:
                    raise _too_long_error(path, f"line {line}") from None
                read_size = min(max(CHUNK, len(text)), MAX_RECORD_CHARS + 1 - len(text))
                if truncated and (more := file.read(read_size)):
                    text += more
                    continue
                if not text:
                    return
                raise InputError(
                    f"{path}, line {line} is not JSON ({getattr(error, 'msg', 'it is too large')})."
                    " Correct the record that starts there."
                ) from None
            yield f"line {line}", value
            line, at = line + text.count("\n", at, end), end


def _table_records(path: Path) -> Records:
    csv.field_size_limit(MAX_RECORD_CHARS)
    with _open(path) as file:
        lines = _read_lines(path, file)
        header_line, names, delimiter = _find_header(path, lines)
        rows = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
        position = f"line {header_line + 1}"
        try:
            for row in rows:
                if any(row[len(names) :]):
                    raise csv.Error("it has more fields than the header")
                if any(row):
                    yield position, dict.fromkeys(names, "") | dict(zip(names, row, strict=False))
                position = f"line {header_line + rows.line_num + 1}"
        except csv.Error as error:
            if "field limit" in str(error):
                raise _too_long_error(path, position) from None
            raise InputError(
                f"{path}, {position} is not a row of the table ({error}). Put each text in quotes, "
                "and double those within it."
            ) from None


def _read_lines(path: Path, file: TextIO) -> Iterator[str]:
    for line in iter(partial(file.readline, MAX_RECORD_CHARS + 1), ""):
        if len(line) > MAX_RECORD_CHARS:
            raise _too_long_error(path, "a line")
        yield line


def _find_header(path: Path, lines: Iterator[str]) -> tuple[int, list[str], str]:
    """Return the header's line number, its column names, and the delimiter.

    The header is the first line that names a text column under one of the delimiters.
    """
    for number, line in enumerate(islice(lines, MAX_LINES_ABOVE_HEADER + 1), 1):
        for delimiter in DELIMITERS:
            row = csv.reader([line[:CHUNK]], delimiter=delimiter, skipinitialspace=True)
            names = list(map(column_name, next(row, [])))
            if has_text(names):
                return number, names, delimiter if len(names) > 1 else DELIMITERS[-1]
    raise InputError(f"{path} has no header that names a text. Give it the columns {EXPECTED}.")


def _parquet_records(path: Path) -> Records:
    import pyarrow.parquet

    try:
        file = pyarrow.parquet.ParquetFile(path, buffer_size=CHUNK, pre_buffer=False)
        names = file.schema_arrow.names
        # Other columns may hold pictures or embeddings.
        columns = [name for name in names if column_name(name) in COLUMNS]
        if not has_text(list(map(column_name, columns))):
            raise InputError(f"{path} has no column of text. Give it the columns {EXPECTED}.")
        batches = file.iter_batches(1, columns=columns, use_threads=False)
        for number, batch in enumerate(batches, 1):
            if batch.nbytes > MAX_RECORD_CHARS:
                raise _too_long_error(path, f"row {number}")
            yield f"row {number}", batch.to_pylist()[0]
    except (pyarrow.ArrowException, OSError, UnicodeError) as error:
        raise InputError(f"{path} is not a Parquet file ({error}). Download it again.") from None
