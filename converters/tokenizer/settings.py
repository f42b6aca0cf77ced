"""The small files beside a vocabulary. Each version of transformers spreads the facts otherwise."""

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
_TOKEN_FIELDS = ("single_word", "lstrip", "rstrip", "normalized", "special")


def read_settings(folder: Path) -> dict[str, Any]:
    """All of them under tokenizer_config.json's keys, with `added_tokens` and `eos_token_id`."""
    template = folder / "chat_template.jinja"
    config = read_json(folder / "tokenizer_config.json")
    roles = read_json(folder / "special_tokens_map.json")
    layers = (
        read_json(folder / "chat_template.json"),
        # As in transformers, the map overrides only a config of the older kind.
        *((roles, config) if "added_tokens_decoder" in config else (config, roles)),
        {
            "added_tokens": read_json(folder / "added_tokens.json") or None,
            "eos_token_id": read_json(folder / "generation_config.json").get("eos_token_id"),
            "chat_template": read_small(template) if template.is_file() else None,
        },
    )
    settings = {k: v for layer in layers for k, v in layer.items() if v not in (None, [], {})}
    if isinstance(several := settings.get("chat_template"), list):
        by_name = {e.get("name"): e.get("template") for e in several if isinstance(e, dict)}
        settings["chat_template"] = by_name.get("default")
    return settings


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
