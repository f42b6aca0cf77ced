"""Read a checkpoint's config.json, and check the type of each value."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from converters.errors import InputError
from converters.files import read_json

MAX_COUNT = 1 << 24


def _positive(value: Any) -> bool:
    return type(value) in (int, float) and 0 < value < 1e30


def _is_list(value: Any, length: int) -> bool:
    return isinstance(value, list) and len(value) == length


@dataclass(frozen=True)
class Config:
    """This is a JSON object with typed getters.

    A getter returns its default for a key that is absent or null, and raises `InputError` if there
    is no default or the value has the wrong type.
    """

    origin: str  # the file's path, for error messages
    values: Mapping[str, Any]

    def error(self, cause: str, fix: str = "Compare it with the original model's") -> InputError:
        """Return an error that names this file, the cause and the fix."""
        return InputError(f"{self.origin}: {cause}. {fix}.")

    def _get(self, key: str, default: Any, expected: str, is_valid: Callable[[Any], bool]) -> Any:
        value = self.values.get(key)
        if value is None and default is None:
            raise self.error(f"{key} is missing")
        if value is not None and not is_valid(value):
            raise self.error(f"{key} must be {expected}, not {value!r:.60}")
        return default if value is None else value

    def count(self, key: str, default: int | None = None, maximum: int = MAX_COUNT) -> int:
        rule = f"a positive whole number up to {maximum:,}"
        return int(self._get(key, default, rule, lambda v: _positive(v) and v == int(v) <= maximum))

    def count_or_zero(self, key: str, maximum: int = MAX_COUNT) -> int:
        return self.count(key, maximum=maximum) if self.values.get(key) else 0

    def number(self, key: str, default: float | None = None) -> float:
        return float(self._get(key, default, "a positive number", _positive))

    def numbers(self, key: str, length: int) -> tuple[float, ...]:
        def is_valid(value: Any) -> bool:
            return _is_list(value, length) and all(map(_positive, value))

        return tuple(map(float, self._get(key, None, f"{length} positive numbers", is_valid)))

    def flag(self, key: str, default: bool) -> bool:
        return bool(self._get(key, default, "true or false", lambda v: isinstance(v, bool)))

    def text(self, key: str, default: str) -> str:
        return str(self._get(key, default, "text", lambda v: isinstance(v, str)))

    def per_block(self, key: str, choices: Sequence[Any], default: Sequence[Any]) -> list[Any]:
        """Return a list such as `layer_types`, which has one of `choices` for each block."""

        def is_valid(value: Any) -> bool:
            return _is_list(value, len(default)) and all(item in choices for item in value)

        expected = f"a list of {len(default)}, each {' or '.join(map(json.dumps, choices))}"
        return list(self._get(key, default, expected, is_valid))

    def has(self, key: str) -> bool:
        return self.values.get(key) is not None

    def with_defaults(self, **defaults: object) -> "Config":
        """Return a copy with the absent keys filled in. A key that is null stays null."""
        return Config(self.origin, {**defaults, **self.values})

    def section(self, key: str) -> "Config | None":
        """Return a nested object, or None if it is absent or empty."""
        values = self._get(key, {}, "an object", lambda v: isinstance(v, dict))
        return Config(self.origin, values) if values else None

    def require(self, **supported: object) -> None:
        """Reject values that would change the architecture. An absent key is accepted."""
        for key, expected in supported.items():
            if (actual := self.values.get(key)) not in (None, expected):
                fix = f"Use a model with {key}: {json.dumps(expected)}"
                raise self.error(f"{key}: {json.dumps(actual):.60} is not supported", fix)


def read_config(folder: Path) -> Config:
    path = folder / "config.json"
    if not path.is_file():
        raise InputError(
            f"{folder} has no config.json. Give a model's folder in Hugging Face's layout."
        )
    return Config(str(path), read_json(path))
