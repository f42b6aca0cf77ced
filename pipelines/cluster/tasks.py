"""This module has the tasks that run on the nodes. Ray runs a task again if its worker is lost."""

import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from converters.errors import InputError
from converters.registry import FORMATS
from pipelines.building import builder
from pipelines.building.calibration import calibration_sequences
from pipelines.building.records import manifest_header
from pipelines.building.scan import check_values, float_model
from pipelines.building.scoring import score_source
from pipelines.building.shared_pass import SharedPass, quantize_together
from pipelines.building.staleness import is_current
from pipelines.inputs.extra_inputs import open_extra_inputs
from pipelines.inputs.model import open_model
from pipelines.planning.plan import Plan, with_model
from pipelines.quantizing.kld_estimates import measure_sensitivities
from pipelines.store.hashes import build_version
from pipelines.store.manifest import Manifest, Record


@dataclass(frozen=True)
class TaskContext:
    """This is what the driver sends with every task of one recipe."""

    plan: Plan  # with absolute paths, and without the driver's view of the weights
    staging: Path
    shared_paths: tuple[Path, ...]  # a node sees these only if it shares the driver's storage
    version: str
    threads: int  # sums are split by thread, so their number can change the last bits
    custom_engines: list[str]  # the formats whose engine is the user's own build


def prepare(context: TaskContext) -> tuple[Manifest, list[str]]:
    """Check the weights and score the source. Return the manifest's header, and all warnings."""
    with _open_plan(context) as (plan, warnings):
        check_values(plan)
        return manifest_header(plan, score_source(plan)), warnings


def statistics(context: TaskContext, fingerprint: str) -> None:
    """Cache what the targets share: the calibration text and the sensitivities."""
    with _open_plan(context, fingerprint) as (plan, _):
        for job in plan.jobs:
            if (sequences := calibration_sequences(plan, job)) is not None and job.mixes:
                model = float_model(plan.model)
                measure_sensitivities(model, sequences, job.sensitivity_tokens(model.decoder))


def blocks(
    context: TaskContext,
    fingerprint: str,
    earlier: Mapping[str, Record | None],
    span: range,
    *after: None,
) -> None:
    """Cache some blocks of the targets in `earlier`, which have no quantized stream."""
    with _open_plan(context, fingerprint) as (plan, _):
        jobs = [job for job in plan.jobs if job.name in earlier]
        jobs = [job for job in jobs if not is_current(plan, job, earlier[job.name])]
        # After an error each target's own task does the rest, so that only one at fault fails.
        with suppress(*builder.TARGET_ERRORS):
            quantize_together(plan, jobs, span)


def target(
    context: TaskContext, fingerprint: str, name: str, earlier: Record | None, *after: None
) -> tuple[Record, Path]:
    """Build a target, and return its record and folder. `after` makes Ray wait for other tasks."""
    with _open_plan(context, fingerprint) as (plan, _):
        # Each attempt gets its own folder, since one that Ray has lost may still be writing.
        attempt = Path(tempfile.mkdtemp(dir=context.staging))
        attempt.chmod(context.staging.stat().st_mode)
        job, staged = next(job for job in plan.jobs if job.name == name), attempt / name
        record = builder.build_target(plan, job, earlier, staged, score_source(plan), SharedPass())
        return record, staged


@contextmanager
def _open_plan(context: TaskContext, fingerprint: str = "") -> Iterator[tuple[Plan, list[str]]]:
    """Check that this node matches the driver, and reopen the plan's files here."""
    for path in context.shared_paths:
        if not path.exists():
            raise InputError(
                f"--ray: a node does not see {path.parent}. Put --output and --cache on storage "
                "that all nodes mount at the same path."
            )
    if build_version() != context.version:
        raise InputError("--ray: a node has another version of Quantkiln or an engine. Update it.")
    for converter in (FORMATS[name].converter for name in context.custom_engines):
        if not converter.engine_inputs(building=True)[0]:
            setting = converter.engine_setting
            raise InputError(f"--ray: a node has no {setting}. Set it before `ray start`.")
    torch.set_num_threads(context.threads)
    plan = context.plan
    # A node may keep its downloads elsewhere.
    model = open_model(plan.recipe.source, plan.device, plan.model.cache)
    decoder = model.source.decoder
    jobs = [replace(j, extra_inputs=open_extra_inputs(j.target, decoder)) for j in plan.jobs]
    plan, warnings = builder.fetch_inputs(with_model(replace(plan, jobs=jobs), model))
    with builder.explain_disk_errors(plan):
        if fingerprint not in ("", plan.model.fingerprint):
            raise InputError("--ray: the nodes see different weights. Set source.revision.")
        yield plan, warnings
