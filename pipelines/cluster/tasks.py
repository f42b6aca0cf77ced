"""What runs on the nodes. Any task may be run again, after its worker was lost."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from converters.errors import InputError
from converters.registry import FORMATS
from pipelines.building import builder
from pipelines.building.allocation import harm_estimate
from pipelines.building.calibration import calibration_of
from pipelines.inputs.companions import open_companion
from pipelines.inputs.model import open_model
from pipelines.planning.plan import Plan, with_model
from pipelines.store.hashes import whole_version
from pipelines.store.manifest import Manifest, Record


@dataclass(frozen=True)
class Order:
    plan: Plan  # with absolute paths, and without the driver's view of the weights
    staging: Path
    marks: tuple[Path, ...]  # exist only where the driver's storage is shared
    version: str
    threads: int  # sums are split by thread, so their number can change the last bits
    own_engines: list[str]  # the formats for which the driver names a build of the engine


def prepare(order: Order) -> tuple[Manifest, list[str]]:
    """The manifest's heading, and the plan's warnings."""
    with _opened(order) as (plan, warnings):
        builder.check_values(plan)
        return builder.heading(plan, builder.reference_of(plan)), warnings


def statistics(order: Order, fingerprint: str) -> None:
    """Put in the cache what the targets have in common."""
    with _opened(order, fingerprint) as (plan, _):
        for job in plan.jobs:
            if sequences := calibration_of(plan, job):
                sequences()
                if job.mixes:
                    harm_estimate(plan, job)


def target(
    order: Order, fingerprint: str, name: str, earlier: Record | None, *after: None
) -> tuple[Record, Path]:
    """Its record, and where its files lie. `after` only makes Ray wait for those tasks."""
    with _opened(order, fingerprint) as (plan, _):
        # A folder for this attempt alone, since an earlier one may be cut off and still alive.
        own = Path(tempfile.mkdtemp(dir=order.staging))
        own.chmod(order.staging.stat().st_mode)
        job, staged = next(job for job in plan.jobs if job.name == name), own / name
        return builder.build_target(plan, job, earlier, staged, builder.reference_of(plan)), staged


@contextmanager
def _opened(order: Order, fingerprint: str = "") -> Iterator[tuple[Plan, list[str]]]:
    for mark in order.marks:
        if not mark.exists():
            raise InputError(
                f"--ray: a node does not see {mark.parent}. Put --output and --cache on storage "
                "that all nodes mount at the same path."
            )
    if whole_version() != order.version:
        raise InputError(
            "--ray: a node has another version of Quantkiln or an engine. Install the same on all."
        )
    for converter in (FORMATS[kind].converter for kind in order.own_engines):
        if not converter.engine_inputs(building=True)[0]:
            setting = converter.engine_setting
            raise InputError(f"--ray: a node has no {setting}. Set it before `ray start`.")
    torch.set_num_threads(order.threads)
    plan = order.plan
    # A node may keep its downloads elsewhere.
    model = open_model(plan.recipe.source, plan.device, plan.model.cache)
    jobs = [replace(j, companion=open_companion(j.target, model.source.decoder)) for j in plan.jobs]
    plan, warnings = builder.with_weights(with_model(replace(plan, jobs=jobs), model))
    with builder.explained_disk(plan):
        if fingerprint not in ("", plan.model.fingerprint):
            raise InputError("--ray: the nodes see different weights. Set source.revision.")
        yield plan, warnings
