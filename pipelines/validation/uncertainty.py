"""Standard errors. They are taken over windows, since the tokens of one are alike."""

from collections.abc import Sequence
from statistics import stdev

from pipelines.store.manifest import Scores


def standard_error(by_window: Sequence[float]) -> float | None:
    return stdev(by_window) / len(by_window) ** 0.5 if len(by_window) > 1 else None


def stated_error(record: Scores, key: str) -> float | None:
    """A stored record that lists no windows has its errors over tokens, which are not shown."""
    return getattr(record, f"{key}_stderr", None) if record.kld_by_window else None


def difference_error(one: Scores, other: Scores) -> float:
    """Of the difference between two records' KLDs on one text.

    A hard window is hard for both, so windows are paired where both records list theirs.
    """
    first, second = (record.kld_by_window or [] for record in (one, other))
    if first and len(first) == len(second):
        return standard_error([a - b for a, b in zip(first, second, strict=True)]) or 0.0
    return float(other.kld_stderr or one.kld_stderr or 0)
