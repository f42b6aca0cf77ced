"""Reading a text file from its start, as prose or as records, never more than is asked for."""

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
from pipelines.inputs.text_records import COLUMNS, FORMS, column_name, has_text, is_message

COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd"}
KINDS = {
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), "json"),
    **dict.fromkeys((".csv", ".tsv"), "table"),
    ".parquet": "parquet",
}
UNREAD = (".zip", ".tar", ".tgz", ".xz", ".7z", ".pdf", ".docx", ".rtf", ".xlsx", ".xls", ".arrow")
LONGEST_RECORD = 64 << 20  # characters
BLOCK = 1 << 16
LINES_ABOVE_HEADER = 10
# The last is in no text: with one column, commas are part of it.
DELIMITERS = ",\t;|\x1f"

Records = Iterator[tuple[str, Any]]  # each with its place in the file


def kind_of(path: Path) -> str:
    """Browsers and editors add .txt to names, so prose is what does not start like JSON."""
    name = path.name.lower().removesuffix(".txt")
    name = Path(name).stem if Path(name).suffix in COMPRESSIONS else name
    suffix = Path(name.removesuffix(".txt")).suffix
    if suffix in KINDS:
        return KINDS[suffix]
    if suffix in UNREAD and path.suffix.lower() != ".txt":
        raise InputError(
            f"{path} cannot be read as a text. Unpack it, or save it as .txt, .jsonl or .csv."
        )
    with _opened(path) as file:
        return "json" if re.match(r'\s*(\[\s*){0,2}\{\s*"', file.read(BLOCK)) else "prose"


def prose(path: Path) -> Iterator[str]:
    with _opened(path) as file:
        for block in iter(partial(file.read, BLOCK), ""):
            if "\0" in block:
                raise UnicodeError
            yield block


def records(path: Path, kind: str) -> Records:
    return {"json": _json_records, "table": _table_records, "parquet": _parquet_records}[kind](path)


@contextmanager
def _opened(path: Path) -> Iterator[TextIO]:
    packed = COMPRESSIONS.get(Path(path.name.lower().removesuffix(".txt")).suffix)
    try:
        with open_text(path, lambda f: io.BufferedReader(pyarrow.input_stream(f, packed))) as text:
            yield text
    except OSError as error:
        cure = "Download it again, or name it by what it is" if packed else "Check the file"
        raise InputError(f"{path} cannot be read ({error.strerror or error}). {cure}.") from None


def _too_long(path: Path, place: str) -> InputError:
    return InputError(
        f"{path}, {place} is over {LONGEST_RECORD:,} characters, the limit for a record. Split "
        "it, or save it as plain text."
    )


def _json_records(path: Path) -> Records:
    """Values that follow each other, on any number of lines, or that fill an array."""
    decoder, between = json.JSONDecoder(strict=False), re.compile(r"[\s,]*")
    text, at, line, in_array = "", 0, 1, False
    with _opened(path) as file:
        while True:
            start = between.match(text, at).end()  # type: ignore[union-attr]
            line, at = line + text.count("\n", at, start), start
            try:
                if text.startswith("]" if in_array else "[", at):
                    inside = between.match(text, at + 1).end()  # type: ignore[union-attr]
                    empty = text.startswith("]", inside)
                    # A list of messages is one record.
                    if in_array or empty or not is_message(decoder.raw_decode(text, inside)[0]):
                        in_array, at = not in_array, at + 1
                        continue
                value, end = decoder.raw_decode(text, at)
            except (ValueError, RecursionError) as error:
                text, at = text[at:], 0
                # Only a value that the buffer's end cuts short gains by reading on.
                cut = isinstance(error, json.JSONDecodeError) and (
                    error.msg.startswith("Unterminated") or len(error.doc) - error.pos < 16
                )
                if cut and len(text) > LONGEST_RECORD:
                    raise _too_long(path, f"line {line}") from None
                wanted = min(max(BLOCK, len(text)), LONGEST_RECORD + 1 - len(text))
                if cut and (more := file.read(wanted)):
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
    csv.field_size_limit(LONGEST_RECORD)
    with _opened(path) as file:
        above, names, delimiter = _header(path, _lines(path, file))
        rows = csv.reader(
            _lines(path, file), delimiter=delimiter, skipinitialspace=True, strict=True
        )
        place = f"line {above + 1}"
        try:
            for row in rows:
                if any(row[len(names) :]):
                    raise csv.Error("it has more fields than the header")
                if any(row):
                    yield place, dict.fromkeys(names, "") | dict(zip(names, row, strict=False))
                place = f"line {above + rows.line_num + 1}"
        except csv.Error as error:
            if "field limit" in str(error):
                raise _too_long(path, place) from None
            raise InputError(
                f"{path}, {place} is not a row of the table ({error}). Put each text in quotes, "
                "and double those within it."
            ) from None


def _lines(path: Path, file: TextIO) -> Iterator[str]:
    for line in iter(partial(file.readline, LONGEST_RECORD + 1), ""):
        if len(line) > LONGEST_RECORD:
            raise _too_long(path, "a line")
        yield line


def _header(path: Path, lines: Iterator[str]) -> tuple[int, list[str], str]:
    """Its line's number, its names, and the delimiter under which those name a text."""
    for number, line in enumerate(islice(lines, LINES_ABOVE_HEADER + 1), 1):
        for delimiter in DELIMITERS:
            row = csv.reader([line[:BLOCK]], delimiter=delimiter, skipinitialspace=True)
            names = list(map(column_name, next(row, [])))
            if has_text(names):
                return number, names, delimiter if len(names) > 1 else DELIMITERS[-1]
    raise InputError(f"{path} has no header that names a text. Give it the columns {FORMS}.")


def _parquet_records(path: Path) -> Records:
    import pyarrow.parquet

    try:
        file = pyarrow.parquet.ParquetFile(path, buffer_size=BLOCK, pre_buffer=False)
        names = file.schema_arrow.names
        # Other columns may hold pictures or embeddings.
        wanted = [name for name in names if column_name(name) in COLUMNS]
        if not has_text(list(map(column_name, wanted))):
            raise InputError(f"{path} has no column of text. Give it the columns {FORMS}.")
        batches = file.iter_batches(1, columns=wanted, use_threads=False)
        for number, batch in enumerate(batches, 1):
            if batch.nbytes > LONGEST_RECORD:
                raise _too_long(path, f"row {number}")
            yield f"row {number}", batch.to_pylist()[0]
    except (pyarrow.ArrowException, OSError, UnicodeError) as error:
        raise InputError(f"{path} is not a Parquet file ({error}). Download it again.") from None
