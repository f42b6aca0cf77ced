"""A checkpoint's licence, which binds the files that are made of it."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from converters.files import LARGEST_JSON

CARD = "README.md"
ADAPTERS = "adapter-"
# Whole names only, since all that matches is published. In them _ also stands for - or a space.
_TEXTS = (
    r"((model|code|weights?)_)?licen[cs]e(_agreement)?",
    r"licen[cs]e[_.](model|code|weights?|apache|mit|bsd|(apache_)?2\.0|llama_?\d(\.\d)?)",
    r"(third_party_)?notices?|copying|(acceptable_)?use_policy",
)
_NAME = re.compile(
    rf"(adapter_)?(({'|'.join(_TEXTS)})(\.(txt|md|rst))?"
    r"|baai_aquila_model_license(_agreement)?\.pdf)",
    re.IGNORECASE,
)


def licence_names(names: Iterable[str]) -> list[str]:
    """Such as LICENSE, MODEL_LICENSE, NOTICE.md and USE_POLICY.md."""
    return sorted(name for name in names if _NAME.fullmatch(re.sub("[ -]", "_", name)))


def licence_files(folders: Sequence[Path]) -> dict[str, Path]:
    """Those of a model and then of its adapter, under the names that an artifact gives them."""
    return {
        ADAPTERS * index + name: path
        for index, folder in enumerate(folders)
        for name in licence_names(path.name for path in folder.iterdir())
        if (path := folder / name).is_file() and path.stat().st_size <= LARGEST_JSON
    }
