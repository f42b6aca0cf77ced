"""A build, in order: check everything, then round, write, validate and record each target."""

import functools
import time
from collections.abc import Callable, Sequence
from importlib.metadata import version
from os import PathLike
from pathlib import Path
from typing import Any

from torch import Tensor

from converters.checkpoint.source import check_values
from converters.errors import InputError
from pipelines import output as folders
from pipelines.artifacts import Artifact
from pipelines.cache import cache_folder, digest, file_hash, writable_folder
from pipelines.calibration import own_windows
from pipelines.child import ChildError, summary
from pipelines.model import Model, open_model
from pipelines.output import Manifest
from pipelines.progress import say, step
from pipelines.recipe import Calibration, Recipe
from pipelines.search import search_text, searched_grids
from pipelines.sizes import size_bytes
from pipelines.targets import (
    Job,
    artifact_path,
    chosen_grids,
    needs_text,
    plan_target,
    target_ladder,
    write_target,
)
from pipelines.texts import check_text_exists, text_windows, window_length
from pipelines.validation.artifact import UNMEASURED, validate_artifact
from pipelines.validation.checks import check
from pipelines.validation.reference import Reference, ScoringText, scoring_text, source_reference

PACKAGES = (
    *("quantkiln", "torch", "numba", "tokenizers", "gguf", "llama-cpp-python", "onnx"),
    *(
        "onnxruntime",
        "onnxruntime-genai",
        "openvino",
        "openvino-genai",
        "openvino-tokenizers",
        "nncf",
    ),
)


def run_build(
    recipe: Recipe,
    output_path: str | PathLike[str],
    only: Sequence[str],
    validate: bool,
    cache_path: str | PathLike[str] | None,
    device: str,
) -> Manifest:
    names = check_request(recipe, output_path, only)
    output, cache = writable_folder(output_path, "--output"), cache_folder(cache_path)
    model = open_model(recipe.source, device)
    jobs = _jobs(model, recipe, names, cache)
    text = scoring_text(model.source, recipe.validation) if validate else None
    searching = any(job.target.max_kld for job in jobs)
    trial_text = search_text(model.source, recipe) if searching else None
    for warning in model.source.warnings:
        say(f"Warning: {warning}")
    for job in jobs:
        for warning in job.plan.warnings:
            say(f"Warning: {job.name}: {warning}")
    with step("Checking the weights", len(model.source.tensors)) as tick:
        check_values(model.source, tick)

    with folders.staging(output) as staging:
        reference = source_reference(model, text, cache) if text else None
        earlier = folders.earlier_manifest(output)
        owned = folders.own_files(earlier)
        manifest = _heading(model, recipe, reference)
        manifest["targets"] = _still_true(earlier, manifest, output)
        for job in jobs:
            staged = staging / job.name
            record = _build_target(model, job, staged, recipe, reference, trial_text, cache)
            manifest["targets"][job.name] = record
            current = folders.own_files({"targets": manifest["targets"]})
            manifest["outdated"] = {
                name: files
                for name, files in owned.items()
                if name not in current and (output / name).is_dir()
            }
            folders.write_manifest(output, manifest)
            if "files" in record:
                folders.move_into_place(staged, output, owned.get(job.name, []))
    return manifest


def check_request(
    recipe: Recipe, output_path: str | PathLike[str], only: Sequence[str]
) -> list[str]:
    """Refuse what can be refused without the model. Returns the targets to build."""
    wanted = [only] if isinstance(only, str) else only
    if unknown := [name for name in wanted if name not in recipe.targets]:
        raise InputError(
            f"The recipe has no target {unknown[0]}. Its targets are: {', '.join(recipe.targets)}."
        )
    names = [name for name in recipe.targets if not wanted or name in wanted]
    output = writable_folder(output_path, "--output")
    folders.check_free(output, names, folders.own_files(folders.earlier_manifest(output)))
    check_text_exists(recipe.calibration.text)
    check_text_exists(recipe.validation.text)
    return names


def _jobs(model: Model, recipe: Recipe, names: list[str], cache: Path) -> list[Job]:
    targets = {name: recipe.targets[name] for name in names}
    text_given = recipe.calibration.text is not None
    calibrated = {name for name, target in targets.items() if needs_text(target, text_given)}
    calibration = _calibration(model, recipe.calibration, cache) if calibrated else None
    return [
        Job(
            name,
            target,
            plan_target(model.source, target),
            target_ladder(model.source, name, target),
            calibration if name in calibrated else None,
        )
        for name, target in targets.items()
    ]


def _calibration(model: Model, wanted: Calibration, cache: Path) -> Callable[[], Tensor]:
    """A given text is read and checked now; the model's own is written when first needed."""
    context = window_length(wanted, model.source.decoder.context)
    if wanted.text is None:
        return functools.cache(lambda: own_windows(model, wanted.samples, context, cache))
    windows = text_windows(wanted.text, model.source.tokenizer, wanted.samples, context)
    return lambda: windows


def _heading(model: Model, recipe: Recipe, reference: Reference | None) -> Manifest:
    source = model.source
    return {
        "schema": folders.SCHEMA,
        "source": {
            "path": model.path,
            "revision": model.revision,
            "family": source.family.name,
            "parameters": source.decoder.parameters,
            "fingerprint": model.fingerprint,
            "perplexity": reference.perplexity if reference else None,
            "warnings": list(source.warnings),
        },
        "recipe": recipe.model_dump(mode="json"),
        "versions": {package: version(package) for package in PACKAGES},
    }


def _still_true(earlier: Manifest, manifest: Manifest, output: Path) -> dict[str, Any]:
    """Earlier records of the same source, for targets that the recipe still has as they were."""

    def source_of(of: Manifest) -> tuple[str, str | None]:
        return of["source"]["fingerprint"], of["recipe"]["source"]["chat_template"]

    if not earlier or source_of(earlier) != source_of(manifest):
        return {}
    wanted = manifest["recipe"]["targets"]
    return {
        name: record
        for name, record in earlier["targets"].items()
        if record.get("settings") == wanted.get(name) and (output / name).is_dir()
    }


def _write(
    model: Model,
    job: Job,
    staged: Path,
    recipe: Recipe,
    trial_text: ScoringText | None,
    cache: Path,
) -> dict[str, Any]:
    target = job.target
    if trial_text and target.max_kld:
        grids, search = searched_grids(model, job, trial_text, recipe.validation, staged, cache)
    else:
        grids, search = chosen_grids(model, job, cache), None
    staged.mkdir()
    content = write_target(model, job, grids, staged, cache)
    written = Artifact(target.format, artifact_path(target, staged)).weight_bytes()
    if target.size and written > size_bytes(target.size, model.source.decoder.parameters):
        raise RuntimeError(
            f"it came to {written:,} bytes, more than its size. This is a fault in Quantkiln; "
            "a slightly lower size works around it."
        )
    return content | ({"search": search} if search else {})


def _build_target(
    model: Model,
    job: Job,
    staged: Path,
    recipe: Recipe,
    reference: Reference | None,
    trial_text: ScoringText | None,
    cache: Path,
) -> dict[str, Any]:
    target, started = job.target, time.monotonic()
    record: dict[str, Any] = {"format": target.format, "settings": target.model_dump(mode="json")}
    try:
        content = _write(model, job, staged, recipe, trial_text, cache)
    except (ChildError, FloatingPointError, MemoryError, RuntimeError) as error:
        # torch and OpenVINO report a lack of memory or disk as a RuntimeError.
        failed = {"passed": False, "checks": [check("build", False, summary(error))]}
        return record | {"path": None, "weight_bytes": None} | UNMEASURED | failed

    artifact = Artifact(target.format, artifact_path(target, staged))
    record |= {
        "path": artifact.path.relative_to(staged.parent).as_posix(),
        "weight_bytes": artifact.weight_bytes(),
        "build_seconds": round(time.monotonic() - started, 1),
        **UNMEASURED,
    }
    if reference:
        limit = min(filter(None, (target.max_kld, recipe.validation.max_kld)), default=None)
        wanted = recipe.validation.model_copy(update={"max_kld": limit})
        record |= validate_artifact(job.name, artifact, model.source, reference, wanted)
    if job.calibration:
        windows = job.calibration()
        record["calibration"] = {
            "text": recipe.calibration.text or "written by the source",
            "samples": len(windows),
            "context": windows.shape[1],
            "ids_sha256": digest(windows),
            "device": model.device.type,
        }
    files = {path.name: file_hash(path) for path in sorted(staged.iterdir())}
    return record | {"warnings": list(job.plan.warnings), "files": files} | content
