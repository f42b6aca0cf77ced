"""The one checked value from which a build works."""

from dataclasses import dataclass, replace
from pathlib import Path

from torch import Tensor

from pipelines.inputs.model import Model
from pipelines.planning.jobs import Job, plan_job
from pipelines.recipe.sections import Recipe
from pipelines.validation.baseline import Baseline
from pipelines.validation.reference import ScoringText


@dataclass(frozen=True)
class Plan:
    recipe: Recipe
    output: Path
    model: Model
    device: str  # on a cluster the model here stays on the CPU
    jobs: list[Job]
    keeps_others: bool  # the records of targets that the recipe lacks
    given_sequences: Tensor | None  # for calibration, where the recipe names a text
    further_sequences: Tensor | None  # of that text, for tuning
    sampled_tokens: int  # that the model must add to the built-in text
    scoring_text: ScoringText | None
    trial_text: ScoringText | None  # for max_kld's search, and held out from tuning
    limit_text: ScoringText | None  # on which max_kld must hold, validated or not
    baseline: Baseline | None
    own_warnings: list[str]
    recipe_file: str | None = None  # to leave in the output, where the user wrote none

    @property
    def warnings(self) -> list[str]:
        return [*self.model.source.warnings, *self.own_warnings]

    @property
    def calibration_name(self) -> str:
        added = ", and more by the source" * bool(self.sampled_tokens)
        return self.recipe.calibration.text or f"built-in (model-written){added}"

    @property
    def calibration_tokens(self) -> int:
        return self.recipe.calibration.samples * self.calibration_context

    @property
    def calibration_context(self) -> int:
        return min(self.recipe.calibration.context, self.model.source.decoder.context)


def with_model(plan: Plan, model: Model) -> Plan:
    """The same model, opened again. Its weights may show what their headers could not: that a
    head is not tied after all. Only then are the targets planned anew."""
    jobs, text_given = plan.jobs, plan.recipe.calibration.text is not None
    if model.source.decoder != plan.model.source.decoder:
        jobs = [plan_job(model.source, job.name, job.target, text_given) for job in jobs]
    return replace(plan, model=model, jobs=jobs)
