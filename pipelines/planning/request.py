"""This module holds the options of `build` and `plan`, from the command or from Python."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from os import PathLike
from typing import Any

Place = str | PathLike[str]


@dataclass(frozen=True)
class Request:
    output: Place | None = None
    source: Place | None = None
    to: Sequence[str] = ()
    name: str | None = None
    only: Sequence[str] = ()
    overrides: Mapping[str, Any] = field(default_factory=dict)
    validate: bool = True
    cache: Place | None = None
    device: str = "auto"
    baseline: Place | None = None
    ray: str | None = None  # a cluster's address
    plan_only: bool = False  # no build follows, so a config.json without weights is enough
