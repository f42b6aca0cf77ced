"""From a recipe's target to its files: the one place that knows every format's writer.

ONNX's and OpenVINO's libraries are imported only to write, so that a refusal comes sooner.
"""

import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from converters.checkpoint.config import read_config
from converters.checkpoint.export import write_json
from converters.checkpoint.model_config import model_config
from converters.checkpoint.source import Source
from converters.context import as_declared
from converters.gguf import ladder as gguf_ladder
from converters.gguf import writer as gguf_writer
from converters.gguf.modelfile import MODELFILE, modelfile
from converters.openvino import plan as openvino_plan
from converters.powerinfer import plan as powerinfer_plan
from converters.tensors import Stored, Tensors
from pipelines import child
from pipelines.artifacts import Artifact
from pipelines.mixing import best_mixes, harm_estimate, least_harmed
from pipelines.model import Model
from pipelines.progress import step
from pipelines.recipe import (
    GgufTarget,
    OnnxTarget,
    OpenVinoTarget,
    PowerInferTarget,
    Target,
)
from pipelines.rounding import rounded_tensors
from pipelines.sizes import size_bytes
from pipelines.sparse import write_sparse
from pipelines.targets import Job
from pipelines.validation.read_back import read_back
from quantizers.grids import Grid


def artifact_path(target: Target, folder: Path) -> Path:
    suffix = {"gguf": ".gguf", "powerinfer": powerinfer_plan.SUFFIX}.get(target.format)
    return folder / f"model-{target.type or 'mixed'}{suffix}" if suffix else folder


def write_target(model: Model, job: Job, grids: Mapping[str, Grid], folder: Path) -> dict[str, Any]:
    """Fill `folder`, and return what the manifest says of its content."""
    source, target = as_declared(model.source, job.plan), job.target
    calibration = None if target.method == "rtn" else job.calibration
    tensors = rounded_tensors(model, target.method, grids, calibration)
    path = artifact_path(target, folder)
    if isinstance(target, PowerInferTarget):
        assert job.calibration
        return write_sparse(path, model, target, grids, tensors, job.calibration(), job.predictors)
    if target.format in ("onnx", "openvino"):
        published = read_config(model.base.folder.path)
        write_json(folder / "config.json", model_config(source, published))
    if target.method == "nncf":  # it does its own rounding
        return _write_dense(source, job, grids, tensors, folder)
    with read_back(Artifact(target.format, path), source, tensors) as watched:
        return _write_dense(source, job, grids, watched, folder)


def _write_dense(
    source: Source, job: Job, grids: Mapping[str, Grid], tensors: Tensors, folder: Path
) -> dict[str, Any]:
    target = job.target
    if isinstance(target, OpenVinoTarget):
        return _write_openvino(source, job, target, tensors, folder)
    with step(f"Writing {job.name}", len(source.tensors)) as tick:
        counted = _counted(tensors, tick)
        if isinstance(target, GgufTarget):
            preset = target.type or gguf_ladder.nearest_preset(source.decoder, grids)
            path = artifact_path(target, folder)
            types = gguf_writer.write(path, source, preset, grids, counted)
            (folder / MODELFILE).write_bytes(modelfile(path.name, source).encode())
            return {"tensors": types, "preset": preset}
        assert isinstance(target, OnnxTarget)
        from converters.onnx import writer as onnx_writer

        kind = target.type or "fp16"
        types = onnx_writer.write(folder, source, kind, target.provider, grids, counted)
    return {"tensors": types}


def chosen_grids(model: Model, job: Job) -> Mapping[str, Grid]:
    """For a target with a type or a size."""
    target, grids = job.target, job.plan.grids
    if not _is_mixed(target):
        return {} if target.method == "nncf" else grids
    harm = harm_estimate(model, target.method, job.calibration)
    if job.ladder and target.size:
        budget = size_bytes(target.size, model.source.decoder.parameters)
        return best_mixes(job.ladder, harm)(budget).grids
    assert isinstance(target, OpenVinoTarget)
    narrow = {name: grid for name, grid in grids.items() if grid.bits == 4}
    kept = least_harmed(model, narrow, target.ratio, harm)
    return {name: grid if name in kept else openvino_plan.BACKUP for name, grid in grids.items()}


def prepare_statistics(model: Model, job: Job) -> None:
    """Put in the cache what this target has in common with others."""
    if job.calibration:
        job.calibration()
        if _is_mixed(job.target):
            harm_estimate(model, job.target.method, job.calibration)


def _is_mixed(target: Target) -> bool:
    """Whether we choose the matrices' types from the weights."""
    by_ratio = isinstance(target, OpenVinoTarget) and target.ratio < 1
    return target.method != "nncf" and (by_ratio or not target.type)


def _counted(tensors: Tensors, tick: Callable[[], None]) -> Tensors:
    def tensor(name: str) -> Stored:
        tick()
        return tensors(name)

    return tensor


def _write_openvino(
    source: Source, job: Job, target: OpenVinoTarget, tensors: Tensors, folder: Path
) -> dict[str, Any]:
    from converters.openvino import reader as openvino_reader
    from converters.openvino import writer as openvino_writer

    path = folder / openvino_reader.MODEL_FILE
    by_nncf = target.method == "nncf" and target.quantized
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
    shares = openvino_plan.shares(source.decoder, types, target.all_layers or not target.type)
    return {"tensors": types} | ({"shares": shares} if target.quantized else {})


def _compress_with_nncf(job: Job, target: OpenVinoTarget, float_path: Path, path: Path) -> None:
    mode = f"{target.type}_{'asym' if target.symmetric is False else 'sym'}"
    options = {}
    if target.type == "int4":
        options = target.model_dump(include={"ratio", "all_layers", "awq", "scale_estimation"})
        options["group_size"] = target.group or -1
    windows = job.calibration().tolist() if job.calibration else []
    smallest = openvino_plan.SMALLEST_GROUP[target.device]
    with step(f"Compressing {job.name} with NNCF"):
        child.call(
            "converters.openvino.compress:compress",
            float_path,
            path,
            mode,
            windows,
            smallest,
            options,
        )
