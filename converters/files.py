"""Text and JSON files, as editors and trainers save them."""

import io
import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from converters.errors import InputError

LARGEST_JSON = 16 << 20
DEEPEST_JSON = 64


@contextmanager
def open_text(
    path: Path, unpacked: Callable[[Any], io.BufferedReader] | None = None
) -> Iterator[TextIO]:
    try:
        with path.open("rb") as file:
            data = unpacked(file) if unpacked else file
            yield io.TextIOWrapper(data, json.detect_encoding(data.peek()))
    except UnicodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except (FileNotFoundError, IsADirectoryError, PermissionError) as error:
        raise InputError(f"{path} cannot be read ({error.strerror}). Check the file.") from None


def read_text(path: Path, characters: int = -1) -> str:
    with open_text(path) as file:
        text = file.read(characters)
        if "\0" in text:
            raise UnicodeError
    return text


def check_size(what: object, size: int, largest: int = LARGEST_JSON) -> None:
    if size > largest:
        raise InputError(f"{what} is over the limit of {largest >> 20} MiB. Download it again.")


def read_small(path: Path, largest: int = LARGEST_JSON) -> str:
    """One of a checkpoint's files that are not weights."""
    check_size(path, path.stat().st_size, largest)
    refuse_pointer(path)
    return read_text(path)


def refuse_pointer(path: Path) -> None:
    with path.open("rb") as file:
        if file.read(32).startswith(b"version https://git-lfs"):
            raise InputError(f"{path} is a Git LFS pointer, not the file. Run `git lfs pull`.")


def read_json(path: Path) -> dict[str, Any]:
    """The object in a JSON file; empty if there is no such file."""
    if not path.is_file():
        return {}
    too_deep = InputError(f"{path} is nested over {DEEPEST_JSON} levels deep. Download it again.")
    try:
        values = json.loads(read_small(path))
    except ValueError as error:
        raise InputError(
            f"{path} is not valid JSON ({error}). Correct it, or download it again."
        ) from None
    except RecursionError:
        raise too_deep from None
    if not isinstance(values, dict):
        raise InputError(f"{path} does not hold a JSON object. Download it again.")
    level: list[Any] = [values]
    for _ in range(DEEPEST_JSON):
        inner = (part.values() if isinstance(part, dict) else part for part in level)
        level = [item for items in inner for item in items if isinstance(item, dict | list)]
    if level:
        raise too_deep
    return values
