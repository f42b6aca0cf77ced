"""A build, in order: check everything, then make, validate and record each target."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from converters.child import ChildError, logged
from converters.errors import gathering
from converters.tokenizer.tokenizer import Tokenizer
from converters.tokenizer.turns import takes_system
from pipelines.building.build_folder import enter, open_folder, whole_record
from pipelines.building.overflow import check_finite, check_range, largest_values
from pipelines.building.records import failed, made, reusable, validated
from pipelines.building.staleness import source_hash
from pipelines.inputs.companions import download_companion
from pipelines.inputs.device import release
from pipelines.inputs.licence import licence_terms
from pipelines.inputs.model import downloaded
from pipelines.planning.jobs import Job
from pipelines.planning.plan import Plan, with_model
from pipelines.planning.summary import room_warnings, target_warnings
from pipelines.planning.tokenizer_trial import try_tokenizer
from pipelines.progress import RESUME, say, step
from pipelines.store.cache import cached_json
from pipelines.store.hashes import versions
from pipelines.store.manifest import Manifest, Record, Scores, SourceRecord
from pipelines.store.output import staging
from pipelines.validation.artifact import prompts_for, whole_reference
from pipelines.validation.reference import Reference
from pipelines.validation.samples import source_replies

# torch and OpenVINO report a lack of memory or disk as a RuntimeError.
TARGET_FAULTS = (ChildError, FloatingPointError, MemoryError, RuntimeError)


def run_here(plan: Plan) -> Manifest:
    plan, warnings = with_weights(plan)
    for warning in warnings:
        say(f"Warning: {warning}")
    with explained_disk(plan):
        check_values(plan)
        with staging(plan.output) as room:
            reference = reference_of(plan)
            folder = open_folder(plan, heading(plan, reference))
            for job in plan.jobs:
                staged, earlier = room / job.name, whole_record(folder, job.name)
                enter(folder, job.name, build_target(plan, job, earlier, staged, reference), staged)
    return folder.outcome


def with_weights(plan: Plan) -> tuple[Plan, list[str]]:
    """Downloads them, if there is room and the tokenizer fits. Also returns all warnings."""
    lack = room_warnings(plan)
    with explained_disk(plan), gathering() as noting:
        for kind in dict.fromkeys(job.target.format for job in plan.jobs):
            with noting():
                try_tokenizer(plan.model, kind)
    plan = with_model(plan, downloaded(plan.model))
    for job in plan.jobs:
        download_companion(job.companion)
    return plan, [*plan.warnings, *lack, *target_warnings(plan)]


@contextmanager
def explained_disk(plan: Plan) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise OSError(
            f"A file cannot be written or read ({error}). If a disk is full, free space for "
            f"{plan.output} and {plan.model.cache}, or move --output or --cache. {RESUME}"
        ) from error


def check_values(plan: Plan) -> None:
    model = plan.model

    def scan() -> dict[str, float]:
        with step("Checking the weights", len(model.source.decoder.shapes())) as tick:
            return largest_values(model.source, tick)

    largest = cached_json(model.cache, "checks", model.fingerprint, scan)
    check_finite(model.source, largest)
    with gathering() as noting:
        for job in plan.jobs:
            with noting():
                if job.companion:
                    job.converter.check_companion(job.companion, model.source.decoder)
                check_range(model.source, job, largest)


def reference_of(plan: Plan) -> Reference | None:
    text = plan.scoring_text
    return whole_reference(plan.model, text, plan.recipe.validation) if text else None


def heading(plan: Plan, reference: Reference | None) -> Manifest:
    """All of the manifest but its targets."""
    model, source, card = plan.model, plan.model.source, plan.model.source.card
    record = SourceRecord(
        **dict(model.origin),
        name=source.name,
        fingerprint=model.fingerprint,
        content_sha256=source_hash(model),
        quantization=source.quantization,
        chats=source.tokenizer.chats,
        licence=licence_terms(model.folders),
        description=card.description,
        languages=list(card.languages),
        datasets=list(card.datasets),
        tags=list(card.tags),
        prompt_format=_prompt_format(source.tokenizer),
        perplexity=reference.perplexity if reference else None,
        tasks=reference.tasks.of_source if reference and reference.tasks else {},
        tasks_sha256=reference.tasks.content if reference and reference.tasks else None,
        replies=source_replies(model, prompts_for(reference) if reference else []),
        warnings=plan.warnings,
    )
    return Manifest(schema=1, source=record, recipe=plan.recipe, versions=versions())


def _prompt_format(tokenizer: Tokenizer) -> str:
    if not tokenizer.chats:
        return ""
    system = [{"role": "system", "content": "{system_prompt}"}] * takes_system(tokenizer.chat)
    return tokenizer.chat([*system, {"role": "user", "content": "{prompt}"}])


def build_target(
    plan: Plan, job: Job, earlier: Record | None, staged: Path, reference: Reference | None
) -> Record:
    """Its files go in `staged`, unless those of the `earlier` record will do."""
    if record := earlier and reusable(plan, job, earlier):
        say(f"{job.name} is up to date.")
        folder = plan.output / job.name
    else:
        try:
            record, folder = made(plan, job, staged), staged
        except TARGET_FAULTS as error:
            return failed(job, logged(error))
    release(plan.model.device)
    scores = validated(plan, job, folder, record.files, reference) if reference else Scores()
    return record.changed(**dict(scores))
