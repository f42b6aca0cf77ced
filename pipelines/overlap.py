"""Keeping the scored text out of calibration, where it would flatter the scores."""

from collections.abc import Iterator, Sequence
from math import ceil

from torch import Tensor

from converters.checkpoint.source import Source
from converters.errors import InputError
from pipelines.recipe import Calibration
from pipelines.texts import text_windows, window_length
from pipelines.validation.reference import ScoringText

# Unrelated texts share no run of this many ids.
RUN = 32


def unscored_windows(
    source: Source, wanted: Calibration, spare: int, scored: ScoringText | None, warnings: list[str]
) -> tuple[Tensor, Tensor]:
    """The calibration text's first windows that are not in the scored text, and `spare` more."""
    assert wanted.text
    context = window_length(wanted, source.decoder.context)
    held_out = scored.windows.flatten().tolist() if scored else []
    needed, reserve = wanted.samples + spare, 2 * ceil(len(held_out) / context) + 2
    try:
        windows = text_windows(wanted.text, source.tokenizer, needed, context, needed + reserve)
    except InputError as error:
        why = f" ({spare} of the samples are for max_kld's trials.)" * bool(spare)
        raise InputError(f"{error}{why * ('samples of' in str(error))}") from None

    length = min(RUN, context // 2)
    seen = set(_runs(held_out, length))
    clean = [i for i, ids in enumerate(windows.tolist()) if seen.isdisjoint(_runs(ids, length))]
    if clean[:needed] != list(range(needed)):
        overlap = f"The validation text overlaps the calibration text, {wanted.text}"
        # With too few windows left, the cure would cost more than the fault.
        if len(clean) >= spare + wanted.samples / 2:
            windows = windows[clean]
            count = min(wanted.samples, len(clean) - spare)
            warnings.append(f"{overlap}. Calibration skips that part, and takes {count} windows.")
        else:
            warnings.append(f"{overlap}, so the scores are too good. Validate on another text.")
    count = min(wanted.samples, len(windows) - spare)
    return windows[:count], windows[count : count + spare]


def _runs(ids: Sequence[int], length: int) -> Iterator[tuple[int, ...]]:
    return (tuple(ids[start : start + length]) for start in range(len(ids) - length + 1))
