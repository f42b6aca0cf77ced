"""This module spreads recipes and targets over a cluster. Only this process writes the manifests.

Each recipe runs `prepare`, then `statistics` if there are any, and then each `target`.
Before a target of `effort: fast`, `blocks` tasks spread its blocks over all the nodes.
"""

import tempfile
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

import ray
import torch
from ray.exceptions import RayError, RayTaskError

from converters.checkpoint.weights import SavedWeights
from converters.child import error_summary, log_error
from converters.errors import InputError
from pipelines.building.build_folder import BuildFolder, commit_target, intact_record, open_folder
from pipelines.building.builder import TARGET_ERRORS, explain_disk_errors
from pipelines.building.records import failed_record
from pipelines.building.shared_pass import shares_pass
from pipelines.cluster import tasks
from pipelines.cluster.nodes import Resources, connected, resources, slots
from pipelines.cluster.tasks import TaskContext
from pipelines.planning.estimates import reference_memory
from pipelines.planning.jobs import Job
from pipelines.planning.plan import Plan
from pipelines.planning.summary import memory_bytes
from pipelines.progress import RESUME, say
from pipelines.store.hashes import build_version
from pipelines.store.manifest import Manifest
from pipelines.store.output import staging

RETRIES = 3
FORWARD_SHARE = 0.2  # of a block's time with `effort: fast`, the share of the float stream


@dataclass(frozen=True)
class ClusterBuild:
    name: str
    plan: Plan
    context: TaskContext
    prepare: Resources
    targets: dict[str, Resources]  # by the target's name


Pending = dict[Any, tuple[ClusterBuild, Job | None]]  # by Ray's object ref; `prepare` has no job


def run_on_cluster(address: str, plans: Mapping[str, Plan]) -> dict[str, Manifest]:
    folders: dict[str, BuildFolder] = {}
    # The connection closes first, which ends the tasks before their staging folders are removed.
    with ExitStack() as stack, connected(address):
        builds = [_open_build(name, plan, stack) for name, plan in plans.items()]
        pending: Pending = {_submit(tasks.prepare, b.prepare, b.context): (b, None) for b in builds}
        try:
            while pending:
                (done,), _ = ray.wait(list(pending))
                build, job = pending.pop(done)
                if job:
                    _finish_target(build, job, done, folders[build.name])
                else:
                    folders[build.name] = _start_targets(build, done, pending)
        finally:
            for task in pending:
                ray.cancel(task, force=True)
    return {name: folders[name].outcome for name in plans}


def _open_build(name: str, plan: Plan, stack: ExitStack) -> ClusterBuild:
    """Lock the recipe's output, and work out what its tasks need."""
    threads, model = torch.get_num_threads(), plan.model
    targets = {}
    for job in plan.jobs:
        memory = max(filter(None, memory_bytes(plan, job)))
        gpu = plan.device == "cuda" and job.calibrated
        targets[job.name] = resources(job.name, memory, threads, gpu)
    prepare = resources(name, reference_memory(plan), threads, gpu=False)
    output, cache = plan.output.absolute(), model.cache.absolute()
    with explain_disk_errors(plan):
        staging_folder = stack.enter_context(staging(output))
        cache.mkdir(parents=True, exist_ok=True)
        probe = stack.enter_context(tempfile.TemporaryDirectory(prefix=".seen-", dir=cache))
    # Ray would copy the mapped weights, so the nodes open their own.
    vision = model.source.vision and replace(model.source.vision, tensors={}, updates={})
    source = replace(model.source, saved=SavedWeights(model.source.decoder), vision=vision)
    sent = replace(plan, output=output, model=replace(model, source=source, cache=cache))
    scored = plan.jobs if plan.scoring_text else []
    engines = [job.target.format for job in scored if job.converter.engine_inputs()[0]]
    shared = (staging_folder, Path(probe))
    context = TaskContext(sent, staging_folder, shared, build_version(), threads, engines)
    return ClusterBuild(name, plan, context, prepare, targets)


def _submit(task: Callable[..., Any], needs: Resources, context: TaskContext, *rest: Any) -> Any:
    """Run a task in a new worker, which gives its memory back when it ends."""
    if not needs["num_gpus"]:
        context = replace(context, plan=replace(context.plan, device="cpu"))
    return ray.remote(max_calls=1, max_retries=RETRIES, **needs)(task).remote(context, *rest)


def _start_targets(build: ClusterBuild, prepared: Any, pending: Pending) -> BuildFolder:
    header, warnings = _result(prepared)
    plan, fingerprint = build.plan, header.source.fingerprint
    for warning in dict.fromkeys([*plan.warnings, *warnings]):
        say(f"Warning: {warning}")
    folder, shared = open_folder(plan, header), []
    if calibrated := [build.targets[job.name] for job in plan.jobs if job.calibrated]:
        largest = max(calibrated, key=lambda needs: needs["memory"])
    if calibrated and (plan.sampled_tokens or any(job.mixes for job in plan.jobs)):
        shared.append(_submit(tasks.statistics, largest, build.context, fingerprint))
    records = {job.name: intact_record(folder, job.name) for job in plan.jobs}
    sharing = filter(shares_pass, plan.jobs)
    fast = {job.name: records[job.name] for job in sharing if job.target.effort == "fast"}
    spread = []
    if fast and (workers := slots(largest)) > 1:
        spans = block_spans(len(plan.model.source.decoder.blocks), workers)
        submit = partial(_submit, tasks.blocks, largest, build.context, fingerprint, fast)
        spread = [submit(span, *shared) for span in spans]
    for job in plan.jobs:
        needs, earlier = build.targets[job.name], records[job.name]
        after = (shared if job.calibrated else []) + (spread if job.name in fast else [])
        task = _submit(tasks.target, needs, build.context, fingerprint, job.name, earlier, *after)
        pending[task] = build, job
    return folder


def block_spans(blocks: int, workers: int) -> list[range]:
    """Cut the blocks into spans that take equally long.

    A worker first runs the float stream through all earlier blocks, so later spans are shorter.
    """
    ends = list(accumulate((1 - FORWARD_SHARE) ** worker for worker in range(workers)))
    cuts = sorted({0, *(round(blocks * end / ends[-1]) for end in ends)})
    return [range(start, stop) for start, stop in pairwise(cuts)]


def _finish_target(build: ClusterBuild, job: Job, done: Any, folder: BuildFolder) -> None:
    try:
        record, staged = _result(done)
    except TARGET_ERRORS as error:
        record, staged = failed_record(job, log_error(error)), None
    destination = build.context.staging / job.name
    with explain_disk_errors(build.plan):
        if staged and staged.exists():
            staged.rename(destination)
        commit_target(folder, job.name, record, destination)
    say(f"{build.name}: {job.name} is finished.")


def _result(task: Any) -> Any:
    """Return the task's result, or raise what it raised, without Ray's traceback around it."""
    try:
        return ray.get(task)
    except RayTaskError as error:
        cause: BaseException = error
        while isinstance(cause, RayTaskError):
            cause = cause.cause
        if isinstance(cause, (InputError, OSError, *TARGET_ERRORS)):
            raise cause from None
        raise RuntimeError(f"A node failed: {error_summary(cause)}") from error
    except RayError as error:
        raise RuntimeError(
            f"Ray lost a task ({type(error).__name__}), as when memory runs out or a node lacks "
            f"Quantkiln. {RESUME}"
        ) from None
