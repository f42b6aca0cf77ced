"""Parse and format sizes as people write them, such as 4.5GB or 4.5bpw."""

import re
from contextlib import suppress
from decimal import Decimal
from math import ceil
from typing import Any

UNITS = {"b": 1}
UNITS |= {f"{prefix}b": 1000**power for power, prefix in enumerate("kmgt", 1)}
UNITS |= {f"{prefix}ib": 1024**power for power, prefix in enumerate("kmgt", 1)}

# A size is a number of bytes, or a string of bits per weight such as "4.5bpw". A target's size may
# also be a preset's name, which its format turns into bytes.
Size = int | str


def parse_size(value: Any) -> Size | None:
    if value is None:
        return None
    text = str(value).strip().lower()
    with_unit = f"{text}b" if text.isdecimal() else text
    match = re.fullmatch(r"(\d{0,15}\.?\d{1,15})\s*([a-z]+)", with_unit)
    if match and (number := Decimal(match[1])):
        if match[2] == "bpw":
            return f"{number.normalize():f}bpw"
        if match[2] in UNITS:
            return max(1, int(number * UNITS[match[2]]))
    raise ValueError(
        f"{value!r:.60} is not a size; write a positive number and its unit in full, as in 92MB, "
        "4.5GB, 4GiB or 4.5bpw"
    )


def parse_bytes(value: Any) -> int:
    """Parse a size that is not a model's, and so cannot be in bits per weight."""
    with suppress(ValueError):
        if isinstance(size := parse_size(value), int):
            return size
    raise ValueError(f"{value!r:.60} is not a size; write it as 20GB or 500MB")


def size_bytes(size: Size, parameters: int) -> int:
    if isinstance(size, int):
        return size
    return int(Decimal(size.removesuffix("bpw")) * parameters / 8)


def format_size(size: int) -> str:
    """Format a number of bytes for display, as in "4.52 GB"."""
    unit = next((unit for unit in ("GB", "MB") if size >= UNITS[unit.lower()]), "kB")
    return f"{size / UNITS[unit.lower()]:.{2 if unit == 'GB' else 1}f} {unit}"


def format_size_up(size: int, parameters: int) -> str:
    """Format a size in bytes and in bits per weight.

    Both are rounded up, so that either can be copied into a recipe as a size that fits.
    """
    unit = next((unit for unit in ("GB", "MB") if size >= 10 * UNITS[unit.lower()]), "kB")
    in_unit = ceil(100 * size / UNITS[unit.lower()]) / 100
    return f"{in_unit:.2f}{unit} ({ceil(800 * size / parameters) / 100:.2f}bpw)"
