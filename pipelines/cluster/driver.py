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

from converters.errors import InputError
from converters.powerinfer.library import library_path
from pipelines import needs
from pipelines import output as folders
from pipelines.builder import TARGET_FAULTS, explained_disk
from pipelines.child import summary
from pipelines.cluster import tasks
from pipelines.cluster.nodes import Resources, connected, resources
from pipelines.hashes import whole_version
from pipelines.ledger import Ledger, enter, open_ledger, whole_record
from pipelines.output import Manifest
from pipelines.plan import planned_target
from pipelines.preflight import Checked, Request
from pipelines.process import RESUME
from pipelines.progress import say
from pipelines.records import failed
from pipelines.targets import Job

RETRIES = 3


@dataclass(frozen=True)
class Build:
    name: str
    checked: Checked
    order: tasks.Order
    preparing: Resources
    targets: dict[str, Resources]


Pending = dict[Any, tuple[Build, Job | None]]  # by Ray's reference; None for `prepare`


def run_on_cluster(
    address: str, found: Mapping[str, tuple[Request, Checked]]
) -> dict[str, Manifest]:
    ledgers: dict[str, Ledger] = {}
    # The connection ends first, and the tasks with it.
    with ExitStack() as held, connected(address):
        builds = [_open(name, *each, held) for name, each in found.items()]
        pending: Pending = {_submit(tasks.prepare, b.preparing, b.order): (b, None) for b in builds}
        try:
            while pending:
                (done,), _ = ray.wait(list(pending))
                build, job = pending.pop(done)
                if job:
                    _record(build, job, done, ledgers[build.name])
                else:
                    ledgers[build.name] = _start_targets(build, done, pending)
        finally:
            for task in pending:
                ray.cancel(task, force=True)
    return {name: ledgers[name].outcome for name in found}


def _open(name: str, request: Request, checked: Checked, held: ExitStack) -> Build:
    threads, targets = torch.get_num_threads(), {}
    for job in checked.jobs:
        plan = planned_target(checked, job)
        memory = max(plan["building_memory_bytes"], plan["engine_memory_bytes"] or 0)
        gpu = request.device == "cuda" and bool(job.calibration)
        targets[job.name] = resources(job.name, memory, threads, gpu)
    preparing = resources(name, needs.reference_memory(checked), threads, gpu=False)

    output, cache = checked.output.absolute(), checked.model.cache.absolute()
    with explained_disk(checked):
        staging = held.enter_context(folders.staging(output))
        cache.mkdir(parents=True, exist_ok=True)
        mark = held.enter_context(tempfile.TemporaryDirectory(prefix=".seen-", dir=cache))
    shared = replace(request, output=output, cache=cache)
    sparse = request.validate and any(job.target.format == "powerinfer" for job in checked.jobs)
    alike = (whole_version(), threads, sparse and library_path() is not None)
    order = tasks.Order(shared, staging, (staging, Path(mark)), *alike)
    return Build(name, checked, order, preparing, targets)


def _submit(task: Callable[..., Any], wanted: Resources, order: tasks.Order, *rest: Any) -> Any:
    """Each in a new worker, which gives its memory back when it ends."""
    if not wanted["num_gpus"]:
        order = replace(order, request=replace(order.request, device="cpu"))
    return ray.remote(max_calls=1, max_retries=RETRIES, **wanted)(task).remote(order, *rest)


def _start_targets(build: Build, prepared: Any, pending: Pending) -> Ledger:
    heading, warnings = _result(prepared)
    checked, order, fingerprint = build.checked, build.order, heading["source"]["fingerprint"]
    for warning in dict.fromkeys([*checked.warnings, *warnings]):
        say(f"Warning: {warning}")
    ledger, shared = open_ledger(checked, heading, bool(order.request.only)), []
    if calibrated := [build.targets[job.name] for job in checked.jobs if job.calibration]:
        largest = max(calibrated, key=lambda wanted: wanted["memory"])
        shared.append(_submit(tasks.statistics, largest, order, fingerprint))
    for job in checked.jobs:
        what = (fingerprint, job.name, whole_record(ledger, job.name))
        after = shared if job.calibration else []
        pending[_submit(tasks.target, build.targets[job.name], order, *what, *after)] = build, job
    return ledger


def _record(build: Build, job: Job, done: Any, ledger: Ledger) -> None:
    try:
        record, staged = _result(done)
    except TARGET_FAULTS as error:
        record, staged = failed(job, summary(error)), None
    place = build.order.staging / job.name
    with explained_disk(build.checked):
        if staged and staged.exists():
            staged.rename(place)
        enter(ledger, job.name, record, place)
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
        raise RuntimeError(f"A node failed: {summary(cause)}") from None
    except RayError as error:
        raise RuntimeError(
            f"Ray lost a task ({type(error).__name__}), as when memory runs out or a node lacks "
            f"Quantkiln. {RESUME}"
        ) from None
