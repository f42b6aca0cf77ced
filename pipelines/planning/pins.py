"""This module applies a target's `tensors` key, which pins some matrices to given types."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from converters.checkpoint.source import Source
from converters.converter import Converter
from converters.errors import InputError
from converters.export.plan import Choices, FilePlan, pinned_by
from converters.target import Target
from quantizers.model.decoder import Decoder
from quantizers.model.names import role_of
from quantizers.qtypes.qtype import QuantType

Options = Mapping[QuantType | None, int]  # the bytes that each type takes; None is float16


def with_pins(
    file: FilePlan, source: Source, target: Target, converter: Converter[Any]
) -> FilePlan:
    """Return the file plan with the pinned types.

    Matrices that the format stores as one are pinned together, and a later pattern wins.
    """
    choices = file.choices or converter.pin_choices(source, target)
    if not choices:
        raise InputError(f"{target.format} cannot mix types. Remove tensors")
    pins: dict[tuple[str, ...], Options] = {}
    for pattern, type_name in (target.tensors or {}).items():
        for names in _matching_groups(source.decoder, choices, pattern):
            pins[names] = _filter_options(choices.options[names], type_name, names[0], converter)
    if file.choices:
        choices = _restrict_choices(choices, pins)
        if target.size_preset and file.budget and choices.max_bytes < file.budget:
            raise InputError(
                f"these types keep the file smaller than {target.size}, which would name it. "
                "Pin fewer matrices, or give the size as a number"
            )
        return replace(file, choices=choices)

    qtypes, types = dict(file.qtypes), dict(file.types or {})
    size = file.size_range[0]
    for names, options in pins.items():
        qtype, new_bytes = next(iter(options.items()))
        size += new_bytes - choices.options[names].get(qtypes.get(names[0]), new_bytes)
        for name in names:
            types[name] = converter.type_name(qtype)
            qtypes.pop(name, None)
            if qtype:
                qtypes[name] = qtype
    retyped = converter.label(source, target, qtypes) != target.type
    return replace(file, qtypes=qtypes, types=types, size_range=(size, size), retyped=retyped)


def _matching_groups(decoder: Decoder, choices: Choices, pattern: str) -> list[tuple[str, ...]]:
    """Return the groups of matrices that a glob or a tensor role names."""
    matched = pinned_by(decoder, pattern)
    groups = [names for names in choices.options if matched.intersection(names)]
    if not groups:
        roles = dict.fromkeys([*map(role_of, decoder.matrices()), "head"])
        raise InputError(
            f"{pattern!r:.60} names no matrix. Write one of {', '.join(roles)}; or with its block, "
            f"as 0.down or '{len(decoder.blocks) - 1}.*'"
        )
    return groups


def _filter_options(options: Options, pinned: str, name: str, converter: Converter[Any]) -> Options:
    """Return the options of the pinned type. `int4` covers all its group sizes and symmetries."""

    def normalize(text: str) -> str:
        return text.lower().replace("fp", "f")

    types = {qtype: converter.type_name(qtype) for qtype in options}
    exact = [qtype for qtype in options if normalize(types[qtype]) == normalize(pinned)]
    matches = exact or [qtype for qtype in options if types[qtype].startswith(f"{pinned.lower()}_")]
    if not matches:
        known = (t.partition("_")[0] if t.startswith("int") else t for t in types.values())
        listed = ", ".join(dict.fromkeys(known))
        raise InputError(f"{name} cannot be {pinned!r:.60}. Choose from {listed}")
    return {qtype: options[qtype] for qtype in matches}


def _restrict_choices(choices: Choices, pins: Mapping[tuple[str, ...], Options]) -> Choices:
    options, limit = {**choices.options, **pins}, choices.time
    if limit:
        times = {names: {q: limit.times[names][q] for q in each} for names, each in options.items()}
        limit = replace(limit, times=times)
    return replace(choices, options=options, time=limit)
