"""The recipe that `build SOURCE --to ...` stands for."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from converters.errors import InputError
from converters.registry import FORMATS
from pipelines.recipe.reading import parse_override

Keys = dict[str, Any]
EXAMPLES = "as in gguf:Q4_K_M, openvino:4GB or onnx:int4,provider=dml"


def targets_of(specs: Sequence[str]) -> dict[str, Keys]:
    """Each is FORMAT[:ITEM,...], where an item is a type, a size or KEY=VALUE."""
    return {_name(keys): keys for spec in specs for keys in _targets(spec)}


def _targets(spec: str) -> Iterator[Keys]:
    kind, _, rest = (word.strip() for word in spec.partition(":"))
    if (kind := kind.lower()) not in FORMATS:
        raise InputError(f"--to {spec:.80}: start with one of {', '.join(FORMATS)}, {EXAMPLES}.")
    # The comma of 4,5GB parts nothing, so that it is refused and not read as 5GB.
    items = [item.strip() for item in re.findall(r"\s*\d+,\d[^,]*|[^,]+", rest) if item.strip()]
    shared = dict(parse_override(item, "--to") for item in items if "=" in item)
    goals = [{"size" if re.match(r"[\d.]", i) else "type": i} for i in items if "=" not in i]
    if not goals and shared.keys().isdisjoint(("type", "size", "max_kld")):
        goals = [{"type": usual} for usual in FORMATS[kind].usual_types]
    return ({"format": kind} | goal | shared for goal in goals or [{}])


def _name(keys: Keys) -> str:
    """Such as gguf-q4_k_m, or onnx-int4-provider-dml."""
    plain = ("format", "type", "size")
    words = [keys[key] for key in plain if key in keys]
    # A limit only judges the file, so a line that adds one means the same target.
    further = sorted(keys.keys() - {*plain, "kld_limit"})
    words += [word for key in further for word in (key, keys[key])]
    return re.sub(r"[^\w.]+", "-", "-".join(map(str, words)).lower())[:100].strip("-.")
