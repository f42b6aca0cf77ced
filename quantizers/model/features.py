"""A feature is a way in which a model differs from a plain Llama.

Each format lists the features that it can write, and a model with any other is refused by name.
So a new layer kind, or a new field of a layer, is safe to add before any writer knows it.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import MISSING, Field, fields, is_dataclass
from typing import Any

from quantizers.model.decoder import Decoder
from quantizers.model.layers import MLP, Attention


def features(decoder: Decoder) -> set[str]:
    """Name its features, such as `MoE`, `activation relu`, `rope.yarn` or `window by block`."""
    found = set(_changed_fields(decoder)) - {"tied"}
    blocks, layers = set(decoder.blocks), set(decoder.all_layers)
    for kind in set(map(type, layers)) - {Attention, MLP}:
        found.add(kind.__name__)
        if not all(kind in map(type, block) for block in blocks):
            found.add(f"{kind.__name__} by block")
    if any([layer.norm for layer in block] != [Attention.norm, MLP.norm] for block in blocks):
        found.add("order of layers")
    # An inherited field is one object in all the kinds, so it is compared across them.
    values: defaultdict[Field[Any], set[object]] = defaultdict(set)
    for layer in layers:
        found.update(_changed_fields(layer))
        for field in fields(layer):
            values[field].add(getattr(layer, field.name))
    return found | {f"{field.name} by block" for field in values if len(values[field]) > 1}


def _changed_fields(description: Any) -> Iterator[str]:
    """Name the fields of a dataclass that are not at their defaults."""
    for field in fields(description):
        value = getattr(description, field.name)
        if is_dataclass(value):
            yield from (f"{field.name}.{name}" for name in _changed_fields(value))
        if field.default is not MISSING and value != field.default:
            yield f"{field.name} {value}" if isinstance(value, str) else field.name
