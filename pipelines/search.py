"""A target with `max_kld`: the smallest mix that meets it, found by trials on the engine."""

import shutil
from bisect import bisect_left
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor

from converters.checkpoint.source import Source
from converters.plan import Ladder
from pipelines.artifacts import Artifact
from pipelines.child import ChildError
from pipelines.mixing import Mix, best_mixes, harm_estimate
from pipelines.model import Model
from pipelines.progress import say, step
from pipelines.recipe import Recipe, Target, Validation
from pipelines.targets import Job
from pipelines.texts import window_length
from pipelines.validation.artifact import BadLogitsError, measured_kld
from pipelines.validation.reference import SHIPPED, ScoringText, scoring_text, source_reference
from pipelines.writing import artifact_path, write_target
from quantizers.grids import Grid

SAMPLES, CONTEXT = 8, 512
MOST_TRIALS = 5
# Shares of the limit. What is left over allows for the validation text being harder than this one.
ACCEPTED, AIMED_AT, NEAR_ENOUGH = 0.87, 0.83, 0.78
# A step up aims at this share of the limit, and each further one at the square of the last.
FIRST_STEP = 0.93
LEAST_KLD = 1e-9
# Sizes that differ by less than this share are not worth another trial.
RESOLUTION = 0.003


def trial_samples(recipe: Recipe) -> int:
    """How many windows of the calibration text the trials take. They are scored on text as like
    the validation text as can be had, yet neither scored nor calibrated on."""
    both_given = recipe.calibration.text and recipe.validation.text
    return min(SAMPLES, recipe.validation.samples) if both_given else 0


def search_text(source: Source, recipe: Recipe, spare: Tensor | None) -> ScoringText:
    if spare is not None and len(spare):
        return ScoringText(str(recipe.calibration.text), spare)
    context = min(CONTEXT, window_length(recipe.validation, source.decoder.context))
    wanted = Validation(samples=min(SAMPLES, recipe.validation.samples), context=context)
    return scoring_text(source, wanted, SHIPPED / "search")


def searched_grids(
    model: Model,
    job: Job,
    trial_text: ScoringText,
    limit_text: ScoringText | None,
    wanted: Validation,
    folder: Path,
) -> tuple[Mapping[str, Grid], dict[str, Any]]:
    """The grids, and the manifest's account of the search. Trials come and go in `folder`."""
    target, limit = job.target, kld_limit(job.target, wanted)
    assert job.ladder and limit
    within = best_mixes(job.ladder, harm_estimate(model, target.method, job.calibration))
    account: dict[str, Any] = {"text": trial_text.name, "samples": len(trial_text.windows)}

    def measure(text: ScoringText, key: str, mix: Mix) -> float:
        artifact = Artifact(target.format, artifact_path(target, folder))
        reference = source_reference(model, text)
        folder.mkdir()
        try:
            write_target(model, job, mix.grids, folder)
            with step("Scoring a trial"):
                kld = measured_kld(artifact, model.source, reference, wanted)
            size = artifact.weight_bytes()
        except (ChildError, BadLogitsError) as error:
            raise RuntimeError(f"a trial could not be scored: {error}") from None
        finally:
            shutil.rmtree(folder)
        where = " on the validation text" * (text is limit_text)
        say(f"{job.name}: a trial of {size / 1e6:.1f} MB has a KLD of {kld:.4f}{where}")
        trial = {"weight_bytes": size, "kld": kld, "estimated_kld": mix.harm}
        account.setdefault(key, []).append(trial)
        return kld

    account["trials"] = []
    mix = smallest_meeting(limit, job.ladder, within, partial(measure, trial_text, "trials"))
    if limit_text:
        mix = stepped_up(limit, job.ladder, within, partial(measure, limit_text, "steps"), mix)
    return mix.grids, account


def kld_limit(target: Target, wanted: Validation) -> float | None:
    return min(filter(None, (target.max_kld, wanted.max_kld)), default=None)


def smallest_meeting(
    limit: float, ladder: Ladder, within: Callable[[int], Mix], measure: Callable[[Mix], float]
) -> Mix:
    """Each trial corrects the scale of the estimates. If none passes, everything stays float."""
    best, too_small, scale = within(ladder.most_bytes), 0, 1.0
    for trial in range(MOST_TRIALS):
        mix = _smallest_within(ladder, within, AIMED_AT * limit / scale)
        if not too_small < mix.most_bytes < best.most_bytes:
            break
        kld = measure(mix)
        if kld > ACCEPTED * limit:
            too_small = mix.most_bytes
        else:
            best = mix
        if NEAR_ENOUGH * limit <= kld <= ACCEPTED * limit or not mix.harm:
            break
        scale = max(kld, LEAST_KLD) / mix.harm
        if trial >= 2 and not best.harm:
            # The engine's own rounding is a floor, which steps in proportion would never clear.
            scale *= 2
    return best


def stepped_up(
    limit: float,
    ladder: Ladder,
    within: Callable[[int], Mix],
    measure: Callable[[Mix], float],
    mix: Mix,
) -> Mix:
    """The mix, or the first larger one that meets the limit. At worst everything stays float."""
    aim = FIRST_STEP
    while mix.harm and (kld := measure(mix)) > limit:
        mix, aim = _smallest_within(ladder, within, mix.harm * aim * limit / kld), aim**2
    return mix


def _smallest_within(ladder: Ladder, within: Callable[[int], Mix], harm: float) -> Mix:
    budgets = [ladder.least_bytes]
    while budgets[-1] < ladder.most_bytes:
        budgets.append(int(budgets[-1] * (1 + RESOLUTION)) + 1)
    index = bisect_left(budgets, True, key=lambda budget: within(budget).harm <= harm)
    return within(budgets[index]) if index < len(budgets) else Mix({}, ladder.most_bytes, 0.0)
