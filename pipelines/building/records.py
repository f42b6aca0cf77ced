"""One target's record: making its files, scoring them, and knowing when either is done already."""

import platform
import shutil
import time
from collections.abc import Mapping
from pathlib import Path

import torch

from converters.checkpoint.licence import licence_files
from converters.registry import artifact_of
from converters.sizes import size_bytes
from pipelines.building.allocation import chosen_qtypes
from pipelines.building.calibration import calibration_of
from pipelines.building.search import kld_limit, searched_qtypes
from pipelines.building.staleness import source_hash
from pipelines.building.writing import write_target
from pipelines.inputs.companions import companion_hashes
from pipelines.planning.estimates import running_memory
from pipelines.planning.jobs import Job
from pipelines.planning.plan import Plan
from pipelines.store.cache import cached_json, remembered_hash
from pipelines.store.hashes import digest, file_hash, whole_version
from pipelines.store.manifest import Entry, Hashes, Record, Scores, Search
from pipelines.validation.artifact import prompts_for, validate_artifact
from pipelines.validation.checks import check
from pipelines.validation.reference import Reference, text_used
from quantizers.qtypes.qtype import QuantType


class ChosenTypes(Entry):
    """As the cache keeps them."""

    qtypes: Mapping[str, QuantType]
    search: Search | None = None


def reusable(plan: Plan, job: Job, earlier: Record) -> Record | None:
    if earlier.inputs_sha256 != _inputs(plan, job):
        return None
    # The same windows may come from a file of another name.
    name, used = plan.calibration_name, earlier.calibration
    return earlier.changed(settings=job.target, calibration=used and used.changed(text=name))


def failed(job: Job, reason: str) -> Record:
    checks = [check("build", False, reason)]
    return Record(format=job.target.format, settings=job.target, passed=False, checks=checks)


def made(plan: Plan, job: Job, staged: Path) -> Record:
    model, target, started = plan.model, job.target, time.monotonic()
    inputs = _inputs(plan, job)
    stored = cached_json(model.cache, "mix", inputs, lambda: _choose(plan, job, staged).plain())
    chosen = ChosenTypes(**stored)
    staged.mkdir()
    content = write_target(plan, job, chosen.qtypes, staged)
    artifact = artifact_of(target, staged, job.file.retyped)
    written = artifact.weight_bytes()
    if target.size and written > size_bytes(target.size, model.source.decoder.parameters):
        raise RuntimeError(
            f"it came to {written:,} bytes, more than its size. This is a fault in Quantkiln; "
            "a slightly lower size works around it."
        )
    for name, path in licence_files(model.folders).items():
        shutil.copyfile(path, staged / name)
    used = None
    if sequences := calibration_of(plan, job):
        used = text_used(plan.calibration_name, sequences())
    paths = filter(Path.is_file, sorted(staged.rglob("*")))
    return Record(
        format=target.format,
        settings=target,
        path=artifact.path.relative_to(staged.parent).as_posix(),
        weight_bytes=written,
        build_seconds=round(time.monotonic() - started, 1),
        memory_bytes=running_memory(plan, job, written),
        inputs_sha256=inputs,
        calibration=used.changed(device=model.device.type) if used else None,
        warnings=[*job.file.warnings, *content.pop("warnings", ())],
        files={p.relative_to(staged).as_posix(): remembered_hash(model.cache, p) for p in paths},
        search=chosen.search,
        **content,
    )


def validated(plan: Plan, job: Job, folder: Path, files: Hashes, reference: Reference) -> Scores:
    model, target, wanted = plan.model, job.target, plan.recipe.validation
    wanted = wanted.model_copy(
        update={"max_kld": kld_limit(target, wanted), "baseline_tolerance": None}
    )
    artifact, prompts = artifact_of(target, folder, job.file.retyped), prompts_for(reference)
    library, settings = job.converter.engine_inputs()
    # Speed and the engine's kernels belong to the machine, and a cache may serve several.
    machine = (platform.node(), torch.get_num_threads(), library and file_hash(library), settings)
    source = (model.fingerprint, model.tokenizer_digest, reference.text.sequences, reference.tasks)
    scores = cached_json(
        model.cache,
        "validation",
        (files, source, wanted, machine, whole_version()),
        lambda: validate_artifact(job.name, artifact, reference, wanted, prompts).plain(),
        worth_keeping=lambda scores: not Scores(**scores).engine_failed,
    )
    return Scores(**scores)


def _inputs(plan: Plan, job: Job) -> str:
    """A hash of all that decides the target's bytes."""
    model, recipe, trials = plan.model, plan.recipe, plan.trial_text
    text: object = None
    if job.calibrated:
        own = (recipe.calibration.samples, recipe.calibration.context)
        text = (own if plan.given_sequences is None else plan.given_sequences, model.cache_key)
    if trials and job.target.max_kld:
        held_on = plan.limit_text and plan.limit_text.sequences
        limit = kld_limit(job.target, recipe.validation)
        text = (text, trials.sequences, held_on, limit, recipe.validation.engine_precision)
    if trials and job.target.tuned:
        text = (text, trials.sequences, plan.further_sequences)
    source = (source_hash(model), model.source.name, model.source.card)
    further = companion_hashes(job.companion, model.cache)
    target = job.target.model_copy(update={"kld_limit": None})
    return digest(source, target, text, further, whole_version())


def _choose(plan: Plan, job: Job, staged: Path) -> ChosenTypes:
    if plan.trial_text and job.target.max_kld:
        qtypes, search = searched_qtypes(plan, job, staged)
        return ChosenTypes(qtypes=qtypes, search=search)
    return ChosenTypes(qtypes=chosen_qtypes(plan, job))
