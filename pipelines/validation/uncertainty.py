"""Standard errors. They are taken over windows, since the tokens of one are alike."""

from collections.abc import Mapping, Sequence
from statistics import stdev
from typing import Any


def standard_error(by_window: Sequence[float]) -> float | None:
    return stdev(by_window) / len(by_window) ** 0.5 if len(by_window) > 1 else None


def stated_error(record: Mapping[str, Any], key: str) -> float | None:
    """A stored record that lists no windows has its errors over tokens, which are not shown."""
    return record.get(f"{key}_stderr") if "kld_by_window" in record else None


def difference_error(one: Mapping[str, Any], other: Mapping[str, Any]) -> float:
    """Of the difference between two records' KLDs on one text.

    A hard window is hard for both, so windows are paired where both records list theirs.
    """
    first, second = (record.get("kld_by_window") or [] for record in (one, other))
    if first and len(first) == len(second):
        return standard_error([a - b for a, b in zip(first, second, strict=True)]) or 0.0
    return float(other.get("kld_stderr") or one.get("kld_stderr") or 0)
