"""A target's `tensors`: matrices whose type the recipe decides."""

from collections.abc import Mapping
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any

from converters.checkpoint.source import Source
from converters.converter import Converter
from converters.errors import InputError
from converters.export.plan import Choices, FilePlan
from converters.target import Target
from quantizers.model.decoder import Decoder
from quantizers.model.names import role_of
from quantizers.qtypes.qtype import QuantType

Options = Mapping[QuantType | None, int]


def with_pins(
    file: FilePlan, source: Source, target: Target, converter: Converter[Any]
) -> FilePlan:
    """Matrices that the format stores as one are pinned together. A later pattern wins."""
    any_mix = target.model_copy(update={"type": None, "size": None, "max_kld": 1.0})
    choices = file.choices or converter.plan(source, any_mix, None).choices
    if not choices:
        raise InputError(f"{target.format} cannot mix types. Remove tensors")
    pins: dict[tuple[str, ...], Options] = {}
    for pattern, kind in (target.tensors or {}).items():
        for names in _matching(source.decoder, choices, pattern):
            pins[names] = _of_type(choices.options[names], kind, names[0], converter)
    if file.choices:
        return replace(file, choices=_narrowed(choices, pins))

    qtypes, types, (size, _) = dict(file.qtypes), dict(file.types or {}), file.size_range
    for names, options in pins.items():
        qtype, new_bytes = next(iter(options.items()))
        size += new_bytes - choices.options[names].get(qtypes.get(names[0]), new_bytes)
        for name in names:
            types[name] = converter.type_name(qtype)
            qtypes.pop(name, None)
            qtypes |= {name: qtype} if qtype else {}
    retyped = converter.label(source, target, qtypes) != target.type
    return replace(file, qtypes=qtypes, types=types, size_range=(size, size), retyped=retyped)


def _matching(decoder: Decoder, choices: Choices, pattern: str) -> list[tuple[str, ...]]:
    wanted = decoder.head if pattern == "head" else pattern
    found = [
        names
        for names in choices.options
        if any(fnmatchcase(name, wanted) or role_of(name) == wanted for name in names)
    ]
    if not found:
        parts = dict.fromkeys([*map(role_of, decoder.matrices()), "head"])
        raise InputError(
            f"{pattern!r:.60} names no matrix. Write one of {', '.join(parts)}; or with its block, "
            f"as 0.down or '{len(decoder.blocks) - 1}.*'"
        )
    return found


def _of_type(options: Options, kind: str, name: str, converter: Converter[Any]) -> Options:
    """`int4` stands for all its groups and symmetries, and f16 for fp16."""

    def spelled(text: str) -> str:
        return text.lower().replace("fp", "f")

    types = {qtype: converter.type_name(qtype) for qtype in options}
    exact = [qtype for qtype in options if spelled(types[qtype]) == spelled(kind)]
    found = exact or [g for g in options if types[g].startswith(f"{kind.lower()}_")]
    if not found:
        known = (t.partition("_")[0] if t.startswith("int") else t for t in types.values())
        raise InputError(
            f"{name} cannot be {kind!r:.60}. Choose from {', '.join(dict.fromkeys(known))}"
        )
    return {qtype: options[qtype] for qtype in found}


def _narrowed(choices: Choices, pins: Mapping[tuple[str, ...], Options]) -> Choices:
    options, limit = {**choices.options, **pins}, choices.time
    if limit:
        times = {names: {g: limit.times[names][g] for g in each} for names, each in options.items()}
        limit = replace(limit, times=times)
    return replace(choices, options=options, time=limit)
