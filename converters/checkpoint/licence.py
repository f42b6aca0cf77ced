"""Find a checkpoint's licence files, whose terms also apply to the converted files."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from converters.files import MAX_JSON_BYTES

README = "README.md"
ADAPTER_PREFIX = "adapter-"
# These must match a whole file name, since every match is published. An underscore also matches a
# hyphen or a space.
_STEMS = (
    r"((model|code|weights?)_)?licen[cs]e(_agreement)?",
    r"licen[cs]e[_.](model|code|weights?|apache|mit|bsd|(apache_)?2\.0|llama_?\d(\.\d)?)",
    r"(third_party_)?notices?|copying|(acceptable_)?use_policy",
)
_NAME = re.compile(
    rf"(adapter_)?(({'|'.join(_STEMS)})(\.(txt|md|rst))?"
    r"|baai_aquila_model_license(_agreement)?\.pdf)",
    re.IGNORECASE,
)


def licence_names(names: Iterable[str]) -> list[str]:
    """Return the names of licence files, such as LICENSE, NOTICE.md and USE_POLICY.md."""
    return sorted(name for name in names if _NAME.fullmatch(re.sub("[ -]", "_", name)))


def licence_files(folders: Sequence[Path]) -> dict[str, Path]:
    """Return the licence files of a model and its adapter, by their names in an artifact."""
    return {
        prefix + name: path
        for prefix, folder in zip(("", ADAPTER_PREFIX), folders, strict=False)
        for name in licence_names(path.name for path in folder.iterdir())
        if (path := folder / name).is_file() and path.stat().st_size <= MAX_JSON_BYTES
    }
