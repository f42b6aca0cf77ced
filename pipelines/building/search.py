"""A target with `max_kld`: the smallest mix that meets it, found by trials on the engine."""

import shutil
from bisect import bisect_left
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

from converters.child import ChildError
from converters.export.plan import Choices
from converters.registry import artifact_of
from converters.target import Target
from pipelines.building.allocation import Mix, mixes_of
from pipelines.building.writing import write_target
from pipelines.planning.jobs import Job
from pipelines.planning.plan import Plan
from pipelines.planning.trials import MOST_TRIALS
from pipelines.progress import say, step
from pipelines.recipe.sections import Validation
from pipelines.store.manifest import Search, Trial
from pipelines.validation.artifact import BadLogitsError, measured_kld
from pipelines.validation.reference import ScoringText, source_reference
from quantizers.qtypes.qtype import QuantType

# Shares of the limit. What is left over allows for the validation text being harder than this one.
ACCEPTED, AIMED_AT, NEAR_ENOUGH = 0.87, 0.83, 0.78
# A step up aims at this share of the limit, and each further one at the square of the last.
FIRST_STEP = 0.93
LEAST_KLD = 1e-9
# Sizes that differ by less than this share are not worth another trial.
RESOLUTION = 0.003


def searched_qtypes(plan: Plan, job: Job, folder: Path) -> tuple[Mapping[str, QuantType], Search]:
    """The grids, and the manifest's account of the search. Trials come and go in `folder`."""
    model, wanted, choices = plan.model, plan.recipe.validation, job.file.choices
    limit, text = kld_limit(job.target, wanted), plan.trial_text
    assert choices and limit and text
    within = mixes_of(plan, job)
    search = Search(text=text.name, samples=len(text.sequences), trials=[], steps=[])

    def measure(text: ScoringText, trials: list[Trial], mix: Mix) -> float:
        artifact, reference = artifact_of(job.target, folder), source_reference(model, text)
        folder.mkdir()
        try:
            write_target(plan, job, mix.qtypes, folder)
            with step("Scoring a trial"):
                kld = measured_kld(artifact, reference, wanted)
            size = artifact.weight_bytes()
        except (ChildError, BadLogitsError) as error:
            raise RuntimeError(f"a trial could not be scored: {error}") from None
        finally:
            shutil.rmtree(folder)
        where = " on the validation text" * (text is plan.limit_text)
        say(f"{job.name}: a trial of {size / 1e6:.1f} MB has a KLD of {kld:.4f}{where}")
        trials.append(Trial(weight_bytes=size, kld=kld, estimated_kld=mix.harm))
        return kld

    mix = smallest_meeting(limit, choices, within, partial(measure, text, search.trials))
    if plan.limit_text:
        on_limit_text = partial(measure, plan.limit_text, search.steps)
        mix = stepped_up(limit, choices, within, on_limit_text, mix)
        if mix.qtypes and not mix.harm and (kld := on_limit_text(mix)) > limit:
            raise RuntimeError(
                f"the types that its tensors key pins have a KLD of {kld:.4f} by themselves. "
                "Pin wider types, or raise max_kld."
            )
    return mix.qtypes, search


def kld_limit(target: Target, wanted: Validation) -> float | None:
    return min(filter(None, (target.max_kld, target.kld_limit or wanted.max_kld)), default=None)


def smallest_meeting(
    limit: float, choices: Choices, within: Callable[[int], Mix], measure: Callable[[Mix], float]
) -> Mix:
    """Each trial corrects the scale of the estimates. If none passes, the mix is the largest."""
    best, too_small, scale = within(choices.most_bytes), 0, 1.0
    for trial in range(MOST_TRIALS):
        mix = _smallest_within(choices, within, AIMED_AT * limit / scale)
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
    choices: Choices,
    within: Callable[[int], Mix],
    measure: Callable[[Mix], float],
    mix: Mix,
) -> Mix:
    """The mix, or the first larger one that meets the limit. At worst it is the largest."""
    aim = FIRST_STEP
    while mix.harm and (kld := measure(mix)) > limit:
        mix, aim = _smallest_within(choices, within, mix.harm * aim * limit / kld), aim**2
    return mix


def _smallest_within(choices: Choices, within: Callable[[int], Mix], harm: float) -> Mix:
    budgets = [choices.least_bytes]
    while budgets[-1] < choices.most_bytes:
        budgets.append(int(budgets[-1] * (1 + RESOLUTION)) + 1)
    index = bisect_left(budgets, True, key=lambda budget: within(budget).harm <= harm)
    return within(budgets[index]) if index < len(budgets) else _largest(choices)


def _largest(choices: Choices) -> Mix:
    """Keep every matrix float unless `tensors` pins it. No search goes on from this mix."""
    qtypes = {
        name: qtype
        for names, sizes in choices.options.items()
        for name in names
        if None not in sizes and (qtype := max(sizes, key=sizes.__getitem__))
    }
    return Mix(qtypes, choices.most_bytes, 0.0)
