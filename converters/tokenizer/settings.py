"""Merge tokenizer_config.json and the other small files that accompany a vocabulary.

Each version of transformers divides the settings among these files differently.
"""

import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

from tokenizers import AddedToken

from converters.errors import InputError
from converters.files import read_bounded, read_json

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
MAX_TEMPLATES = 16
_TOKEN_FIELDS = ("single_word", "lstrip", "rstrip", "normalized", "special")


def settings_files(files: Collection[str]) -> list[str]:
    """Return those of a repository's files that `read_settings` reads."""
    template = re.compile(rf"{TEMPLATE_FOLDER}/[^/]+\.jinja")
    return [name for name in files if name in SETTINGS_FILES or template.fullmatch(name)]


def read_settings(folder: Path) -> dict[str, Any]:
    """Return the merged settings, under the keys of tokenizer_config.json.

    `added_tokens` comes from added_tokens.json, and `eos_token_id` from generation_config.json.
    `chat_template` is the default template, and `named_templates` has the others by name.
    """
    config = read_json(folder / "tokenizer_config.json")
    special_map = read_json(folder / "special_tokens_map.json")
    # Later files override earlier ones. As in transformers, special_tokens_map.json overrides only
    # a config that is too old to have added_tokens_decoder.
    files = (
        read_json(folder / "chat_template.json"),
        *((special_map, config) if "added_tokens_decoder" in config else (config, special_map)),
        {
            "added_tokens": read_json(folder / "added_tokens.json") or None,
            "eos_token_id": read_json(folder / "generation_config.json").get("eos_token_id"),
            "chat_template": _read_template_files(folder),
        },
    )
    settings = {k: v for file in files for k, v in file.items() if v not in (None, [], {})}
    settings.pop("named_templates", None)
    if "chat_template" in settings:
        saved = (_templates_by_name(file.get("chat_template")) for file in files)
        named = {name: text for templates in saved for name, text in templates.items()}
        if len(named) > MAX_TEMPLATES:
            raise InputError(f"{folder} has over {MAX_TEMPLATES} chat templates. Remove some.")
        settings |= {"chat_template": named.pop("default", None), "named_templates": named}
    return settings


def _read_template_files(folder: Path) -> dict[str, str]:
    paths = {path.stem: path for path in sorted(folder.glob(f"{TEMPLATE_FOLDER}/*.jinja"))}
    paths["default"] = folder / "chat_template.jinja"
    return {name: read_bounded(path) for name, path in paths.items() if path.is_file()}


def _templates_by_name(saved: object) -> dict[str, str]:
    """Return the templates by name, whether one was saved, or a list or mapping of them."""
    if isinstance(saved, list):
        saved = {str(e.get("name")): e.get("template") for e in saved if isinstance(e, dict)}
    named = saved if isinstance(saved, dict) else {"default": saved}
    # The names are used in file names and GGUF keys.
    return {
        re.sub("[^A-Za-z0-9]", "_", name[:64]): text
        for name, text in named.items()
        if name and isinstance(text, str)
    }


def token_content(token: object) -> str | None:
    """Return the string of a token that was saved as a string or as an `AddedToken`."""
    content = token.get("content") if isinstance(token, dict) else token
    return content if isinstance(content, str) else None


def declared_specials(settings: dict[str, Any]) -> set[str]:
    """Return the strings of all the tokens that the settings declare special."""
    tokens = [settings.get(f"{name}_token") for name in ("bos", "eos", "unk", "pad")]
    for key in ("additional_special_tokens", "extra_special_tokens"):
        match settings.get(key):
            case list(listed):
                tokens += listed
            case dict(named):
                tokens += named.values()
    return set(filter(None, map(token_content, tokens)))


def extra_added_tokens(settings: dict[str, Any], origin: Path) -> dict[int, AddedToken]:
    """Return the tokens in added_tokens.json and `added_tokens_decoder`, by id."""
    try:
        plain = settings.get("added_tokens", {})
        tokens = {int(index): AddedToken(text, normalized=False) for text, index in plain.items()}
        for index, token in settings.get("added_tokens_decoder", {}).items():
            flags = {key: token[key] for key in _TOKEN_FIELDS if key in token}
            tokens[int(index)] = AddedToken(token["content"], **flags)
        return tokens
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise InputError(
            f"{origin}: the added tokens are malformed ({error}). Save the tokenizer again."
        ) from None
