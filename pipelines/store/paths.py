"""This module checks the folders that users name."""

import os
from contextlib import suppress
from pathlib import Path

from converters.errors import InputError


def check_path_encoding(path: Path) -> Path:
    """Return the path if it is UTF-8 on disk, which the engines assume in any locale."""
    absolute = str(path.absolute())
    with suppress(UnicodeError):
        if os.fsencode(absolute) == absolute.encode():
            return path
    raise InputError(f"{absolute!a} is not encoded as UTF-8 here. Set PYTHONUTF8=1, or rename it.")


def nearest_existing(folder: Path) -> Path:
    return next(filter(os.path.lexists, (folder, *folder.absolute().parents)))


def writable_folder(path: str | os.PathLike[str], flag: str) -> Path:
    folder = check_path_encoding(Path(os.path.expanduser(path)))
    nearest = nearest_existing(folder)
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise InputError(f"{nearest} is not a folder that can be written. Choose another {flag}.")
    return folder
