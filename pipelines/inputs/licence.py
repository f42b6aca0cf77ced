"""Combine the licences that the model cards of a model and its adapter declare."""

import re
from collections.abc import Sequence
from pathlib import Path

from converters.checkpoint.licence import ADAPTER_PREFIX
from pipelines.inputs.readme import read_readme

LICENCE_KEYS = ("license", "license_name", "license_link")
# With an adapter or several licences, these extra keys hold the names that each card declares.
DECLARED_KEYS = ("model_license", "adapter_license")
# These let a derived work have stricter terms. They are in order of increasing strictness.
PERMISSIVE = ("cc0-1.0", "unlicense", "mit", "bsd-2-clause", "bsd-3-clause", "apache-2.0")

Terms = dict[str, str]


def licence_terms(folders: Sequence[Path]) -> Terms:
    """Return the licence that binds a model and its adapter together, under the Hub's keys.

    The strictest licence applies, since none of them can loosen another.
    """
    cards = [_read_declared(folder) for folder in folders]
    for terms in (terms for card in cards[1:] for terms in card):
        if not terms.get("license_link", "https://").startswith("https://"):
            terms["license_link"] = ADAPTER_PREFIX + terms["license_link"]
    licences = {_licence_name(terms): terms for card in reversed(cards) for terms in card}
    strict = sorted(name for name in licences if name not in PERMISSIVE)
    if len(strict) > 1:
        binding = {"license": "other", "license_name": as_identifier(" and ".join(strict))}
    elif strict:
        binding = licences[strict[0]]
    else:
        # A permissive adapter does not make a base with an unknown licence permissive.
        binding = licences[max(licences, key=PERMISSIVE.index)] if cards[0] else {}
    if len(cards) == 1 and len(licences) <= 1:
        return binding
    names = (" and ".join(map(_licence_name, card)) for card in cards)
    return binding | dict(zip(DECLARED_KEYS, names, strict=False))


def as_identifier(name: str) -> str:
    """Convert a name to the form that the Hub requires of `license_name`."""
    return re.sub(r"[^a-z0-9.]+", "-", name.lower()).strip("-") or "other"


def _licence_name(terms: Terms) -> str:
    name = terms["license"].lower()
    return terms.get("license_name", name) if name == "other" else name


def _read_declared(folder: Path) -> list[Terms]:
    keys, _ = read_readme(folder)
    first = {key: keys[key][0] for key in LICENCE_KEYS if key in keys}
    return [first | {"license": name} for name in keys.get("license", ())]
