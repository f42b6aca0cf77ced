"""Folders that users name."""

import os
from os import PathLike
from pathlib import Path

from converters.errors import InputError


def checked_spelling(path: Path) -> Path:
    """The engines take paths as UTF-8, whatever the locale is."""
    try:
        whole = str(path.absolute())
        if os.fsencode(whole) == whole.encode():
            return path
    except UnicodeError:
        pass
    raise InputError(
        f"{str(path.absolute())!a} is not spelled in UTF-8 here. Set PYTHONUTF8=1, or rename it."
    )


def nearest_existing(folder: Path) -> Path:
    return next(
        parent for parent in (folder, *folder.absolute().parents) if os.path.lexists(parent)
    )


def writable_folder(path: str | PathLike[str], flag: str) -> Path:
    folder = checked_spelling(Path(os.path.expanduser(path)))
    nearest = nearest_existing(folder)
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise InputError(f"{nearest} is not a folder that can be written. Choose another {flag}.")
    return folder
