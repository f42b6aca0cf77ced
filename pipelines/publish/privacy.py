"""A manifest that strangers may read."""

import re
from typing import Any

from pipelines.output import Manifest

# Under these keys a manifest has a place, which may be on this machine.
PLACES = ("path", "adapter", "chat_template", "text", "predictors")
LOCAL = re.compile(r"(?:/|[A-Za-z]:[\\/]|\\\\)(?:.*[\\/])?")


def public_manifest(manifest: Manifest) -> Manifest:
    """Local paths are cut to their last names. The source's warnings quote paths, and so go."""
    public: Manifest = _without_paths(manifest)
    public["source"]["warnings"] = []
    public["recipe"].pop("publish")
    public.pop("outdated", None)
    return public


def _without_paths(value: Any, key: str = "") -> Any:
    if isinstance(value, dict):
        return {name: _without_paths(item, name) for name, item in value.items()}
    if key in PLACES and isinstance(value, str) and "{{" not in value:
        folders = LOCAL.match(value)
        return f"./{value[folders.end() :]}" if folders else value
    return value
