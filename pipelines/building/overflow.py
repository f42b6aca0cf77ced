"""Refusing weights that no file, or not this target's, can hold."""

import math
from collections.abc import Mapping

import torch

from converters.checkpoint.source import Source
from converters.errors import InputError
from pipelines.planning.jobs import Job
from quantizers.model.forward import Tick

LARGEST_FLOAT16 = torch.finfo(torch.float16).max


def largest_values(source: Source, tick: Tick) -> dict[str, float]:
    largest, decoder = {}, source.decoder
    for name in decoder.shapes():
        ends = [torch.stack(source.weight(each).aminmax()) for each in decoder.slices_of(name)]
        largest[name] = float(torch.cat(ends).abs().max())
        tick()
    return largest


def check_finite(source: Source, largest: Mapping[str, float]) -> None:
    """Rounding would turn a NaN into an ordinary code, and the file would look sound."""
    if bad := [name for name, value in largest.items() if not math.isfinite(value)]:
        raise InputError(
            f"{source.name}: {_spelled(source, bad)} has values that are not finite. The "
            "checkpoint is damaged: download it again, or take an earlier save."
        )


def check_range(source: Source, job: Job, largest: Mapping[str, float]) -> None:
    """Quantized types keep their scales in float16, and engines expand them to it."""
    names = source.decoder.matrices() if job.file.in_float16 is None else job.file.in_float16
    if bad := [name for name in names if largest[name] > LARGEST_FLOAT16]:
        raise InputError(
            f"targets.{job.name}: {_spelled(source, bad)} has a value of {largest[bad[0]]:.3g}, "
            "which overflows float16. Choose GGUF's bf16 or f32, or check the checkpoint."
        )


def _spelled(source: Source, names: list[str]) -> str:
    """The first as the checkpoint names it."""
    index, _, part = names[0].rpartition(".")
    pattern = next(name for name, parts in source.family.tensors.items() if part in parts)
    return pattern.format(index, "*") + f" (and {len(names) - 1} more)" * (len(names) > 1)
