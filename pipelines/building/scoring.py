"""This module is the scoring stage: it validates a target's files on their engine, with caching."""

import platform
from pathlib import Path

import torch

from pipelines.inputs.device import empty_cache
from pipelines.planning.jobs import Job
from pipelines.planning.plan import Plan
from pipelines.store.cache import cached_json
from pipelines.store.hashes import build_version, file_hash
from pipelines.store.manifest import Record, Scores
from pipelines.validation.artifact import prompts_for, validate_artifact, whole_reference
from pipelines.validation.reference import Reference


def score_source(plan: Plan) -> Reference | None:
    """Return what the targets are scored against, or None if the build does not validate."""
    text = plan.scoring_text
    return whole_reference(plan.model, text, plan.recipe.validation) if text else None


def score_target(
    plan: Plan, job: Job, record: Record, folder: Path, reference: Reference | None
) -> Record:
    """Return the record with the scores of the files in `folder`, in place of any earlier ones."""
    model, settings = plan.model, plan.recipe.validation
    empty_cache(model.device)
    unscored = {key: value for key, value in record if key not in job.converter.score_keys}
    if not reference:
        return Record(**unscored | dict(Scores()))
    limits = {"max_kld": job.kld_limit(settings), "baseline_tolerance": None}
    settings = settings.model_copy(update=limits)
    artifact, prompts = job.artifact(folder), prompts_for(reference)
    library, options = job.converter.engine_inputs()
    # Speed and the engine's kernels depend on the machine, and a cache may serve several.
    machine = (platform.node(), torch.get_num_threads(), library and file_hash(library), options)
    source = (model.fingerprint, model.tokenizer_digest, reference.text.sequences, reference.tasks)
    scores = cached_json(
        model.cache,
        "validation",
        (record.files, source, model.vision_digest, settings, machine, build_version()),
        lambda: validate_artifact(job.name, artifact, reference, settings, prompts).plain(),
        worth_keeping=lambda scores: not Scores(**scores).engine_failed,
    )
    return Record(**unscored | dict(Scores(**scores)))
