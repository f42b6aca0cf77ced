"""This module chooses the texts for calibration, for distillation and to hold out.

None of them may overlap the validation text, which would make the scores look better than they are.
The held-out text scores `max_kld`'s trials, and judges distillation.
"""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from math import ceil
from typing import NamedTuple

from torch import Tensor

from converters.checkpoint.source import Source
from converters.errors import InputError
from converters.target import Target
from pipelines.inputs.texts import sequence_length, text_sequences
from pipelines.recipe.sections import Recipe, Validation
from pipelines.validation.reference import SHIPPED, ScoringText, scoring_text

HELD_OUT_SAMPLES, HELD_OUT_CONTEXT = 8, 512
# Unrelated texts share no n-gram of this many tokens.
NGRAM = 32
# What the validation text repeats this often is boilerplate, such as a system prompt.
BOILERPLATE_REPEATS = 3


class TextSplit(NamedTuple):
    """These are consecutive parts of the calibration text, each [sequences, tokens]."""

    calibration: Tensor
    held_out: Tensor
    distillation: Tensor  # shorter than requested if the text runs out


def extra_samples(recipe: Recipe, targets: Collection[Target]) -> tuple[int, int]:
    """Return how many sequences of the recipe's text these targets hold out, and distill on."""
    distills = any(target.distilled for target in targets)
    # The held-out text should be like the validation text. If that is built in, so is this one.
    holds_out = recipe.validation.text and (distills or any(t.max_kld for t in targets))
    held_out = min(HELD_OUT_SAMPLES, recipe.validation.samples) if holds_out else 0
    return held_out, recipe.calibration.samples if distills else 0


def held_out_text(source: Source, recipe: Recipe, split: TextSplit | None) -> ScoringText:
    """Return the held-out part of the recipe's calibration text, or else a built-in text."""
    if split and len(split.held_out):
        return ScoringText(str(recipe.calibration.text), split.held_out)
    context = min(HELD_OUT_CONTEXT, sequence_length(recipe.validation, source.decoder.context))
    settings = Validation(samples=min(HELD_OUT_SAMPLES, recipe.validation.samples), context=context)
    return scoring_text(source, settings, SHIPPED / "search")


def split_text(
    source: Source,
    recipe: Recipe,
    extra: tuple[int, int],
    validation_text: ScoringText | None,
    warnings: list[str],
) -> TextSplit:
    """Tokenize the text, and split those sequences that do not overlap the validation text.

    `extra` comes from `extra_samples`. If sequences are skipped, a line is added to `warnings`.
    """
    settings = recipe.calibration
    assert settings.text
    held_out, distillation = extra
    context = sequence_length(settings, source.decoder.context)
    scored_ids = validation_text.sequences.flatten().tolist() if validation_text else []
    needed = settings.samples + held_out
    limit = 2 * needed + distillation + 2 * ceil(len(scored_ids) / context) + 2
    try:
        sequences = text_sequences(settings.text, source.tokenizer, needed, context, limit)
    except InputError as error:
        if not held_out or "samples of" not in str(error):
            raise
        why = f"{held_out} of the samples are held out, for max_kld or effort."
        raise InputError(f"{error} ({why})") from None

    n = min(NGRAM, context // 2)
    scored = _distinctive_ngrams(scored_ids, n)
    clean = [i for i, ids in enumerate(sequences.tolist()) if scored.isdisjoint(_ngrams(ids, n))]
    count = min(settings.samples, len(clean) - held_out)
    if clean[:needed] != list(range(needed)):
        overlap = f"The validation text overlaps the calibration text, {settings.text}"
        if count < settings.samples / 2:
            raise InputError(
                f"{overlap}, and the rest has under half of the {settings.samples} samples. Name "
                "another validation.text or a longer calibration.text, or lower the samples."
            )
        warnings.append(f"{overlap}. Calibration skips that part, and takes {count} samples.")
    calibration, rest = sequences[clean[:count]], sequences[clean[count:]]
    return TextSplit(calibration, rest[:held_out], rest[held_out:][:distillation])


def _distinctive_ngrams(ids: Sequence[int], n: int) -> set[int]:
    """Return the n-grams that are not mostly boilerplate, which unrelated records also share."""
    half = n // 2
    short_ngrams = list(_ngrams(ids, half))
    counts = Counter(short_ngrams)
    boilerplate = [False] * len(ids)
    for start, ngram in enumerate(short_ngrams):
        if counts[ngram] >= BOILERPLATE_REPEATS:
            boilerplate[start : start + half] = [True] * half
    ngrams = _ngrams(ids, n)
    if 2 * sum(boilerplate) > len(ids):  # the scores then depend on the boilerplate itself
        return set(ngrams)
    return {ngram for i, ngram in enumerate(ngrams) if sum(boilerplate[i : i + n]) <= half}


def _ngrams(ids: Sequence[int], n: int) -> Iterator[int]:
    """Yield each n-gram's hash, which takes less memory than the n-gram."""
    return (hash(tuple(ids[start : start + n])) for start in range(len(ids) - n + 1))
