"""From a recipe's target to its files: the one place that knows every format's writer."""

import shutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from converters.checkpoint.source import Source
from converters.gguf import plan as gguf_plan
from converters.gguf import writer as gguf_writer
from converters.onnx import plan as onnx_plan
from converters.onnx import writer as onnx_writer
from converters.openvino import plan as openvino_plan
from converters.openvino import reader as openvino_reader
from converters.openvino import writer as openvino_writer
from converters.plan import Plan
from converters.tensors import Stored, Tensors
from pipelines import child
from pipelines.model import Model
from pipelines.progress import step
from pipelines.recipe import GgufTarget, OnnxTarget, OpenVinoTarget, Target
from pipelines.rounding import least_harmed, rounded_tensors
from quantizers.grids import Grid


@dataclass(frozen=True)
class Job:
    name: str
    target: Target
    plan: Plan
    calibration: Callable[[], Tensor] | None  # None where the target needs no text


def plan_target(source: Source, target: Target) -> Plan:
    decoder = source.decoder
    match target:
        case GgufTarget():
            return gguf_plan.plan(source, target.type)
        case OnnxTarget():
            options = (target.group_size, target.symmetric, target.provider)
            return onnx_plan.plan(decoder, target.type, *options)
        case OpenVinoTarget():
            return openvino_plan.plan(
                decoder, target.type, target.group, target.symmetric, target.all_layers
            )


def needs_text(target: Target, text_given: bool) -> bool:
    if isinstance(target, OpenVinoTarget) and target.method == "nncf":
        return target.awq or target.scale_estimation or (text_given and target.ratio < 1)
    return target.quantized and target.method != "rtn"


def artifact_path(target: Target, folder: Path) -> Path:
    return folder / f"model-{target.type}.gguf" if target.format == "gguf" else folder


def write_target(model: Model, job: Job, folder: Path, cache: Path) -> dict[str, Any]:
    """Fill `folder`, and return what the manifest says of its content."""
    source, target = model.source, job.target
    if isinstance(target, OpenVinoTarget):
        return _write_openvino(model, job, target, folder, cache)
    grids = job.plan.grids
    tensors = rounded_tensors(model, target.method, grids, job.calibration, cache)
    with step(f"Writing {job.name}", len(source.tensors)) as tick:
        counted = _counted(tensors, tick)
        if isinstance(target, GgufTarget):
            types = gguf_writer.write(
                artifact_path(target, folder), source, target.type, grids, counted
            )
        else:
            types = onnx_writer.write(folder, source, target.type, target.provider, grids, counted)
    return {"tensors": types}


def _counted(tensors: Tensors, tick: Callable[[], None]) -> Tensors:
    def tensor(name: str) -> Stored:
        tick()
        return tensors(name)

    return tensor


def _write_openvino(
    model: Model, job: Job, target: OpenVinoTarget, folder: Path, cache: Path
) -> dict[str, Any]:
    source, path = model.source, folder / openvino_reader.MODEL_FILE
    by_nncf = target.method == "nncf" and target.quantized
    grids = {} if by_nncf else _mixed_grids(model, job, target, cache)
    tensors = rounded_tensors(model, target.method, grids, job.calibration, cache)
    first_path = folder / "float" / path.name if by_nncf else path
    first_path.parent.mkdir(exist_ok=True)
    with step(f"Writing {job.name}", len(source.tensors)) as tick:
        openvino_writer.write_model(
            first_path, source.decoder, _counted(tensors, tick), target.quantized
        )
        openvino_writer.write_configs(folder, source)
        child.call("converters.openvino.tokenizer:write_tokenizer_models", folder)
    if by_nncf:
        _compress_with_nncf(job, target, first_path, path)
        shutil.rmtree(first_path.parent)

    stored = openvino_reader.matrix_types(path)
    types = {name: stored[name] for name in source.decoder.matrices()}
    shares = openvino_plan.shares(source.decoder, types, target.all_layers)
    return {"tensors": types} | ({"shares": shares} if target.quantized else {})


def _mixed_grids(model: Model, job: Job, target: OpenVinoTarget, cache: Path) -> Mapping[str, Grid]:
    grids = job.plan.grids
    if target.ratio == 1:
        return grids
    narrow = {name: grid for name, grid in grids.items() if grid.bits == 4}
    windows = job.calibration() if job.calibration else None
    kept = least_harmed(model, narrow, target.ratio, windows, cache)
    return {name: grid if name in kept else openvino_plan.BACKUP for name, grid in grids.items()}


def _compress_with_nncf(job: Job, target: OpenVinoTarget, float_path: Path, path: Path) -> None:
    mode = f"{target.type}_{'sym' if target.symmetric else 'asym'}"
    options = {}
    if target.type == "int4":
        options = target.model_dump(include={"ratio", "all_layers", "awq", "scale_estimation"})
        options["group_size"] = target.group or -1
    windows = job.calibration().tolist() if job.calibration else []
    with step(f"Compressing {job.name} with NNCF"):
        child.call(
            "converters.openvino.compress:compress", float_path, path, mode, windows, options
        )
