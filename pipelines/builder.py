"""A build, in order: check everything, then make, validate and record each target."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from converters.errors import gathering
from pipelines import output as folders
from pipelines.cache import cached_json
from pipelines.child import ChildError, summary
from pipelines.hashes import versions
from pipelines.ledger import enter, open_ledger, whole_record
from pipelines.licence import licence_terms
from pipelines.model import download_weights
from pipelines.output import Manifest
from pipelines.plan import all_warnings, planned
from pipelines.predictor_files import download_predictors
from pipelines.preflight import Checked, Request, preflight
from pipelines.process import RESUME
from pipelines.progress import say, step
from pipelines.ranges import check_finite, check_range, largest_values
from pipelines.records import Record, failed, made, reusable, validated
from pipelines.targets import Job
from pipelines.tokenizer_trial import try_tokenizer
from pipelines.validation.artifact import UNMEASURED, prompts_for
from pipelines.validation.reference import Reference, source_reference
from pipelines.validation.samples import source_replies

# torch and OpenVINO report a lack of memory or disk as a RuntimeError.
TARGET_FAULTS = (ChildError, FloatingPointError, MemoryError, RuntimeError)


def run_builds(found: Mapping[str, tuple[Request, Checked]]) -> Iterator[tuple[str, Manifest]]:
    """The manifests also have the faults that left an earlier target in place."""
    (address,) = {request.ray for request, _ in found.values()}
    if address is None:
        return ((name, _run_here(*each)) for name, each in found.items())
    from pipelines.cluster.driver import run_on_cluster

    return iter(run_on_cluster(address, found).items())


def _run_here(request: Request, checked: Checked) -> Manifest:
    checked, warnings = with_weights(request, checked)
    for warning in warnings:
        say(f"Warning: {warning}")
    with explained_disk(checked):
        check_values(checked)
        with folders.staging(checked.output) as staging:
            reference = reference_of(checked)
            ledger = open_ledger(checked, heading(checked, reference), bool(request.only))
            for job in checked.jobs:
                staged, earlier = staging / job.name, whole_record(ledger, job.name)
                record = build_target(checked, job, earlier, staged, reference)
                enter(ledger, job.name, record, staged)
    return ledger.outcome


def with_weights(request: Request, checked: Checked) -> tuple[Checked, list[str]]:
    """Downloads them, if there is room and the tokenizer fits. Also returns the plan's warnings."""
    plan = planned(checked)
    with explained_disk(checked), gathering() as noting:
        for kind in dict.fromkeys(job.target.format for job in checked.jobs):
            with noting():
                try_tokenizer(checked.model, kind)
    while download_weights(checked.model) or any(
        download_predictors(job.predictors) for job in checked.jobs
    ):
        plan = planned(checked := preflight(request))
    return checked, all_warnings(plan)


@contextmanager
def explained_disk(checked: Checked) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise OSError(
            f"A file cannot be written or read ({error}). If a disk is full, free space for "
            f"{checked.output} and {checked.model.cache}, or move --output or --cache. {RESUME}"
        ) from error


def check_values(checked: Checked) -> None:
    model = checked.model

    def scan() -> dict[str, float]:
        with step("Checking the weights", len(model.source.tensors)) as tick:
            return largest_values(model.source, tick)

    largest = cached_json(model.cache, "checks", model.fingerprint, scan)
    check_finite(model.source, largest)
    with gathering() as noting:
        for job in checked.jobs:
            with noting():
                check_range(model.source, job, largest)


def reference_of(checked: Checked) -> Reference | None:
    text = checked.scoring_text
    return source_reference(checked.model, text) if text else None


def heading(checked: Checked, reference: Reference | None) -> Manifest:
    """All of the manifest but its targets."""
    model, source = checked.model, checked.model.source
    prompts = prompts_for(source, reference) if reference else []
    return {
        "schema": folders.SCHEMA,
        "source": {
            **model.origin,
            "name": source.name,
            "parameters": source.decoder.parameters,
            "fingerprint": model.fingerprint,
            "chats": source.tokenizer.chats,
            "licence": licence_terms(model.folders),
            "perplexity": reference.perplexity if reference else None,
            "replies": source_replies(model, prompts),
            "warnings": checked.warnings,
        },
        "recipe": checked.recipe.model_dump(mode="json"),
        "versions": versions(),
    }


def build_target(
    checked: Checked, job: Job, earlier: Record | None, staged: Path, reference: Reference | None
) -> Record:
    """Its files go in `staged`, unless those of the `earlier` record will do."""
    if record := earlier and reusable(checked, job, earlier):
        say(f"{job.name} is up to date.")
        folder = checked.output / job.name
    else:
        try:
            record, folder = made(checked, job, staged), staged
        except TARGET_FAULTS as error:
            return failed(job, summary(error))
    scores = (
        validated(checked, job, folder, record["files"], reference) if reference else UNMEASURED
    )
    return record | scores
