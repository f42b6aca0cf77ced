"""A checkpoint's licence, which binds the files that are made of it."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from converters.checkpoint.files import LARGEST_JSON

CARD = "README.md"
_NAME = re.compile(
    r"[\w -]*(?<![a-z])(licen[cs]es?|notices?|use[_ -]policy|copying)(?![a-z])"
    r"([\w -]|\.\d)*(\.(txt|md|rst|pdf|docx))?",
    re.IGNORECASE,
)


def licence_names(names: Iterable[str]) -> list[str]:
    """Such as LICENSE, MODEL_LICENSE, NOTICE.md and USE_POLICY.md."""
    return sorted(filter(_NAME.fullmatch, names))


def licence_files(folders: Sequence[Path]) -> dict[str, Path]:
    """Those of a model and then of its adapter, under the names that an artifact gives them."""
    return {
        f"{'adapter-' * index}{name}": path
        for index, folder in enumerate(folders)
        for name in licence_names(path.name for path in folder.iterdir())
        if (path := folder / name).is_file() and path.stat().st_size <= LARGEST_JSON
    }
