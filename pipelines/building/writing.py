"""This module hands a quantized model to its format, which writes the files."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor

from converters.converter import Export
from converters.export.context import with_declared_context
from pipelines.building.scan import float_model
from pipelines.building.staleness import distillation_inputs
from pipelines.inputs.extra_inputs import extra_input_hashes
from pipelines.planning.jobs import Job
from pipelines.planning.plan import Plan
from pipelines.progress import say, step
from pipelines.store.cached_tensors import Part, cached_parts
from pipelines.store.scratch import scratch_tensor
from pipelines.validation.fidelity.read_back import read_back
from quantizers.qtypes.qtype import QuantType, Stored, Tensors


def prepare_export(
    plan: Plan,
    job: Job,
    qtypes: Mapping[str, QuantType],
    tensors: Tensors,
    sequences: Tensor | None,
    folder: Path,
) -> Export[Any]:
    """Gather the values that the writer needs. This runs the format's own stage, if it has one."""
    source, path = with_declared_context(plan.model.source, job.file), job.artifact(folder).path
    files, device = job.extra_inputs, plan.model.device
    export = Export(job.target, folder, path, source, qtypes, tensors, sequences, files, device)
    export = replace(export, vision=job.file.vision)
    if not (stage := job.format.stage):
        return export
    model, blocks = float_model(plan.model), len(source.decoder.blocks)

    def compute(entry: Path, done: Sequence[Part]) -> Iterator[tuple[int, Part]]:
        parts = job.converter.run_stage(export, partial(scratch_tensor, entry), done)
        with step(f"Computing {stage.description}", blocks - len(done)) as tick:
            for index in range(len(done), blocks):
                yield index, next(parts)
                tick()

    hashes = extra_input_hashes(files, model.cache)
    inputs = [model.cache_key, job.target, qtypes, sequences, hashes]
    inputs += distillation_inputs(plan, job)
    results = cached_parts(model.cache, stage.cache_kind, inputs, blocks, compute)
    return replace(export, stage_results=results)


def write_target(job: Job, export: Export[Any]) -> dict[str, Any]:
    """Create and fill the export's folder. Return the format's keys for the target's record."""
    export.folder.mkdir()
    title, total = f"Writing {job.name}", len(export.source.decoder.shapes())
    by_exporter = job.target.quantized and not job.method
    if by_exporter:
        title += f", and quantizing it with {job.target.method}"
    with step(title, None if by_exporter else total) as tick:

        def read_tensor(name: str) -> Stored:
            tick()
            return export.tensors(name)

        # Only a file that holds just our tensors can be read back and compared with them.
        if export.stage_results or not job.method:
            content = job.converter.write(replace(export, tensors=read_tensor))
        else:
            with read_back(job.artifact(export.folder), export.source, read_tensor) as sampled:
                content = job.converter.write(replace(export, tensors=sampled))
    for warning in content.get("warnings", ()):
        say(f"Warning: {job.name}: {warning}")
    return content
