"""This module shows a plan, and checks that this machine has the disk and memory for it."""

import shutil
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import psutil
from huggingface_hub.constants import HF_HUB_CACHE

from converters.errors import InputError
from converters.export.plan import FilePlan, VisionPlan
from converters.sizes import format_size
from pipelines.inputs.model import Model
from pipelines.planning import estimates
from pipelines.planning.duration import building_seconds
from pipelines.planning.jobs import Job, needs_text
from pipelines.planning.plan import Plan
from pipelines.progress import table
from pipelines.store.paths import nearest_existing
from pipelines.validation.reference import text_used
from quantizers.methods import QUICKEST_METHOD

LONG_SECONDS = 3600
# An estimate times the CPU for up to a second. With fewer parameters × calibration tokens than
# this, a build takes minutes and not hours, so it is not timed just for the warning.
MIN_TIMED_WORK = 10**13


def memory_bytes(plan: Plan, job: Job) -> tuple[int, int | None]:
    """Estimate the peak memory of building the target, and of validating it if its engine runs."""
    runs = plan.scoring_text or job.target.max_kld
    engine = estimates.engine_memory(plan, job) if runs else None
    return estimates.building_memory(plan, job), engine


def disk_bytes(plan: Plan) -> dict[str, int]:
    staging = max(estimates.format_costs(plan, job).staging_disk for job in plan.jobs)
    kept, temporary = zip(*(estimates.cache_disk(plan, job) for job in plan.jobs), strict=True)
    # Targets share a vision file, but each writes a copy first.
    vision = sum(file.size for file in _vision_files(plan))
    staging = max(staging, *(job.vision_bytes for job in plan.jobs[1:]), 0)
    return {
        "output": sum(job.file.size_range[1] for job in plan.jobs) + vision + staging,
        "cache": sum(kept) + max(temporary),
        "download": _download_bytes(plan.model),
    }


def _vision_files(plan: Plan) -> list[VisionPlan]:
    return list(dict.fromkeys(job.file.vision for job in plan.jobs if job.file.vision))


def target_warnings(plan: Plan) -> list[str]:
    return [f"{job.name}: {text}" for job in plan.jobs for text in job.file.warnings]


def resource_warnings(plan: Plan) -> list[str]:
    """Warn of too little disk, memory or speed, and refuse a build that certainly cannot fit.

    Only downloads and new targets are certain: the rest is estimated, or may exist already.
    """
    output, disk = plan.output, disk_bytes(plan)
    new = (job.file.size_range[0] for job in plan.jobs if not (output / job.name).exists())
    needs = {
        output: (sum(new), disk["output"], "choose another --output"),
        plan.model.cache: (0, disk["cache"], "choose another --cache"),
        Path(HF_HUB_CACHE): (disk["download"], disk["download"], "set HF_HOME"),
    }
    certain, likely = Counter[int](), Counter[int]()  # bytes, by disk
    warnings = []
    for folder, (minimum, maximum, fix) in needs.items():
        existing = nearest_existing(folder)
        device, free = existing.stat().st_dev, shutil.disk_usage(existing).free
        certain[device] += minimum
        likely[device] += maximum
        prefix = f"The disk of {folder} has {format_size(free)} free, and the build"
        if minimum and certain[device] > free:
            raise InputError(f"{prefix} needs {format_size(certain[device])}. Free some, or {fix}.")
        if maximum and likely[device] > free:
            warnings.append(
                f"{prefix} may need {format_size(likely[device])}. Free some, or {fix}."
            )
    memory = psutil.virtual_memory().total
    fixes = ("Lower calibration.samples", "--no-validate skips its engine")
    warnings += filter(None, [_slow_warning(plan)])
    return warnings + [
        f"{job.name} may take {format_size(needed)} of memory, of {format_size(memory)}. {fix}."
        for job in plan.jobs
        for needed, fix in zip(memory_bytes(plan, job), fixes, strict=True)
        if needed and needed > memory
    ]


def _slow_warning(plan: Plan) -> str | None:
    is_large = plan.model.source.decoder.parameters * plan.calibration_tokens >= MIN_TIMED_WORK
    jobs = [job for job in plan.jobs if is_large and building_seconds(plan, job)]
    if not any(job.calibrated_method for job in jobs):
        return None
    if (seconds := building_seconds(plan, *jobs) or 0) < LONG_SECONDS:
        return None
    quick = (_with_keys(job, method=QUICKEST_METHOD, effort="default") for job in jobs)
    rtn = building_seconds(
        plan, *(replace(j, calibrated=needs_text(j.target, False)) for j in quick)
    )
    fast = _fast_seconds(plan, jobs)
    middle = f"`effort: fast` takes about {_duration(fast)}, and " if fast else ""
    return (
        f"The build takes about {_duration(seconds)} here. At some cost in quality, {middle}"
        f"`method: {QUICKEST_METHOD}` takes about {_duration(rtn)}."
    )


def _fast_seconds(plan: Plan, jobs: Sequence[Job]) -> float | None:
    """Estimate the time with `effort: fast`, unless that would change nothing."""
    if all(job.target.effort == "fast" or not job.calibrated_method for job in jobs):
        return None
    return building_seconds(plan, *(_with_keys(job, effort="fast") for job in jobs))


def _with_keys(job: Job, **keys: str) -> Job:
    return replace(job, target=job.target.model_copy(update=keys))


def _total_time(plan: Plan) -> str:
    """Return the plan's line on the total, which leaves out the targets that have no estimate."""
    if not (jobs := [job for job in plan.jobs if building_seconds(plan, job)]):
        return ""
    others = ", ".join(job.name for job in plan.jobs if job not in jobs)
    line = f"Time: about {_duration(building_seconds(plan, *jobs))} in all"
    if fast := _fast_seconds(plan, jobs):
        line += f", or {_duration(fast)} with `effort: fast`"
    return f"{line}, not counting {f'{others} and ' if others else ''}validation\n"


def _duration(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 90 * 60 else f"{seconds / 3600:.1f} h"


def plan_json(plan: Plan) -> dict[str, Any]:
    def target(job: Job) -> dict[str, Any]:
        building, engine = memory_bytes(plan, job)
        return {
            "format": job.target.format,
            "settings": job.target.model_dump(mode="json"),
            "tensors": job.file.types,
            "tensor_count": job.file.tensor_count,
            "weight_bytes": job.file.size_range[1],
            "min_bytes": job.file.size_range[0],
            "vision_bytes": job.vision_bytes,
            "building_seconds": building_seconds(plan, job),
            "building_memory_bytes": building,
            "engine_memory_bytes": engine,
            "warnings": list(job.file.warnings),
        }

    text = plan.scoring_text
    return {
        "source": plan.model.origin.plain(),
        "targets": {job.name: target(job) for job in plan.jobs},
        "validation": text and text_used(text.name, text.sequences).plain(),
        "building_seconds": building_seconds(plan, *plan.jobs),
        "fast_building_seconds": _fast_seconds(plan, plan.jobs),
        "disk_bytes": disk_bytes(plan),
        "warnings": plan.warnings + resource_warnings(plan),
    }


def plan_text(plan: Plan) -> str:
    source, disk = plan.model.origin, disk_bytes(plan)
    headings = [
        "target",
        "format",
        "method",
        "size",
        "time alone",
        "memory to build",
        "to validate",
    ]
    rows = [[*headings, "types of the matrices"]]
    for job in plan.jobs:
        size = " to ".join(map(format_size, sorted(set(job.file.size_range))))
        memory = (f"{peak / 1e9:.1f} GB" if peak else "-" for peak in memory_bytes(plan, job))
        method = job.target.method if job.target.quantized else "-"
        if job.method and job.method.calibrated and job.target.quantized and not job.calibrated:
            method = QUICKEST_METHOD  # its types gain nothing from calibration
        elif job.likely_distilled(plan.model.source.decoder):
            method += ", distilled"
        elif job.calibrated_method and job.target.effort == "fast":
            method += ", fast"
        time, types = _duration(building_seconds(plan, job)), _count_types(job.file)
        rows.append([job.name, job.target.format, method, size, time, *memory, types])
    warnings = plan.warnings + resource_warnings(plan) + target_warnings(plan)
    title = f"{source.described}: {source.family}, {source.parameters:,} parameters"
    sizes = ", ".join(f"{use} {format_size(size)}" for use, size in disk.items() if size)
    vision = "".join(
        f"Vision: {f.file_name}, {format_size(f.size)} more\n" for f in _vision_files(plan)
    )
    text = f"{title}\n\n{table(rows, '<<<>>>><')}\n\n{vision}{_total_time(plan)}Disk: {sizes}"
    return text + "".join(f"\nWarning: {warning}" for warning in warnings)


def _count_types(file: FilePlan) -> str:
    if not file.types:
        return "chosen from the weights"
    counts = Counter(file.types.values()).most_common()
    moved = f"; then {1 - file.ratio[0]:.0%} of the int4 weights go to int8" if file.ratio else ""
    total = f"; {file.tensor_count} tensors in all" if file.tensor_count else ""
    return ", ".join(f"{count} {name}" for name, count in counts) + moved + total


def _download_bytes(model: Model) -> int:
    headers = model.pending_headers  # a pickled file has none
    if None in headers:
        return 2 * model.source.decoder.parameters
    return sum(tensor.nbytes for header in headers if header for tensor in header.values())
