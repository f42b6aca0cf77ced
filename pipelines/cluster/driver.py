"""Spreading recipes and targets over a cluster. Only this process writes the manifests.

For each recipe: `prepare`, then its `statistics` once, then a task for each target.
"""

import tempfile
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import ray
import torch
from ray.exceptions import RayError, RayTaskError

from converters.checkpoint.weights import SavedWeights
from converters.child import logged, summary
from converters.errors import InputError
from pipelines.building.build_folder import BuildFolder, enter, open_folder, whole_record
from pipelines.building.builder import TARGET_FAULTS, explained_disk
from pipelines.building.records import failed
from pipelines.cluster import tasks
from pipelines.cluster.nodes import Resources, connected, resources
from pipelines.planning.estimates import reference_memory
from pipelines.planning.jobs import Job
from pipelines.planning.plan import Plan
from pipelines.planning.summary import memory_bytes
from pipelines.progress import RESUME, say
from pipelines.store.hashes import whole_version
from pipelines.store.manifest import Manifest
from pipelines.store.output import staging

RETRIES = 3


@dataclass(frozen=True)
class Build:
    name: str
    plan: Plan
    order: tasks.Order
    preparing: Resources
    targets: dict[str, Resources]


Pending = dict[Any, tuple[Build, Job | None]]  # by Ray's reference; None for `prepare`


def run_on_cluster(address: str, plans: Mapping[str, Plan]) -> dict[str, Manifest]:
    folders: dict[str, BuildFolder] = {}
    # The connection ends first, and the tasks with it.
    with ExitStack() as held, connected(address):
        builds = [_open(name, plan, held) for name, plan in plans.items()]
        pending: Pending = {_submit(tasks.prepare, b.preparing, b.order): (b, None) for b in builds}
        try:
            while pending:
                (done,), _ = ray.wait(list(pending))
                build, job = pending.pop(done)
                if job:
                    _record(build, job, done, folders[build.name])
                else:
                    folders[build.name] = _start_targets(build, done, pending)
        finally:
            for task in pending:
                ray.cancel(task, force=True)
    return {name: folders[name].outcome for name in plans}


def _open(name: str, plan: Plan, held: ExitStack) -> Build:
    threads, targets, model = torch.get_num_threads(), {}, plan.model
    for job in plan.jobs:
        memory = max(filter(None, memory_bytes(plan, job)))
        gpu = plan.device == "cuda" and job.calibrated
        targets[job.name] = resources(job.name, memory, threads, gpu)
    preparing = resources(name, reference_memory(plan), threads, gpu=False)
    output, cache = plan.output.absolute(), model.cache.absolute()
    with explained_disk(plan):
        room = held.enter_context(staging(output))
        cache.mkdir(parents=True, exist_ok=True)
        mark = held.enter_context(tempfile.TemporaryDirectory(prefix=".seen-", dir=cache))
    hollow = replace(model.source, saved=SavedWeights(model.source.decoder))
    shared = replace(plan, output=output, model=replace(model, source=hollow, cache=cache))
    scored = plan.jobs if plan.scoring_text else []
    own_engines = [job.target.format for job in scored if job.converter.engine_inputs()[0]]
    order = tasks.Order(shared, room, (room, Path(mark)), whole_version(), threads, own_engines)
    return Build(name, plan, order, preparing, targets)


def _submit(task: Callable[..., Any], wanted: Resources, order: tasks.Order, *rest: Any) -> Any:
    """Each in a new worker, which gives its memory back when it ends."""
    if not wanted["num_gpus"]:
        order = replace(order, plan=replace(order.plan, device="cpu"))
    return ray.remote(max_calls=1, max_retries=RETRIES, **wanted)(task).remote(order, *rest)


def _start_targets(build: Build, prepared: Any, pending: Pending) -> BuildFolder:
    heading, warnings = _result(prepared)
    plan, order, fingerprint = build.plan, build.order, heading.source.fingerprint
    for warning in dict.fromkeys([*plan.warnings, *warnings]):
        say(f"Warning: {warning}")
    folder, shared = open_folder(plan, heading), []
    if calibrated := [build.targets[job.name] for job in plan.jobs if job.calibrated]:
        largest = max(calibrated, key=lambda wanted: wanted["memory"])
        shared.append(_submit(tasks.statistics, largest, order, fingerprint))
    for job in plan.jobs:
        wanted, earlier = build.targets[job.name], whole_record(folder, job.name)
        after = shared if job.calibrated else []
        task = _submit(tasks.target, wanted, order, fingerprint, job.name, earlier, *after)
        pending[task] = build, job
    return folder


def _record(build: Build, job: Job, done: Any, folder: BuildFolder) -> None:
    try:
        record, staged = _result(done)
    except TARGET_FAULTS as error:
        record, staged = failed(job, logged(error)), None
    place = build.order.staging / job.name
    with explained_disk(build.plan):
        if staged and staged.exists():
            staged.rename(place)
        enter(folder, job.name, record, place)
    say(f"{build.name}: {job.name} is finished.")


def _result(task: Any) -> Any:
    """Raises what the task raised, without Ray's traceback around it."""
    try:
        return ray.get(task)
    except RayTaskError as error:
        cause: BaseException = error
        while isinstance(cause, RayTaskError):
            cause = cause.cause
        if isinstance(cause, (InputError, OSError, *TARGET_FAULTS)):
            raise cause from None
        raise RuntimeError(f"A node failed: {summary(cause)}") from error
    except RayError as error:
        raise RuntimeError(
            f"Ray lost a task ({type(error).__name__}), as when memory runs out or a node lacks "
            f"Quantkiln. {RESUME}"
        ) from None
