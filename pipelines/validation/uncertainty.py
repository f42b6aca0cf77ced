"""Standard errors are taken over sequences, since the tokens within one are correlated."""

from collections.abc import Sequence
from statistics import stdev

from pipelines.store.manifest import Scores


def standard_error(by_sequence: Sequence[float]) -> float | None:
    return stdev(by_sequence) / len(by_sequence) ** 0.5 if len(by_sequence) > 1 else None


def recorded_error(record: Scores, key: str) -> float | None:
    """Return the standard error of the figure `key`, if it was taken over sequences.

    A stored record without `kld_by_window` took its errors over tokens, which understates them.
    """
    return getattr(record, f"{key}_stderr", None) if record.kld_by_window else None


def difference_error(one: Scores, other: Scores) -> float:
    """Return the standard error of the difference between two records' KLDs on the same text.

    A hard sequence is hard for both, so sequences are paired where both records list theirs.
    """
    first, second = (record.kld_by_window or [] for record in (one, other))
    if first and len(first) == len(second):
        return standard_error([a - b for a, b in zip(first, second, strict=True)]) or 0.0
    return float(other.kld_stderr or one.kld_stderr or 0)
