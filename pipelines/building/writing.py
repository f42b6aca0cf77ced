"""Having a target's format write its files."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from converters.converter import Export, Part, Resume
from converters.export.context import as_declared
from converters.registry import artifact_of
from pipelines.building.calibration import calibration_of
from pipelines.building.distillation import tuned_tensors
from pipelines.building.quantization import quantized_tensors
from pipelines.inputs.companions import companion_hashes
from pipelines.planning.jobs import Job
from pipelines.planning.plan import Plan
from pipelines.progress import say, step
from pipelines.store.cached_tensors import resumed
from pipelines.store.scratch import scratch_tensor
from pipelines.validation.fidelity.read_back import read_back
from quantizers.qtypes.qtype import QuantType


def write_target(
    plan: Plan, job: Job, qtypes: Mapping[str, QuantType], folder: Path
) -> dict[str, Any]:
    """Fill `folder`, and return what the manifest says of its content."""
    model, target, sequences = plan.model, job.target, calibration_of(plan, job)
    artifact = artifact_of(target, folder, job.file.retyped)

    def resumed_parts(count: int, compute: Resume) -> list[Part]:
        given = companion_hashes(job.companion, model.cache)
        inputs = (model.cache_key, target, sequences() if sequences else None, given)
        return resumed(
            model.cache,
            "predictors",
            inputs,
            count,
            lambda entry, done: compute(partial(scratch_tensor, entry), done),
        )

    smoothed = job.smooths(model.source.decoder, qtypes)
    tensors = quantized_tensors(model, target.method, qtypes, sequences, smoothed)
    account: dict[str, Any] = {"smoothed": smoothed}
    if target.tuned and qtypes:
        tensors, account["tuning"] = tuned_tensors(plan, job, qtypes, tensors)
    export = Export(
        name=job.name,
        target=target,
        folder=folder,
        path=artifact.path,
        source=as_declared(model.source, job.file),
        qtypes=qtypes,
        tensors=tensors,
        sequences=sequences,
        companion=job.companion,
        device=model.device,
        dtype=model.dtype,
        step=step,
        resumed=resumed_parts,
    )
    if job.converter.sparse or not job.method:  # it stores more than we round, or rounds by itself
        content = job.converter.write(export)
    else:
        with read_back(artifact, export.source, export.tensors) as watched:
            content = job.converter.write(replace(export, tensors=watched))
    for warning in content.get("warnings", ()):
        say(f"Warning: {job.name}: {warning}")
    return account | content
