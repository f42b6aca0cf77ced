"""A checkpoint's settings, read with their types checked."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from converters.errors import InputError
from converters.files import read_json

LARGEST_COUNT = 1 << 24


def _positive(value: Any) -> bool:
    return type(value) in (int, float) and 0 < value < 1e30


@dataclass(frozen=True)
class Config:
    origin: str
    values: Mapping[str, Any]

    def refuse(self, cause: str, cure: str = "Compare it with the original model's") -> InputError:
        return InputError(f"{self.origin}: {cause}. {cure}.")

    def _get(self, key: str, default: Any, kind: str, valid: Callable[[Any], bool]) -> Any:
        value = self.values.get(key)
        if value is None and default is None:
            raise self.refuse(f"{key} is missing")
        if value is not None and not valid(value):
            raise self.refuse(f"{key} must be {kind}, not {value!r:.60}")
        return default if value is None else value

    def count(self, key: str, default: int | None = None, most: int = LARGEST_COUNT) -> int:
        kind = f"a positive whole number up to {most:,}"
        return int(self._get(key, default, kind, lambda v: _positive(v) and v == int(v) <= most))

    def number(self, key: str, default: float | None = None) -> float:
        return float(self._get(key, default, "a positive number", _positive))

    def numbers(self, key: str, length: int) -> tuple[float, ...]:
        def valid(value: Any) -> bool:
            return isinstance(value, list) and len(value) == length and all(map(_positive, value))

        return tuple(map(float, self._get(key, None, f"{length} positive numbers", valid)))

    def flag(self, key: str, default: bool) -> bool:
        return bool(self._get(key, default, "true or false", lambda v: isinstance(v, bool)))

    def text(self, key: str, default: str) -> str:
        return str(self._get(key, default, "text", lambda v: isinstance(v, str)))

    def each_of(self, key: str, choices: Sequence[object], usual: Sequence[object]) -> list[Any]:
        """One of the choices for each block."""

        def valid(value: Any) -> bool:
            fits = isinstance(value, list) and len(value) == len(usual)
            return fits and all(each in choices for each in value)

        kind = f"a list of {len(usual)}, each {' or '.join(map(json.dumps, choices))}"
        return list(self._get(key, usual, kind, valid))

    def has(self, key: str) -> bool:
        return self.values.get(key) is not None

    def with_defaults(self, **usual: object) -> "Config":
        """For absent keys. One that is null stays so."""
        return Config(self.origin, {**usual, **self.values})

    def section(self, key: str) -> "Config | None":
        values = self._get(key, {}, "an object", lambda v: isinstance(v, dict))
        return Config(self.origin, values) if values else None

    def require(self, **expected: object) -> None:
        """Refuse settings that would make it another network; an absent one is as expected."""
        for key, wanted in expected.items():
            if (found := self.values.get(key)) not in (None, wanted):
                raise self.refuse(
                    f"{key}: {json.dumps(found):.60} is not supported",
                    f"Use a model with {key}: {json.dumps(wanted)}",
                )


def read_config(folder: Path) -> Config:
    path = folder / "config.json"
    if not path.is_file():
        raise InputError(
            f"{folder} has no config.json. Give a model's folder in Hugging Face's layout."
        )
    return Config(str(path), read_json(path))
