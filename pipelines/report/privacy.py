"""This module removes local paths from what others may read: reports, summaries, repositories."""

import re
from collections.abc import Collection, Iterator
from pathlib import Path, PureWindowsPath
from typing import Any

from pipelines.recipe.sections import companion_keys
from pipelines.store.manifest import Manifest

# The values of these manifest keys may be local paths.
PATH_KEYS = ("path", "adapter", "chat_template", "text", *companion_keys())
ABSOLUTE_PATH = re.compile(r"/|[A-Za-z]:[\\/]|\\\\")
# Nothing marks a path's end in a message, so a folder's name may have spaces, except at its ends.
_FOLDER = r"""[^\\/\s](?:[^\\/\n:]*[^\\/\s:'"(\[=])?[\\/]+"""
# Both patterns match either a URL, which is kept, or the folders of a path, which are removed.
PATH_IN_MESSAGE = re.compile(
    rf"""(?P<url>\b(?:https?|hf)://\S+)
    | (?: \b[A-Za-z]:[\\/]+ | (?<![\w.<\\])(?:/+|\\\\(?=[\w.-]+\\[\w$]{{2}})) ) (?:{_FOLDER})+
    | (?<![\w./-])\w[\w.-]*/(?:[\w.-]{{2,}}/){{2,}}  # an engine's message, truncated inside a path
    """,
    re.VERBOSE,
)
# This one matches less, because prose also has C++/Python/Java, /think and /v1/chat/completions.
PATH_IN_PROSE = re.compile(
    rf"""(?P<url>\b(?:https?|hf)://\S+)
    | (?: \b[A-Za-z]:[\\/]+ | (?<![\w.<\\+\#%>)\]])(?:/+(?!v\d/|api/)|\\\\)(?=[\w.-]+[\\/]) )
      (?:{_FOLDER})+
    """,
    re.VERBOSE,
)


def redact_manifest(manifest: Manifest) -> Manifest:
    """Return the manifest with every local path shortened to its last name, in messages too."""
    values = manifest.plain()
    paths = set(local_paths(values))

    def redact(value: Any, key: str) -> Any:
        if key in PATH_KEYS and isinstance(value, str):
            return _last_name(value) if value in paths else value
        # Special tokens, prompts and replies can look like paths, and are kept as they are.
        is_target = isinstance(value, dict) and "format" in value  # a target may have any name
        if key in ("prompt_format", "prompts", "replies") and not is_target:
            return value
        if isinstance(value, dict):
            return {name: redact(item, name) for name, item in value.items()}
        if isinstance(value, list):
            return [redact(item, "") for item in value]
        pattern = PATH_IN_PROSE if key == "description" else PATH_IN_MESSAGE
        return redact_text(value, paths, pattern) if isinstance(value, str) else value

    return Manifest.model_validate(redact(values, ""))


def redact_text(
    text: str, paths: Collection[str], pattern: re.Pattern[str] = PATH_IN_MESSAGE
) -> str:
    """Shorten the known `paths` in a text, and then any others that the pattern finds."""
    for path in sorted(paths, key=len, reverse=True):
        text = re.sub(rf"(?<![\w./]){re.escape(path)}(?![\w-])", lambda m: _last_name(m[0]), text)
    if Path.home().name:  # the home folder is not the root
        text = re.sub(rf"(?<![\w.]){re.escape(str(Path.home()))}(?![\w\\/-])", "~", text)
    return pattern.sub(lambda match: match["url"] or "./", text)


def local_paths(values: dict[str, Any]) -> Iterator[str]:
    """Yield the absolute paths in a manifest or a recipe. A template's own text is not a path."""
    for key, value in values.items():
        if isinstance(value, dict):
            yield from local_paths(value)
        elif key in PATH_KEYS and ABSOLUTE_PATH.match(str(value)) and "{{" not in value:
            yield value


def _last_name(path: str) -> str:
    return f"./{PureWindowsPath(path).name}"
