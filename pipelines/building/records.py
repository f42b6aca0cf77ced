"""This module describes the source and each target for the manifest."""

import shutil
import time
from pathlib import Path
from typing import Any

from converters.checkpoint.licence import licence_files
from converters.converter import Export
from converters.tokenizer.turns import has_system_role
from pipelines.building.staleness import inputs_hash
from pipelines.inputs.licence import licence_terms
from pipelines.planning.estimates import running_memory
from pipelines.planning.jobs import Job
from pipelines.planning.plan import Plan
from pipelines.store.cache import remembered_hash
from pipelines.store.hashes import versions
from pipelines.store.manifest import Manifest, Record, SourceRecord, VisionFile
from pipelines.validation.artifact import prompts_for
from pipelines.validation.checks import check
from pipelines.validation.reference import Reference, text_used
from pipelines.validation.samples import source_replies


def manifest_header(plan: Plan, reference: Reference | None) -> Manifest:
    """Return the manifest without its targets."""
    model, source = plan.model, plan.model.source
    tokenizer, tasks = source.tokenizer, reference.tasks if reference else None
    chat = [{"role": "user", "content": "{prompt}"}]
    if tokenizer.supports_chat and has_system_role(tokenizer.render_chat):
        chat.insert(0, {"role": "system", "content": "{system_prompt}"})
    record = SourceRecord(
        **dict(model.origin),
        name=source.name,
        fingerprint=model.fingerprint,
        content_sha256=plan.source_hash,
        vision_sha256=model.vision_digest,
        quantization=source.quantization,
        chats=tokenizer.supports_chat,
        licence=licence_terms(model.folders),
        description=source.card.description,
        languages=list(source.card.languages),
        datasets=list(source.card.datasets),
        tags=list(source.card.tags),
        prompt_format=tokenizer.render_chat(chat) if tokenizer.supports_chat else "",
        perplexity=reference.perplexity if reference else None,
        tasks=tasks.of_source if tasks else {},
        tasks_sha256=tasks.content if tasks else None,
        replies=source_replies(model, prompts_for(reference) if reference else []),
        warnings=plan.warnings,
    )
    return Manifest(schema=1, source=record, recipe=plan.recipe, versions=versions())


def target_record(
    plan: Plan, job: Job, export: Export[Any], fields: dict[str, Any], started: float
) -> Record:
    """Check the written files' size, add the licences to them, and describe them.

    `fields` are those that the stages contribute, and `started` is a `time.monotonic()`.
    """
    model, target, folder = plan.model, job.target, export.folder
    size = job.artifact(folder).weight_bytes()
    if job.file.budget and size > job.file.budget:
        raise RuntimeError(
            f"it came to {size:,} bytes, more than its size. This is a fault in Quantkiln; "
            "a slightly lower size works around it."
        )
    for name, path in licence_files(model.folders).items():
        shutil.copyfile(path, folder / name)
    text = None if export.sequences is None else text_used(plan.calibration_name, export.sequences)
    paths, vision = filter(Path.is_file, sorted(folder.rglob("*"))), job.file.vision
    return Record(
        format=target.format,
        settings=target,
        path=export.path.relative_to(folder.parent).as_posix(),
        weight_bytes=size,
        build_seconds=round(time.monotonic() - started, 1),
        memory_bytes=running_memory(plan, job, size),
        inputs_sha256=inputs_hash(plan, job),
        calibration=text.changed(device=model.device.type) if text else None,
        files={p.relative_to(folder).as_posix(): remembered_hash(model.cache, p) for p in paths},
        vision=VisionFile(file=vision.file_name, type=vision.type, size=vision.size)
        if vision
        else None,
        warnings=[*job.file.warnings, *fields.pop("warnings", ())],
        **fields,
    )


def reused_record(plan: Plan, job: Job, earlier: Record) -> Record:
    """Update what can change while the files do not: `kld_limit`, and the text's file name."""
    text = earlier.calibration and earlier.calibration.changed(text=plan.calibration_name)
    return earlier.changed(settings=job.target, calibration=text)


def failed_record(job: Job, reason: str) -> Record:
    checks = [check("build", False, reason)]
    return Record(format=job.target.format, settings=job.target, passed=False, checks=checks)
