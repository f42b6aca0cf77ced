"""This module defines the Plan, the one checked value from which a build works."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from converters.checkpoint.licence import licence_files
from pipelines.inputs.model import Model
from pipelines.planning.jobs import Job, plan_job
from pipelines.planning.text_split import TextSplit
from pipelines.recipe.sections import Recipe
from pipelines.store.hashes import digest, file_hash
from pipelines.validation.baseline import Baseline
from pipelines.validation.reference import ScoringText
from quantizers.model.layers.moe import MoE
from quantizers.model.sampling import SAMPLE_TOKENS

FAST_TOKENS = 8192  # about so many calibration tokens are used with `effort: fast`


@dataclass(frozen=True)
class Plan:
    recipe: Recipe
    output: Path
    model: Model
    device: str  # for the build; with a cluster, `model` itself stays on the CPU
    jobs: list[Job]  # one for each target to build
    keeps_others: bool  # whether the folder keeps the records of targets that the recipe lacks
    text_split: TextSplit | None  # of the recipe's calibration text, if a target reads one
    sampled_tokens: int  # that the model must add to the built-in calibration text
    validation_text: ScoringText | None  # read even with --no-validate, since max_kld holds on it
    scoring_text: ScoringText | None  # the validation text, but None with --no-validate
    held_out_set: ScoringText | None  # scores max_kld's trials, and judges distillation
    baseline: Baseline | None
    recipe_warnings: list[str]
    recipe_file: str | None = None  # the name under which `--to` saves its recipe in the output

    @property
    def warnings(self) -> list[str]:
        return [*self.model.source.warnings, *self.recipe_warnings]

    @cached_property
    def source_hash(self) -> str:
        """Hash all of the source that reaches the files, apart from its name and address."""
        model, source = self.model, self.model.source
        licences = {name: file_hash(path) for name, path in licence_files(model.folders).items()}
        config = [source.config.values.get(key) for key in source.family.own_keys]
        card = replace(source.card, description="", repository=None)
        tokenizer = model.tokenizer_digest
        return digest(model.fingerprint, tokenizer, source.sampling, config, licences, card)

    @property
    def calibration_name(self) -> str:
        added = ", and more by the source" if self.sampled_tokens else ""
        return self.recipe.calibration.text or f"built-in (model-written){added}"

    @property
    def calibration_tokens(self) -> int:
        return self.recipe.calibration.samples * self.calibration_context

    @property
    def calibration_context(self) -> int:
        return min(self.recipe.calibration.context, self.model.source.decoder.context)

    @property
    def distillation_shape(self) -> tuple[int, int]:
        """Return the number and the length of the sequences that `effort: best` trains on."""
        tokens = self.recipe.calibration.distillation_tokens or 4 * self.calibration_tokens
        length = min(self.calibration_context, SAMPLE_TOKENS)
        return -(-tokens // length), length

    def calibration_stride(self, job: Job) -> int:
        """Return n, where the target is calibrated on every nth sample.

        Experts each see only a share of the tokens, so a model that has them keeps all. So does a
        format with a stage of its own, which may train on them.
        """
        if job.target.effort != "fast" or job.format.stage or self.model.source.decoder.layers(MoE):
            return 1
        return max(1, self.calibration_tokens // FAST_TOKENS)


def with_model(plan: Plan, model: Model) -> Plan:
    """Return the plan with its model reopened, as after the download.

    The weights may show what their headers could not: that the head is not tied after all, or that
    a pickled file lacks the vision encoder. Only then are the targets planned again.
    """
    jobs, text_given = plan.jobs, plan.recipe.calibration.text is not None
    before, now = (
        (s.decoder, s.vision and s.vision.problem) for s in (plan.model.source, model.source)
    )
    if before != now:
        jobs = [plan_job(model.source, job.name, job.target, text_given) for job in jobs]
    return replace(plan, model=model, jobs=jobs)
