"""Read text and JSON files in whichever encoding an editor or a trainer saved them."""

import io
import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from converters.errors import InputError

MAX_JSON_BYTES = 16 << 20
MAX_JSON_DEPTH = 64


@contextmanager
def open_text(
    path: Path, decompress: Callable[[Any], io.BufferedReader] | None = None
) -> Iterator[TextIO]:
    """Open a file as UTF-8, UTF-16 or UTF-32, and turn the common failures into `InputError`."""
    try:
        with path.open("rb") as file:
            data = decompress(file) if decompress else file
            yield io.TextIOWrapper(data, json.detect_encoding(data.peek()))
    except UnicodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except (FileNotFoundError, IsADirectoryError, PermissionError) as error:
        raise InputError(f"{path} cannot be read ({error.strerror}). Check the file.") from None


def read_text(path: Path, max_chars: int = -1) -> str:
    with open_text(path) as file:
        text = file.read(max_chars)
        if "\0" in text:
            raise UnicodeError
    return text


def check_size(name: object, size: int, max_bytes: int = MAX_JSON_BYTES) -> None:
    if size > max_bytes:
        raise InputError(f"{name} is over the limit of {max_bytes >> 20} MiB. Download it again.")


def read_bounded(path: Path, max_bytes: int = MAX_JSON_BYTES) -> str:
    """Read a checkpoint's text file, unless it is too large or is a Git LFS pointer."""
    check_size(path, path.stat().st_size, max_bytes)
    check_not_lfs_pointer(path)
    return read_text(path)


def check_not_lfs_pointer(path: Path) -> None:
    with path.open("rb") as file:
        if file.read(32).startswith(b"version https://git-lfs"):
            raise InputError(f"{path} is a Git LFS pointer, not the file. Run `git lfs pull`.")


def read_json(path: Path) -> dict[str, Any]:
    """Return the object in a JSON file, or an empty one if the file does not exist."""
    if not path.is_file():
        return {}
    too_deep = InputError(f"{path} is nested over {MAX_JSON_DEPTH} levels deep. Download it again.")
    try:
        values = json.loads(read_bounded(path))
    except ValueError as error:
        raise InputError(
            f"{path} is not valid JSON ({error}). Correct it, or download it again."
        ) from None
    except RecursionError:
        raise too_deep from None
    if not isinstance(values, dict):
        raise InputError(f"{path} does not hold a JSON object. Download it again.")
    level: list[Any] = [values]
    for _ in range(MAX_JSON_DEPTH):
        children = (node.values() if isinstance(node, dict) else node for node in level)
        level = [item for items in children for item in items if isinstance(item, dict | list)]
    if level:
        raise too_deep
    return values
