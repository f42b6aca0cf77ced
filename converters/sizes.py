"""A target's `size`, as people write it."""

import re
from contextlib import suppress
from decimal import Decimal
from typing import Any

UNITS = {"b": 1}
UNITS |= {f"{prefix}b": 1000**power for power, prefix in enumerate("kmgt", 1)}
UNITS |= {f"{prefix}ib": 1024**power for power, prefix in enumerate("kmgt", 1)}

# Bytes, or bits per weight as in "4.5bpw".
Size = int | str


def parse_size(value: Any) -> Size | None:
    if value is None:
        return None
    text = str(value).strip().lower()
    found = re.fullmatch(r"(\d{0,15}\.?\d{1,15})\s*([a-z]+)", text + "b" * text.isdecimal())
    if found and (number := Decimal(found[1])):
        if found[2] == "bpw":
            return f"{number.normalize():f}bpw"
        if found[2] in UNITS:
            return max(1, int(number * UNITS[found[2]]))
    raise ValueError(
        f"{value!r:.60} is not a size; write a positive number and its unit in full, as in 92MB, "
        "4.5GB, 4GiB or 4.5bpw"
    )


def parse_bytes(value: Any) -> int:
    """A size that belongs to no model."""
    with suppress(ValueError):
        if isinstance(size := parse_size(value), int):
            return size
    raise ValueError(f"{value!r:.60} is not a size; write it as 20GB or 500MB")


def size_bytes(size: Size, parameters: int) -> int:
    if isinstance(size, int):
        return size
    return int(Decimal(size.removesuffix("bpw")) * parameters / 8)


def spelled(size: int) -> str:
    unit = next((unit for unit in ("GB", "MB") if size >= UNITS[unit.lower()]), "kB")
    return f"{size / UNITS[unit.lower()]:.{2 if unit == 'GB' else 1}f} {unit}"


def rounded_up(size: int, parameters: int) -> str:
    """In both spellings, neither less than `size`, so that either can be copied into a recipe."""
    unit = next((unit for unit in ("GB", "MB") if size >= 10 * UNITS[unit.lower()]), "kB")
    hundredths = (-(-100 * size // UNITS[unit.lower()]), -(-800 * size // parameters))
    return f"{hundredths[0] / 100:.2f}{unit} ({hundredths[1] / 100:.2f}bpw)"
