"""A manifest that strangers may read: in a report, a job's summary or a repository."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path, PureWindowsPath
from typing import Any

from pipelines.recipe.sections import companion_keys
from pipelines.store.manifest import Manifest

# Under these keys a manifest has a place, which may be on this machine.
PLACES = ("path", "adapter", "chat_template", "text", *companion_keys())
LOCAL = re.compile(r"/|[A-Za-z]:[\\/]|\\\\")
# In a message nothing marks a path's end, so a folder may have spaces, though not at its ends.
_FOLDER = r"""[^\\/\s](?:[^\\/\n:]*[^\\/\s:'"(\[=])?[\\/]+"""
IN_MESSAGE = re.compile(
    rf"""(?P<address>\b(?:https?|hf)://\S+)
    | (?: \b[A-Za-z]:[\\/]+ | (?<![\w.<\\])(?:/+|\\\\(?=[\w.-]+\\[\w$]{{2}})) ) (?:{_FOLDER})+
    | (?<![\w./-])\w[\w.-]*/(?:[\w.-]{{2,}}/){{2,}}  # an engine's message, cut within a path
    """,
    re.VERBOSE,
)
# An author's prose also has lists such as C++/Python/Java, commands such as /think, and routes.
IN_PROSE = re.compile(
    rf"""(?P<address>\b(?:https?|hf)://\S+)
    | (?: \b[A-Za-z]:[\\/]+ | (?<![\w.<\\+\#%>)\]])(?:/+(?!v\d/|api/)|\\\\)(?=[\w.-]+[\\/]) )
      (?:{_FOLDER})+
    """,
    re.VERBOSE,
)


def without_paths(manifest: Manifest) -> Manifest:
    """Local paths are cut to their last names, wherever they stand."""
    values = manifest.plain()
    known = {path: f"./{PureWindowsPath(path).name}" for path in _local_places(values)}

    def public(value: Any, key: str) -> Any:
        if key in PLACES and isinstance(value, str):
            return known.get(value, value)
        if key == "prompt_format" and isinstance(value, str):  # its markers can look like paths
            return value
        if key == "replies" and "checks" not in value:  # the model's words, not a target's name
            return value
        if key == "prompts" and isinstance(value, list):  # the recipe's, which the replies quote
            return value
        if isinstance(value, dict):
            return {name: public(item, name) for name, item in value.items()}
        if isinstance(value, list):
            return [public(item, "") for item in value]
        paths = IN_PROSE if key == "description" else IN_MESSAGE
        return shortened(value, known, paths) if isinstance(value, str) else value

    return Manifest.model_validate(public(values, ""))


def shortened(text: str, known: Mapping[str, str], paths: re.Pattern[str] = IN_MESSAGE) -> str:
    """Cut the local paths in a text. `known` gives the short forms of some of them."""
    for path in sorted(known, key=len, reverse=True):
        text = re.sub(rf"(?<![\w./]){re.escape(path)}(?![\w-])", lambda m: known[m[0]], text)
    home = re.escape(str(Path.home())) if Path.home().name else "(?!)"
    text = re.sub(rf"(?<![\w.]){home}(?![\w\\/-])", "~", text)
    return paths.sub(lambda found: found["address"] or "./", text)


def _local_places(values: dict[str, Any]) -> Iterator[str]:
    for key, value in values.items():
        if isinstance(value, dict):
            yield from _local_places(value)
        elif key in PLACES and isinstance(value, str) and LOCAL.match(value) and "{{" not in value:
            yield value
