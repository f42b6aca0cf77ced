"""Where a model is, as people type or paste it."""

import os
import re
from contextlib import suppress
from pathlib import Path
from urllib.parse import unquote

from huggingface_hub.utils import HfUri, parse_hf_uri

_ID = r"(?P<repo>\w[\w.-]*/\w[\w.-]*?)(?:\.git)?"
_PLAIN = re.compile(rf"{_ID}(?:@(?P<revision>[\w./-]+))?/?")
_URL = re.compile(
    rf"(?:https?://)?(?:www\.)?(?:huggingface|hf)\.co/(?!datasets/|spaces/){_ID}"
    # A folder below the repository's root would be another model, so only files may follow.
    r"(?:/(?:tree|commit)/(?P<revision>[^/?#]+)|/(?:blob|resolve)/(?P<at>[^/?#]+)/[^/?#]+)?"
    r"/?(?:[?#].*)?"
)


def hub_uri(text: str) -> HfUri | None:
    with suppress(ValueError):
        return parse_hf_uri(text.rstrip("/")) if text.startswith("hf://") else None
    return None


def hub_address(text: str) -> tuple[str, str | None] | None:
    """The repository, and the revision if the text names one."""
    if (uri := hub_uri(text)) and uri.type == "model" and (uri.revision or not uri.path_in_repo):
        text = "@".join(
            filter(None, (uri.id, f"{uri.revision or ''}/{uri.path_in_repo}".strip("/")))
        )
    found = _URL.fullmatch(text) or _PLAIN.fullmatch(text)
    if not found:
        return None
    revision = unquote(found["revision"] or found.groupdict().get("at") or "main")
    return found["repo"], None if revision == "main" else revision


def locate(value: str, base: Path) -> str:
    """A folder as an absolute path, or an address on the Hub as OWNER/NAME[@REVISION]."""
    folder = base / os.path.expanduser(value)
    if not os.path.exists(folder) and (on_hub := hub_address(value.strip())):
        return "@".join(filter(None, on_hub))
    return os.path.abspath(folder)
