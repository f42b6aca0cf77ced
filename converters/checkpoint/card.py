"""What a model's author says of it. All of it may be published."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Card:
    description: str = ""  # plain text, with a blank line between paragraphs
    languages: tuple[str, ...] = ()
    datasets: tuple[str, ...] = ()
    tags: tuple[str, ...] = ()
    base_models: tuple[str, ...] = ()
    licence: Mapping[str, str] = field(default_factory=dict)  # under the Hub's keys
    repository: str | None = None  # its own, on the Hub
