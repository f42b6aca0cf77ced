"""From a recipe's target to its files: the one place that knows every format's writer.

ONNX's and OpenVINO's libraries are imported only to write, so that a refusal comes sooner.
"""

import shutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from converters.checkpoint.source import Source
from converters.errors import InputError
from converters.gguf import ladder as gguf_ladder
from converters.gguf import plan as gguf_plan
from converters.gguf import writer as gguf_writer
from converters.gguf.modelfile import MODELFILE, modelfile
from converters.onnx import ladder as onnx_ladder
from converters.onnx import plan as onnx_plan
from converters.openvino import ladder as openvino_ladder
from converters.openvino import plan as openvino_plan
from converters.plan import Ladder, Plan, type_names
from converters.powerinfer import plan as powerinfer_plan
from converters.powerinfer import writer as powerinfer_writer
from converters.tensors import Stored, Tensors
from pipelines import child
from pipelines.mixing import best_mixes, harm_estimate, least_harmed
from pipelines.model import Model
from pipelines.predictor_files import Imported
from pipelines.progress import step
from pipelines.recipe import (
    DEFAULT_GROUP,
    GgufTarget,
    OnnxTarget,
    OpenVinoTarget,
    PowerInferTarget,
    Target,
)
from pipelines.rounding import rounded_tensors
from pipelines.sizes import rounded_up, size_bytes
from pipelines.sparse import possible_ranks, write_sparse
from quantizers.grids import Grid


@dataclass(frozen=True)
class Job:
    name: str
    target: Target
    plan: Plan
    ladder: Ladder | None  # None where the target has a type
    calibration: Callable[[], Tensor] | None  # None where the target needs no text
    predictors: Imported | None = None


@dataclass(frozen=True)
class PlannedFile:
    types: dict[str, str] | None  # of each matrix, before any ratio
    least_bytes: int
    most_bytes: int
    tensor_count: int | None = None  # where the format lists its tensors


def plan_target(source: Source, target: Target) -> Plan:
    """A target with no type is planned as float16: its grids depend on the weights."""
    decoder = source.decoder
    if isinstance(target, GgufTarget):
        return gguf_plan.plan(source, target.type or "f16")
    if isinstance(target, PowerInferTarget):
        if (target.predictor_rank or 0) > decoder.hidden:
            raise InputError(f"predictor_rank is over the hidden size, {decoder.hidden}. Lower it.")
        return powerinfer_plan.plan(source, target.type)
    kind, symmetric = target.type or "fp16", target.symmetric is not False
    if isinstance(target, OnnxTarget):
        group = target.group_size or DEFAULT_GROUP
        return onnx_plan.plan(decoder, kind, group, symmetric, target.provider)
    return openvino_plan.plan(decoder, kind, target.group, symmetric, target.all_layers)


def target_ladder(source: Source, name: str, target: Target) -> Ladder | None:
    """Refuses a size that cannot be met."""
    if target.type or isinstance(target, PowerInferTarget):
        return None
    decoder = source.decoder
    match target:
        case GgufTarget():
            ladder = gguf_ladder.ladder(source)
        case OnnxTarget():
            options = (target.group_size, target.symmetric, target.provider)
            ladder = onnx_ladder.ladder(decoder, *options)
        case OpenVinoTarget():
            ladder = openvino_ladder.ladder(decoder, target.group_size, target.symmetric)
    if target.size and (most := size_bytes(target.size, decoder.parameters)) < ladder.least_bytes:
        raise InputError(
            f"targets.{name}.size: {source.name} does not fit in {most:,} bytes. "
            f"The smallest possible size is {rounded_up(ladder.least_bytes, decoder.parameters)}."
        )
    return ladder


def planned_file(source: Source, job: Job) -> PlannedFile:
    decoder, target, grids = source.decoder, job.target, job.plan.grids
    if job.ladder and target.size:
        size = min(size_bytes(target.size, decoder.parameters), job.ladder.most_bytes)
        return PlannedFile(None, size, size)
    if job.ladder:
        return PlannedFile(None, job.ladder.least_bytes, job.ladder.most_bytes)
    assert target.type
    if isinstance(target, PowerInferTarget):
        return _planned_sparse(source, job, target)
    if isinstance(target, GgufTarget):
        types = gguf_writer.matrix_types(decoder, target.type, grids)
        size = gguf_ladder.file_bytes(source, types)
        return PlannedFile(types, size, size, gguf_writer.tensor_count(source))
    types = type_names(decoder, target.type, grids)
    if isinstance(target, OnnxTarget):
        size = onnx_ladder.file_bytes(decoder, target.type, target.provider, grids)
        return PlannedFile(types, size, size)
    backup = {name: openvino_plan.BACKUP if g.bits == 4 else g for name, g in grids.items()}
    narrow, wide = (openvino_ladder.file_bytes(decoder, each) for each in (grids, backup))
    size = round(target.ratio * narrow + (1 - target.ratio) * wide)
    return PlannedFile(types, size, size)


def _planned_sparse(source: Source, job: Job, target: PowerInferTarget) -> PlannedFile:
    """Ranks that are still to be chosen, or downloaded, give a range."""
    blocks, published = source.decoder.blocks, job.predictors and job.predictors.published
    possible, sizes = possible_ranks(source.decoder, target), []
    for rank in (possible[0], possible[-1]):
        ranks = published.ranks if published else (rank,) * blocks
        types = powerinfer_writer.matrix_types(source, target.type, job.plan.grids, ranks)
        sizes.append(powerinfer_writer.file_bytes(source, target.type, types, ranks))
    return PlannedFile(types, sizes[0], sizes[1], len(powerinfer_plan.file_tensors(blocks)))


def needs_text(target: Target, text_given: bool) -> bool:
    if isinstance(target, OpenVinoTarget) and target.method == "nncf":
        return target.awq or target.scale_estimation or (text_given and target.ratio < 1)
    always = target.type is None or isinstance(target, PowerInferTarget)
    return always or (target.quantized and target.method != "rtn")


def artifact_path(target: Target, folder: Path) -> Path:
    suffix = {"gguf": ".gguf", "powerinfer": powerinfer_plan.SUFFIX}.get(target.format)
    return folder / f"model-{target.type or 'mixed'}{suffix}" if suffix else folder


def write_target(
    model: Model, job: Job, grids: Mapping[str, Grid], folder: Path, cache: Path
) -> dict[str, Any]:
    """Fill `folder`, and return what the manifest says of its content."""
    source, target = model.source, job.target
    calibration = None if target.method == "rtn" else job.calibration
    tensors = rounded_tensors(model, target.method, grids, calibration, cache)
    if isinstance(target, OpenVinoTarget):
        return _write_openvino(source, job, target, tensors, folder)
    if isinstance(target, PowerInferTarget):
        assert job.calibration
        path, windows = artifact_path(target, folder), job.calibration()
        return write_sparse(path, model, target, grids, tensors, windows, job.predictors)
    with step(f"Writing {job.name}", len(source.tensors)) as tick:
        counted = _counted(tensors, tick)
        if isinstance(target, GgufTarget):
            preset = target.type or gguf_ladder.nearest_preset(source.decoder, grids)
            path = artifact_path(target, folder)
            types = gguf_writer.write(path, source, preset, grids, counted)
            (folder / MODELFILE).write_bytes(modelfile(path.name, source.tokenizer).encode())
            return {"tensors": types, "preset": preset}
        from converters.onnx import writer as onnx_writer

        kind = target.type or "fp16"
        types = onnx_writer.write(folder, source, kind, target.provider, grids, counted)
    return {"tensors": types}


def chosen_grids(model: Model, job: Job, cache: Path) -> Mapping[str, Grid]:
    """For a target with a type or a size."""
    target, grids = job.target, job.plan.grids
    if not _is_mixed(target):
        return {} if target.method == "nncf" else grids
    harm = harm_estimate(model, target.method, job.calibration, cache)
    if job.ladder and target.size:
        budget = size_bytes(target.size, model.source.decoder.parameters)
        return best_mixes(job.ladder, harm)(budget).grids
    assert isinstance(target, OpenVinoTarget)
    narrow = {name: grid for name, grid in grids.items() if grid.bits == 4}
    kept = least_harmed(model, narrow, target.ratio, harm)
    return {name: grid if name in kept else openvino_plan.BACKUP for name, grid in grids.items()}


def prepare_statistics(model: Model, job: Job, cache: Path) -> None:
    """Put in the cache what this target has in common with others."""
    if job.calibration:
        job.calibration()
        if _is_mixed(job.target):
            harm_estimate(model, job.target.method, job.calibration, cache)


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
    with step(f"Compressing {job.name} with NNCF"):
        child.call(
            "converters.openvino.compress:compress", float_path, path, mode, windows, options
        )
