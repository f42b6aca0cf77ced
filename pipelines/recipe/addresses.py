"""Parse a model's address as people type or paste it: a folder, a Hub id or a URL."""

import os
import re
from contextlib import suppress
from pathlib import Path
from urllib.parse import unquote

from huggingface_hub.utils import HfUri, parse_hf_uri

_REPO = r"(?P<repo>\w[\w.-]*/\w[\w.-]*?)(?:\.git)?"
_HUB_ID = re.compile(rf"{_REPO}(?:@(?P<revision>[\w./-]+))?/?")
_URL = re.compile(
    rf"(?:https?://)?(?:www\.)?(?:huggingface|hf)\.co/(?!datasets/|spaces/){_REPO}"
    # A folder below the repository's root would be another model, so only files may follow.
    r"(?:/(?:tree|commit)/(?P<revision>[^/?#]+)|/(?:blob|resolve)/(?P<at>[^/?#]+)/[^/?#]+)?"
    r"/?(?:[?#].*)?"
)


def hub_uri(text: str) -> HfUri | None:
    """Parse an hf:// URI, or return None if the text is not a valid one."""
    with suppress(ValueError):
        return parse_hf_uri(text.rstrip("/")) if text.startswith("hf://") else None
    return None


def hub_address(text: str) -> tuple[str, str | None] | None:
    """Return the repository and the revision, if any, or None if the text is not a Hub address."""
    if (uri := hub_uri(text)) and uri.type == "model" and (uri.revision or not uri.path_in_repo):
        revision = f"{uri.revision or ''}/{uri.path_in_repo}".strip("/")  # it may contain slashes
        text = f"{uri.id}@{revision}" if revision else uri.id
    match = _URL.fullmatch(text) or _HUB_ID.fullmatch(text)
    if not match:
        return None
    revision = unquote(match["revision"] or match.groupdict().get("at") or "main")
    return match["repo"], None if revision == "main" else revision


def resolve_address(value: str, base: Path) -> str:
    """Normalize a folder to an absolute path, and a Hub address to OWNER/NAME[@REVISION]."""
    folder = base / os.path.expanduser(value)
    if not os.path.exists(folder) and (on_hub := hub_address(value.strip())):
        return "@".join(filter(None, on_hub))
    return os.path.abspath(folder)
