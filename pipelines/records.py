"""One target's record: making its files, scoring them, and knowing when either is done already."""

import platform
import shutil
import time
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from converters.checkpoint.licence import licence_files
from pipelines.artifacts import Artifact, engine_inputs
from pipelines.cache import cached_json, remembered_hash
from pipelines.hashes import digest, file_hash, whole_version
from pipelines.preflight import Checked
from pipelines.search import kld_limit, searched_grids
from pipelines.sizes import size_bytes
from pipelines.sparse import predictor_inputs
from pipelines.targets import Job
from pipelines.validation.artifact import UNMEASURED, prompts_for, validate_artifact
from pipelines.validation.checks import check
from pipelines.validation.reference import Reference
from pipelines.writing import artifact_path, chosen_grids, write_target
from quantizers.grids import Grid

Record = dict[str, Any]
# The keys that say what was made, as against how it scored.
MADE = (
    *("path", "weight_bytes", "build_seconds", "inputs_sha256", "calibration", "warnings"),
    *("files", "tensors", "preset", "shares", "search", "predictors"),
)


def reusable(checked: Checked, job: Job, earlier: Record) -> Record | None:
    if earlier.get("inputs_sha256") != _inputs(checked, job):
        return None
    kept = {key: earlier[key] for key in MADE if key in earlier}
    return _as_asked(job) | kept | _calibration_name(checked, earlier)


def failed(job: Job, reason: str) -> Record:
    verdict = {"passed": False, "checks": [check("build", False, reason)]}
    return _as_asked(job) | {"path": None, "weight_bytes": None} | UNMEASURED | verdict


def made(checked: Checked, job: Job, staged: Path) -> Record:
    model, target, started = checked.model, job.target, time.monotonic()
    inputs = _inputs(checked, job)
    choice = cached_json(model.cache, "mix", inputs, lambda: _choose(checked, job, staged))
    grids = {name: _grid(**fields) for name, fields in choice.pop("grids").items()}
    staged.mkdir()
    content = write_target(model, job, grids, staged)
    artifact = Artifact(target.format, artifact_path(target, staged))
    written = artifact.weight_bytes()
    if target.size and written > size_bytes(target.size, model.source.decoder.parameters):
        raise RuntimeError(
            f"it came to {written:,} bytes, more than its size. This is a fault in Quantkiln; "
            "a slightly lower size works around it."
        )
    for name, path in licence_files(model.folders).items():
        shutil.copyfile(path, staged / name)
    record = _as_asked(job) | {
        "path": artifact.path.relative_to(staged.parent).as_posix(),
        "weight_bytes": written,
        "build_seconds": round(time.monotonic() - started, 1),
        "inputs_sha256": inputs,
    }
    if job.calibration:
        windows = job.calibration()
        record["calibration"] = {
            "samples": len(windows),
            "context": windows.shape[1],
            "ids_sha256": digest(windows),
            "device": model.device.type,
        }
    record |= _calibration_name(checked, record)
    paths = filter(Path.is_file, sorted(staged.rglob("*")))
    files = {p.relative_to(staged).as_posix(): remembered_hash(model.cache, p) for p in paths}
    return record | {"warnings": list(job.plan.warnings), "files": files} | content | choice


def validated(
    checked: Checked, job: Job, folder: Path, files: Mapping[str, str], reference: Reference
) -> Record:
    model, target, wanted = checked.model, job.target, checked.recipe.validation
    wanted = wanted.model_copy(update={"max_kld": kld_limit(target, wanted)})
    artifact = Artifact(target.format, artifact_path(target, folder))
    # Speed and the engine's kernels belong to the machine, and a cache may serve several.
    machine = (platform.node(), torch.get_num_threads(), engine_inputs(target.format))
    source = (model.fingerprint, model.tokenizer_digest, reference.text.windows)
    prompts = prompts_for(model.source, reference)
    scores: Record = cached_json(
        model.cache,
        "validation",
        (files, source, wanted, machine, whole_version()),
        lambda: validate_artifact(job.name, artifact, model.source, reference, wanted, prompts),
        worth_keeping=lambda scores: not engine_failed(scores),
    )
    return scores


def engine_failed(record: Record) -> bool:
    """It may have been killed, which says nothing of the artifact."""
    return any(check["name"] == "engine" for check in record["checks"])


def _as_asked(job: Job) -> Record:
    return {"format": job.target.format, "settings": job.target.model_dump(mode="json")}


def _inputs(checked: Checked, job: Job) -> str:
    """A hash of all that decides the target's bytes."""
    model, recipe, trials = checked.model, checked.recipe, checked.trial_text
    text: object = None
    if job.calibration:
        own = (recipe.calibration.samples, recipe.calibration.context)
        text = (own if checked.given_windows is None else checked.given_windows, model.cache_key)
    if trials and job.target.max_kld:
        held_on = checked.limit_text and checked.limit_text.windows
        limit = kld_limit(job.target, recipe.validation)
        text = (text, trials.windows, held_on, limit, recipe.validation.engine_precision)
    licences = {name: file_hash(path) for name, path in licence_files(model.folders).items()}
    source = (model.fingerprint, model.tokenizer_digest, model.source.name, licences)
    predictors = predictor_inputs(job.predictors, model.cache)
    return digest(source, model.source.sampling, job.target, text, predictors, whole_version())


def _calibration_name(checked: Checked, record: Record) -> Record:
    """The same windows may come from a file of another name."""
    name = checked.recipe.calibration.text or "written by the source"
    return (
        {"calibration": record["calibration"] | {"text": name}} if "calibration" in record else {}
    )


def _choose(checked: Checked, job: Job, staged: Path) -> Record:
    model, found = checked.model, {}
    if checked.trial_text and job.target.max_kld:
        trials = (checked.trial_text, checked.limit_text, checked.recipe.validation, staged)
        grids, found["search"] = searched_grids(model, job, *trials)
    else:
        grids = chosen_grids(model, job)
    return {"grids": {name: asdict(grid) for name, grid in grids.items()}, **found}


def _grid(levels: list[int], scale_range: tuple[int, int], **rest: Any) -> Grid:
    low, high = scale_range
    return Grid(tuple(levels), scale_range=(low, high), **rest)
