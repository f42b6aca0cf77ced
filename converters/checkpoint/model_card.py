"""Define the metadata that is taken from a source's model card."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Card:
    """This is what the author's model card says of a model. All of it may be published.

    `source_hash` hashes this class's `repr`, so renaming it or a field makes stored builds stale.
    """

    description: str = ""  # plain text, with a blank line between paragraphs
    languages: tuple[str, ...] = ()
    datasets: tuple[str, ...] = ()
    tags: tuple[str, ...] = ()
    base_models: tuple[str, ...] = ()
    licence: Mapping[str, str] = field(default_factory=dict)  # license, license_name, license_link
    repository: str | None = None  # the source's own Hub id
