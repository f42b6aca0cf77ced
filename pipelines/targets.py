"""What each format would make of a recipe's target, known before any weight is read."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from converters.checkpoint.source import Source
from converters.errors import InputError
from converters.gguf import ladder as gguf_ladder
from converters.gguf import plan as gguf_plan
from converters.gguf import writer as gguf_writer
from converters.onnx import ladder as onnx_ladder
from converters.onnx import plan as onnx_plan
from converters.openvino import ladder as openvino_ladder
from converters.openvino import plan as openvino_plan
from converters.plan import Ladder, Plan, type_names
from converters.powerinfer import plan as powerinfer_plan
from converters.powerinfer import writer as powerinfer_writer
from pipelines.predictor_files import Imported
from pipelines.recipe import (
    DEFAULT_GROUP,
    GgufTarget,
    OnnxTarget,
    OpenVinoTarget,
    PowerInferTarget,
    Target,
)
from pipelines.sizes import rounded_up, size_bytes
from pipelines.sparse import possible_ranks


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
        return gguf_plan.plan(source, target.type or "f16", target.long_context)
    if isinstance(target, PowerInferTarget):
        if (target.predictor_rank or 0) > decoder.hidden:
            raise InputError(f"predictor_rank is over the hidden size, {decoder.hidden}. Lower it.")
        return powerinfer_plan.plan(source, target.type)
    kind, symmetric = target.type or "fp16", target.symmetric is not False
    if isinstance(target, OnnxTarget):
        group = target.group_size or DEFAULT_GROUP
        return onnx_plan.plan(decoder, kind, group, symmetric, target.provider, target.long_context)
    options = (target.all_layers, target.device, target.long_context)
    return openvino_plan.plan(decoder, kind, target.group, symmetric, *options)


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
            ladder = openvino_ladder.ladder(
                decoder, target.group_size, target.symmetric, target.device
            )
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
    extremes = [(rank,) * blocks for rank in sorted({possible[0], possible[-1]})]
    for ranks in [published.ranks] if published else extremes:
        types = powerinfer_writer.matrix_types(source, target.type, job.plan.grids, ranks)
        sizes.append(powerinfer_writer.file_bytes(source, target.type, types, ranks))
    return PlannedFile(types, sizes[0], sizes[-1], len(powerinfer_plan.file_tensors(blocks)))


def needs_text(target: Target, text_given: bool) -> bool:
    if isinstance(target, OpenVinoTarget) and target.method == "nncf":
        return target.awq or target.scale_estimation or (text_given and target.ratio < 1)
    always = target.type is None or isinstance(target, PowerInferTarget)
    return always or (target.quantized and target.method != "rtn")
