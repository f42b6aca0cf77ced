"""What a build will make and take, from headers alone, and whether this machine has the room."""

import shutil
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import psutil
from huggingface_hub.constants import HF_HUB_CACHE

from converters.errors import InputError
from pipelines import needs
from pipelines.model import Model
from pipelines.paths import nearest_existing
from pipelines.preflight import Checked
from pipelines.progress import table
from pipelines.sizes import spelled
from pipelines.targets import Job, planned_file

Plan = dict[str, Any]


def planned(checked: Checked) -> Plan:
    model, jobs = checked.model, checked.jobs
    targets = {job.name: planned_target(checked, job) for job in jobs}
    sizes = {name: target["weight_bytes"] for name, target in targets.items()}
    staging = max(needs.staging_disk(checked, job, sizes[job.name]) for job in jobs)
    kept, passing = zip(*(needs.cache_disk(checked, job) for job in jobs), strict=True)
    plan: Plan = {
        "source": model.origin | {"parameters": model.source.decoder.parameters},
        "targets": targets,
        "disk_bytes": {
            "output": sum(sizes.values()) + staging,
            "cache": sum(kept) + max(passing),
            "download": _download_bytes(model),
        },
    }
    return plan | {"warnings": [*checked.warnings, *_lack_of_room(checked, plan)]}


def all_warnings(plan: Plan) -> list[str]:
    targets = plan["targets"].items()
    return plan["warnings"] + [f"{name}: {text}" for name, t in targets for text in t["warnings"]]


def planned_target(checked: Checked, job: Job) -> Plan:
    target, file = job.target, planned_file(checked.model.source, job)
    size, runs = file.most_bytes, checked.scoring_text or target.max_kld
    return {
        "format": target.format,
        "settings": target.model_dump(mode="json"),
        "tensors": file.types,
        "tensor_count": file.tensor_count,
        "weight_bytes": size,
        "least_bytes": file.least_bytes,
        "building_memory_bytes": needs.building_memory(checked, job, size),
        "engine_memory_bytes": needs.engine_memory(checked, job, size) if runs else None,
        "warnings": list(job.plan.warnings),
    }


def _download_bytes(model: Model) -> int:
    places = filter(None, (model.base, model.adapter))
    headers = [header for place in places for header in place.folder.headers.values()]
    if None in headers:
        return 2 * model.source.decoder.parameters
    return sum(tensor.nbytes for header in headers if header for tensor in header.values())


def _lack_of_room(checked: Checked, plan: Plan) -> Iterator[str]:
    """Refuses what cannot fit. Estimates, and what an earlier build may have made, only warn."""
    output, disk, memory = checked.output, plan["disk_bytes"], psutil.virtual_memory().total
    new = (t["least_bytes"] for name, t in plan["targets"].items() if not (output / name).exists())
    places = {
        output: (sum(new), disk["output"], "choose another --output"),
        checked.model.cache: (0, disk["cache"], "choose another --cache"),
        Path(HF_HUB_CACHE): (disk["download"], disk["download"], "set HF_HOME"),
    }
    certain: Counter[int] = Counter()
    likely: Counter[int] = Counter()
    for folder, (least, most, cure) in places.items():
        existing = nearest_existing(folder)
        device, free = existing.stat().st_dev, shutil.disk_usage(existing).free
        certain[device] += least
        likely[device] += most
        lack = f"The disk of {folder} has {spelled(free)} free, and the build"
        if least and certain[device] > free:
            raise InputError(f"{lack} needs {spelled(certain[device])}. Free some, or {cure}.")
        if most and likely[device] > free:
            yield f"{lack} may need {spelled(likely[device])}. Free some, or {cure}."
    cures = {"building": "Lower calibration.samples", "engine": "--no-validate skips its engine"}
    for name, target in plan["targets"].items():
        for stage, cure in cures.items():
            if (wanted := target[f"{stage}_memory_bytes"] or 0) > memory:
                yield f"{name} may take {spelled(wanted)} of memory, of {spelled(memory)}. {cure}."


def plan_text(plan: Plan) -> str:
    source, disk = plan["source"], plan["disk_bytes"]
    adapter = f" with {source['adapter']['path']}" if source["adapter"] else ""
    rows = [("target", "format", "size", "memory to build", "to validate", "types of the matrices")]
    for name, target in plan["targets"].items():
        size = " to ".join(map(spelled, sorted({target["least_bytes"], target["weight_bytes"]})))
        peaks = (target[f"{stage}_memory_bytes"] for stage in ("building", "engine"))
        memory = (f"{peak / 1e9:.1f} GB" if peak else "-" for peak in peaks)
        rows.append((name, target["format"], size, *memory, _types(target)))  # type: ignore[arg-type]
    lines = [
        f"{source['path']}{adapter}: {source['family']}, {source['parameters']:,} parameters\n",
        table(rows, "<<>>><"),
        "\nDisk: " + ", ".join(f"{use} {spelled(size)}" for use, size in disk.items() if size),
        *(f"Warning: {warning}" for warning in all_warnings(plan)),
    ]
    return "\n".join(lines)


def _types(target: Mapping[str, Any]) -> str:
    if not target["tensors"]:
        return "chosen from the weights"
    counts = Counter(target["tensors"].values()).most_common()
    ratio = target["settings"].get("ratio", 1)
    moved = f"; then {1 - ratio:.0%} of the int4 weights go to int8" * (ratio < 1)
    listed = f"; {target['tensor_count']} tensors in all" * bool(target["tensor_count"])
    return ", ".join(f"{count} {kind}" for kind, count in counts) + moved + listed
