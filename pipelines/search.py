"""A target with `max_kld`: the smallest mix that meets it, found by trials on the engine."""

import shutil
from bisect import bisect_left
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from converters.checkpoint.source import Source
from converters.plan import Ladder
from pipelines.artifacts import Artifact
from pipelines.mixing import Mix, best_mixes, harm_estimate
from pipelines.model import Model
from pipelines.progress import say
from pipelines.recipe import Recipe, Validation
from pipelines.targets import Job
from pipelines.texts import window_length
from pipelines.validation.artifact import validate_artifact
from pipelines.validation.reference import SHIPPED, ScoringText, scoring_text, source_reference
from pipelines.writing import artifact_path, write_target
from quantizers.grids import Grid

SAMPLES, CONTEXT = 8, 512
MOST_TRIALS = 5
# Shares of the limit. What is left over allows for the validation text being harder than this one.
ACCEPTED, AIMED_AT, NEAR_ENOUGH = 0.87, 0.83, 0.78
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
    model: Model, job: Job, text: ScoringText, wanted: Validation, folder: Path
) -> tuple[Mapping[str, Grid], dict[str, Any]]:
    """The grids, and the manifest's account of the search. Trials come and go in `folder`."""
    target, trials = job.target, []
    assert job.ladder and target.max_kld
    reference = source_reference(model, text)
    within = best_mixes(job.ladder, harm_estimate(model, target.method, job.calibration))

    def measure(mix: Mix) -> float:
        artifact = Artifact(target.format, artifact_path(target, folder))
        folder.mkdir()
        try:
            write_target(model, job, mix.grids, folder)
            record = validate_artifact("a trial", artifact, model.source, reference, wanted)
            size, kld = artifact.weight_bytes(), record["kld"]
        finally:
            shutil.rmtree(folder)
        if kld is None:
            raise RuntimeError(f"a trial could not be scored: {record['checks'][0]['detail']}")
        say(f"{job.name}: a trial of {size / 1e6:.1f} MB has a KLD of {kld:.4f}")
        trials.append({"weight_bytes": size, "kld": kld, "estimated_kld": mix.harm})
        return float(kld)

    mix = smallest_meeting(target.max_kld, job.ladder, within, measure)
    return mix.grids, {"text": text.name, "samples": len(text.windows), "trials": trials}


def smallest_meeting(
    limit: float, ladder: Ladder, within: Callable[[int], Mix], measure: Callable[[Mix], float]
) -> Mix:
    """Each trial corrects the scale of the estimates. If none passes, everything stays float."""
    budgets = [ladder.least_bytes]
    while budgets[-1] < ladder.most_bytes:
        budgets.append(int(budgets[-1] * (1 + RESOLUTION)) + 1)

    best, too_small, scale = within(ladder.most_bytes), 0, 1.0
    for trial in range(MOST_TRIALS):
        index = bisect_left(budgets, True, key=lambda b: scale * within(b).harm <= AIMED_AT * limit)
        mix = within(budgets[index])
        if not too_small < mix.most_bytes < best.most_bytes:
            break
        kld = measure(mix)
        if kld > ACCEPTED * limit:
            too_small = mix.most_bytes
        else:
            best = mix
        if NEAR_ENOUGH * limit <= kld <= ACCEPTED * limit or not mix.harm:
            break
        scale = kld / mix.harm
        if trial >= 2 and not best.harm:
            # The engine's own rounding is a floor, which steps in proportion would never clear.
            scale *= 2
    return best
