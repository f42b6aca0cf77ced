"""The licence that a checkpoint's card declares."""

import re
from collections.abc import Sequence
from pathlib import Path

import yaml

from converters.checkpoint.files import read_text
from converters.checkpoint.licence import CARD
from converters.errors import InputError

KEYS = ("license", "license_name", "license_link")
LONGEST_FRONT_MATTER = 1 << 17


def licence_terms(folders: Sequence[Path]) -> dict[str, str]:
    """Under the Hub's keys. The model's come before its adapter's, which cannot loosen them."""
    return next(filter(None, map(_declared, folders)), {})


def _declared(folder: Path) -> dict[str, str]:
    try:
        text = read_text(folder / CARD, LONGEST_FRONT_MATTER)
        front = re.match(r"\s*---[ \t]*\n(.*?)\n---[ \t]*$", text, re.DOTALL | re.MULTILINE)
        # Nodes, not values: nothing is constructed, and no alias is expanded.
        root = yaml.compose(front[1] if front else "", yaml.SafeLoader)
    except (InputError, RecursionError, yaml.YAMLError):
        return {}  # publishing warns of it
    terms = {}
    for key, node in root.value if isinstance(root, yaml.MappingNode) else ():
        first = node.value[0] if isinstance(node, yaml.SequenceNode) and node.value else node
        if key.value in KEYS and first.tag.endswith(":str") and isinstance(first.value, str):
            terms[key.value] = first.value
    return terms if "license" in terms else {}
