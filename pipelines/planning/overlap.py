"""Keeping the scored text out of calibration, where it would flatter the scores."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from math import ceil

from torch import Tensor

from converters.checkpoint.source import Source
from converters.errors import InputError
from converters.target import Target
from pipelines.inputs.texts import sequence_length, text_sequences
from pipelines.planning.trials import trial_samples
from pipelines.recipe.sections import Calibration, Recipe
from pipelines.validation.reference import ScoringText

# Unrelated texts share no run of this many ids.
RUN = 32
# What the scored text has this often is its records' frame, such as a system prompt.
FRAME_REPEATS = 3


def sequences_for(
    targets: Collection[Target],
    source: Source,
    recipe: Recipe,
    scored: ScoringText | None,
    warnings: list[str],
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the sequences on which these targets calibrate, score their trials and are tuned."""
    tuning = any(target.tuned for target in targets)
    searching = tuning or any(target.max_kld for target in targets)
    spare, further = trial_samples(recipe) * searching, recipe.calibration.samples * tuning
    return unscored_sequences(source, recipe.calibration, spare, further, scored, warnings)


def unscored_sequences(
    source: Source,
    wanted: Calibration,
    spare: int,
    further: int,
    scored: ScoringText | None,
    warnings: list[str],
) -> tuple[Tensor, Tensor, Tensor]:
    """The calibration text's first windows that are not in the scored text, `spare` more, and up
    to `further` after those."""
    assert wanted.text
    context = sequence_length(wanted, source.decoder.context)
    held_out = scored.sequences.flatten().tolist() if scored else []
    needed = wanted.samples + spare
    reserve = needed + further + 2 * ceil(len(held_out) / context) + 2
    try:
        sequences = text_sequences(wanted.text, source.tokenizer, needed, context, needed + reserve)
    except InputError as error:
        why = f" ({spare} of the samples are held out, for max_kld or effort.)" * bool(spare)
        raise InputError(f"{error}{why * ('samples of' in str(error))}") from None

    length = min(RUN, context // 2)
    seen = _own_runs(held_out, length)
    clean = [i for i, ids in enumerate(sequences.tolist()) if seen.isdisjoint(_runs(ids, length))]
    if clean[:needed] != list(range(needed)):
        overlap = f"The validation text overlaps the calibration text, {wanted.text}"
        if len(clean) < spare + wanted.samples / 2:
            raise InputError(
                f"{overlap}, and the rest has under half of the {wanted.samples} samples. Name "
                "another validation.text or a longer calibration.text, or lower the samples."
            )
        count = min(wanted.samples, len(clean) - spare)
        warnings.append(f"{overlap}. Calibration skips that part, and takes {count} windows.")
    sequences, count = sequences[clean], min(wanted.samples, len(clean) - spare)
    return sequences[:count], sequences[count : count + spare], sequences[count + spare :][:further]


def _own_runs(ids: Sequence[int], length: int) -> set[int]:
    """Those that are not mostly frame, which unrelated records of one data set share."""
    half = length // 2
    halves = list(_runs(ids, half))
    counts, framed = Counter(halves), [False] * len(ids)
    for start, run in enumerate(halves):
        if counts[run] >= FRAME_REPEATS:
            framed[start : start + half] = [True] * half
    runs = _runs(ids, length)
    if 2 * sum(framed) > len(ids):  # the scores then rest on what repeats
        return set(runs)
    return {run for start, run in enumerate(runs) if sum(framed[start : start + length]) <= half}


def _runs(ids: Sequence[int], length: int) -> Iterator[int]:
    """As hashes, which take less room."""
    return (hash(tuple(ids[start : start + length])) for start in range(len(ids) - length + 1))
