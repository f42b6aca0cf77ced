"""A build, in order: check everything, then make, validate and record each target."""

import shutil
from pathlib import Path
from typing import Any

from converters.errors import gathering
from pipelines import output as folders
from pipelines.cache import cached_json
from pipelines.child import ChildError, summary
from pipelines.hashes import versions
from pipelines.model import download_weights
from pipelines.output import Manifest
from pipelines.plan import all_warnings, planned
from pipelines.preflight import Checked, Request, preflight
from pipelines.progress import say, step
from pipelines.ranges import check_finite, check_range, largest_values
from pipelines.records import Record, engine_failed, made, reusable, validated
from pipelines.targets import Job
from pipelines.validation.artifact import UNMEASURED
from pipelines.validation.checks import check
from pipelines.validation.reference import Reference, source_reference

RESUME = "Finished work is kept, and the same command resumes."


def run_build(request: Request, checked: Checked) -> Manifest:
    plan = planned(checked)
    while download_weights(checked.model):
        plan = planned(checked := preflight(request))
    for warning in all_warnings(plan):
        say(f"Warning: {warning}")
    try:
        _check_values(checked)
        with folders.staging(checked.output) as staging:
            return _build_all(checked, staging, keep_all=bool(request.only))
    except OSError as error:
        raise OSError(
            f"A file cannot be written or read ({error}). If a disk is full, free space for "
            f"{checked.output} and {checked.cache}, or move --output or --cache. {RESUME}"
        ) from error


def _check_values(checked: Checked) -> None:
    model = checked.model

    def scan() -> dict[str, float]:
        with step("Checking the weights", len(model.source.tensors)) as tick:
            return largest_values(model.source, tick)

    largest = cached_json(checked.cache, "checks", model.fingerprint, scan)
    check_finite(model.source, largest)
    with gathering() as noting:
        for job in checked.jobs:
            with noting():
                check_range(model.source, job, largest)


def _build_all(checked: Checked, staging: Path, keep_all: bool) -> Manifest:
    """The manifest that is returned also has the faults that left an earlier target in place."""
    output, cache, text = checked.output, checked.cache, checked.scoring_text
    reference = source_reference(checked.model, text, cache) if text else None
    earlier = folders.earlier_manifest(output)
    owned = {name: f for name, f in folders.own_files(earlier).items() if (output / name).is_dir()}
    manifest, faults = _heading(checked, reference), {}
    records = manifest["targets"] = {
        name: record
        for name, record in _of_the_same_source(earlier, manifest).items()
        if name in owned and (keep_all or name in checked.recipe.targets)
    }
    for job in checked.jobs:
        name, staged = job.name, staging / job.name
        kept = folders.intact(output / name, owned.get(name, {}), cache)
        record = _build_target(
            checked, job, reusable(checked, job, records, kept), staged, reference
        )
        if "files" not in record:
            shutil.rmtree(staged, ignore_errors=True)
        if kept and ("files" not in record or engine_failed(record)):
            say(f"{name}: a step failed, so its folder stays as it was.")
            shutil.rmtree(staged, ignore_errors=True)
            faults[name] = record
            continue
        records[name] = record
        manifest["outdated"] = {n: f for n, f in owned.items() if "files" not in records.get(n, {})}
        # Looked at again, since the user may have edited one in the meantime.
        replaced = folders.intact(output / name, owned.get(name, {}), cache)
        folders.commit(output, manifest, name, replaced)
    return manifest | {"targets": records | faults}


def _build_target(
    checked: Checked, job: Job, earlier: Record | None, staged: Path, reference: Reference | None
) -> Record:
    record: Record = {"format": job.target.format, "settings": job.target.model_dump(mode="json")}
    if earlier:
        say(f"{job.name} is up to date.")
    try:
        record |= earlier or made(checked, job, staged)
    except (ChildError, FloatingPointError, MemoryError, RuntimeError) as error:
        # torch and OpenVINO report a lack of memory or disk as a RuntimeError.
        failed = {"passed": False, "checks": [check("build", False, summary(error))]}
        return record | {"path": None, "weight_bytes": None} | UNMEASURED | failed
    folder = checked.output / job.name if earlier else staged
    scores = (
        validated(checked, job, folder, record["files"], reference) if reference else UNMEASURED
    )
    return record | scores


def _heading(checked: Checked, reference: Reference | None) -> Manifest:
    model, source = checked.model, checked.model.source
    return {
        "schema": folders.SCHEMA,
        "source": {
            **model.origin,
            "parameters": source.decoder.parameters,
            "fingerprint": model.fingerprint,
            "perplexity": reference.perplexity if reference else None,
            "warnings": checked.warnings,
        },
        "recipe": checked.recipe.model_dump(mode="json"),
        "versions": versions(),
        "outdated": {},
    }


def _of_the_same_source(earlier: Manifest, manifest: Manifest) -> dict[str, Any]:
    same = earlier and earlier["source"]["fingerprint"] == manifest["source"]["fingerprint"]
    return dict(earlier["targets"]) if same else {}
