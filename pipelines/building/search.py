"""This module allocates bits for `max_kld`: it searches for the smallest mix that meets the limit.

Each trial quantizes a mix, writes it, and measures its KLD on the engine. The search first runs on
held-out text. It then checks the result on the validation text, and raises the size if it must.
"""

import shutil
from bisect import bisect_left
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

from torch import Tensor

from converters.child import ChildError
from converters.export.plan import Choices
from pipelines.building.allocation import Mix, MixForBudget, mix_solver
from pipelines.building.calibration import distillation_data
from pipelines.building.staleness import inputs_hash
from pipelines.building.writing import prepare_export, write_target
from pipelines.planning.jobs import MAX_TRIALS, Job
from pipelines.planning.plan import Plan
from pipelines.progress import say, step
from pipelines.quantizing.distillation import distill
from pipelines.quantizing.model import FloatModel
from pipelines.quantizing.quantization import quantize
from pipelines.store.cache import cached_json
from pipelines.store.manifest import Search, Trial
from pipelines.validation.artifact import BadLogitsError, measured_scores
from pipelines.validation.reference import ScoringText, source_reference
from quantizers.qtypes.qtype import QuantType

# These are fractions of the limit. A trial aims at AIMED_AT, and passes if its KLD is at most
# ACCEPTED: the rest of the limit is a margin for a validation text that is harder than the held-out
# one. A trial that passes ends the search if it is over NEAR_ENOUGH.
ACCEPTED, AIMED_AT, NEAR_ENOUGH = 0.87, 0.83, 0.78
# If the validation text fails the mix, the next aims at this fraction of the limit. The fraction is
# squared after each further failure.
FIRST_STEP = 0.93
MIN_KLD = 1e-9
# Sizes that differ by less than this fraction are not worth another trial.
RESOLUTION = 0.003

Measure = Callable[[Mix], float]  # runs a trial, and gives its KLD


def search_mix(
    plan: Plan, job: Job, model: FloatModel, sequences: Tensor | None, folder: Path
) -> tuple[Mapping[str, QuantType], Search]:
    """Return the chosen types, and the manifest's `search`. Trials use `folder`, and remove it.

    Each trial's score is cached, so a search that runs again repeats no trial.
    """
    choices, held_out = job.file.choices, plan.held_out_set
    limit = job.kld_limit(plan.recipe.validation)
    assert choices and held_out and limit
    solve, inputs = mix_solver(job, model, sequences), inputs_hash(plan, job)
    search = Search(text=held_out.name, samples=len(held_out.sequences), trials=[], steps=[])

    def run_trial(mix: Mix, text: ScoringText) -> tuple[int, float]:
        artifact, reference = job.artifact(folder), source_reference(plan.model, text)
        config = job.quant_config(model.decoder, mix.qtypes, model.on_lattice)
        tensors = quantize(model, config, sequences)
        data = distillation_data(plan, job, config, sequences)
        tensors, _ = distill(model, config, tensors, data)
        export = prepare_export(plan, job, mix.qtypes, tensors, sequences, folder)
        try:
            write_target(job, export)
            with step("Scoring a trial"):
                kld = measured_scores(artifact, reference, plan.recipe.validation)["kld"]
            return artifact.weight_bytes(), kld
        except (ChildError, BadLogitsError) as error:
            raise RuntimeError(f"a trial could not be scored: {error}") from None
        finally:
            shutil.rmtree(folder)

    def measure(text: ScoringText, trials: list[Trial], mix: Mix) -> float:
        key = (inputs, mix.qtypes, text.sequences)
        size, kld = cached_json(model.cache, "validation", key, partial(run_trial, mix, text))
        trials.append(Trial(weight_bytes=size, kld=kld, estimated_kld=mix.estimated_kld))
        where = "" if text is held_out else " on the validation text"
        say(f"{job.name}: a trial of {size / 1e6:.1f} MB has a KLD of {kld:.4f}{where}")
        return float(kld)

    mix = find_smallest(limit, choices, solve, partial(measure, held_out, search.trials))
    if plan.validation_text:
        validate = partial(measure, plan.validation_text, search.steps)
        mix = step_up(limit, choices, solve, validate, mix)
        if mix.qtypes and mix.is_largest and (kld := validate(mix)) > limit:
            raise RuntimeError(
                f"the types that `tensors` pins have a KLD of {kld:.4f} by themselves. "
                "Pin wider types, or raise max_kld."
            )
    return mix.qtypes, search


def find_smallest(limit: float, choices: Choices, solve: MixForBudget, measure: Measure) -> Mix:
    """Return the smallest mix that passed a trial, or the largest mix if none did.

    Each trial corrects `scale`, the ratio of the measured KLD to the estimated one.
    """
    best = solve(choices.max_bytes)
    too_small, scale = 0, 1.0
    for trial in range(MAX_TRIALS):
        mix = _smallest_estimated(choices, solve, AIMED_AT * limit / scale)
        if not too_small < mix.max_bytes < best.max_bytes:
            break
        kld = measure(mix)
        if kld > ACCEPTED * limit:
            too_small = mix.max_bytes
        else:
            best = mix
        if NEAR_ENOUGH * limit <= kld <= ACCEPTED * limit or mix.is_largest:
            break
        scale = max(kld, MIN_KLD) / mix.estimated_kld
        if trial >= 2 and best.is_largest:
            # The engine's own arithmetic puts a floor under the KLD, so proportional steps stall.
            scale *= 2
    return best


def step_up(limit: float, choices: Choices, solve: MixForBudget, measure: Measure, mix: Mix) -> Mix:
    """Return `mix` or the first larger one that meets the limit. At worst that is the largest."""
    aim = FIRST_STEP
    while not mix.is_largest and (kld := measure(mix)) > limit:
        mix = _smallest_estimated(choices, solve, mix.estimated_kld * aim * limit / kld)
        aim **= 2
    return mix


def _smallest_estimated(choices: Choices, solve: MixForBudget, max_kld: float) -> Mix:
    """Bisect for the smallest mix whose estimated KLD is at most `max_kld`."""
    budgets = [choices.min_bytes]
    while budgets[-1] < choices.max_bytes:
        budgets.append(int(budgets[-1] * (1 + RESOLUTION)) + 1)
    index = bisect_left(budgets, True, key=lambda budget: solve(budget).estimated_kld <= max_kld)
    if index < len(budgets):
        return solve(budgets[index])
    # Every matrix stays float unless `tensors` pins it.
    qtypes = {
        name: qtype
        for names, sizes in choices.options.items()
        for name in names
        if None not in sizes and (qtype := max(sizes, key=sizes.__getitem__))
    }
    return Mix(qtypes, choices.max_bytes, 0.0)
