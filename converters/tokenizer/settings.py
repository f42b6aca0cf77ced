"""The small files beside a vocabulary. Each version of transformers spreads the facts otherwise."""

import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

from tokenizers import AddedToken

from converters.errors import InputError
from converters.files import read_json, read_small

SETTINGS_FILES = (
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "generation_config.json",
    "chat_template.jinja",
    "chat_template.json",
)
# transformers saves every template but the default one here, as NAME.jinja.
TEMPLATE_FOLDER = "additional_chat_templates"
MOST_TEMPLATES = 16
_TOKEN_FIELDS = ("single_word", "lstrip", "rstrip", "normalized", "special")


def settings_files(files: Collection[str]) -> list[str]:
    """Return those of a repository's files that `read_settings` reads."""
    template = re.compile(rf"{TEMPLATE_FOLDER}/[^/]+\.jinja")
    return [name for name in files if name in SETTINGS_FILES or template.fullmatch(name)]


def read_settings(folder: Path) -> dict[str, Any]:
    """All of them under tokenizer_config.json's keys, with `added_tokens` and `eos_token_id`.

    `chat_template` is the default template, and `named_templates` has the others by name.
    """
    config = read_json(folder / "tokenizer_config.json")
    roles = read_json(folder / "special_tokens_map.json")
    layers = (
        read_json(folder / "chat_template.json"),
        # As in transformers, the map overrides only a config of the older kind.
        *((roles, config) if "added_tokens_decoder" in config else (config, roles)),
        {
            "added_tokens": read_json(folder / "added_tokens.json") or None,
            "eos_token_id": read_json(folder / "generation_config.json").get("eos_token_id"),
            "chat_template": _template_files(folder),
        },
    )
    settings = {k: v for layer in layers for k, v in layer.items() if v not in (None, [], {})}
    settings.pop("named_templates", None)
    if "chat_template" in settings:
        saved = (_by_name(layer.get("chat_template")) for layer in layers)
        named = {name: text for templates in saved for name, text in templates.items()}
        if len(named) > MOST_TEMPLATES:
            raise InputError(f"{folder} has over {MOST_TEMPLATES} chat templates. Remove some.")
        settings |= {"chat_template": named.pop("default", None), "named_templates": named}
    return settings


def _template_files(folder: Path) -> dict[str, str]:
    paths = {path.stem: path for path in sorted(folder.glob(f"{TEMPLATE_FOLDER}/*.jinja"))}
    paths["default"] = folder / "chat_template.jinja"
    return {name: read_small(path) for name, path in paths.items() if path.is_file()}


def _by_name(saved: object) -> dict[str, str]:
    """Return the templates by name, whether one was saved, or a list or mapping of them."""
    if isinstance(saved, list):
        saved = {str(e.get("name")): e.get("template") for e in saved if isinstance(e, dict)}
    named = saved if isinstance(saved, dict) else {"default": saved}
    # The names become those of files, and of GGUF's keys.
    return {
        re.sub("[^A-Za-z0-9]", "_", name[:64]): text
        for name, text in named.items()
        if name and isinstance(text, str)
    }


def spelled(token: object) -> str | None:
    spelling = token.get("content") if isinstance(token, dict) else token
    return spelling if isinstance(spelling, str) else None


def special_spellings(settings: dict[str, Any]) -> set[str]:
    tokens = [settings.get(f"{role}_token") for role in ("bos", "eos", "unk", "pad")]
    for key in ("additional_special_tokens", "extra_special_tokens"):
        match settings.get(key):
            case list(listed):
                tokens += listed
            case dict(named):
                tokens += named.values()
    return set(filter(None, map(spelled, tokens)))


def listed_tokens(settings: dict[str, Any], origin: Path) -> dict[int, AddedToken]:
    try:
        plain, full = (settings.get(key, {}) for key in ("added_tokens", "added_tokens_decoder"))
        return {int(i): AddedToken(text, normalized=False) for text, i in plain.items()} | {
            int(i): AddedToken(
                token["content"], **{k: token[k] for k in _TOKEN_FIELDS if k in token}
            )
            for i, token in full.items()
        }
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise InputError(
            f"{origin}: the added tokens are malformed ({error}). Save the tokenizer again."
        ) from None
