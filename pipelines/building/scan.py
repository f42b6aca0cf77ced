"""This module reads every weight once, to hash the values and to refuse those out of range."""

import math
from functools import partial

import torch

from converters.checkpoint.source import Source
from converters.errors import InputError, collect_errors
from pipelines.inputs.device import fits_on_gpu
from pipelines.inputs.model import Model
from pipelines.planning.plan import Plan
from pipelines.progress import say, step
from pipelines.quantizing.model import FloatModel
from pipelines.store.cache import cached_json
from pipelines.store.cached_tensors import tensor_hash
from pipelines.store.hashes import digest
from quantizers.qtypes.lattice import LATTICE, on_lattice

FLOAT16_MAX = torch.finfo(torch.float16).max
OFF_THE_LATTICE = (
    "the source's weights lie on a 4-bit lattice, which this type does not keep. Q4_0, or "
    "symmetric int4 in groups of 32, loses nothing of them, and a size chooses that."
)
Scan = tuple[str, dict[str, float], list[str]]


def float_model(model: Model) -> FloatModel:
    """Return the model as the stages take it, identified by the values of its weights."""
    decoder, device = model.source.decoder, model.device
    weights_hash, _, lattice = _scan(model)
    fits = partial(fits_on_gpu, device, decoder)
    weight = model.source.weight
    return FloatModel(
        decoder, weight, weights_hash, device, model.dtype, model.cache, fits, frozenset(lattice)
    )


def check_values(plan: Plan) -> None:
    """Refuse weights that are not finite, or that one of the targets cannot hold."""
    source = plan.model.source
    _, max_abs, lattice = _scan(plan.model)
    # Quantization would turn a NaN into an ordinary code, and the file would look sound.
    if bad := [name for name, value in max_abs.items() if not math.isfinite(value)]:
        raise InputError(
            f"{source.name}: {_checkpoint_name(source, bad)} has values that are not finite. The "
            "checkpoint is damaged: download it again, or take an earlier save."
        )
    with collect_errors() as defer_error:
        for job in plan.jobs:
            with defer_error():
                if job.extra_inputs:
                    job.converter.check_extra_inputs(job.extra_inputs, source.decoder)
                # Quantized types keep their scales in float16, and engines dequantize to it.
                in_float16 = job.file.in_float16
                names = source.decoder.matrices() if in_float16 is None else in_float16
                if bad := [name for name in names if max_abs[name] > FLOAT16_MAX]:
                    raise InputError(
                        f"targets.{job.name}: {_checkpoint_name(source, bad)} has a value of "
                        f"{max_abs[bad[0]]:.3g}, which overflows float16. Choose GGUF's bf16 or "
                        "f32, or check the checkpoint."
                    )
    for job in plan.jobs:
        qtypes = filter(None, map(job.file.qtypes.get, lattice))
        if any(qtype != LATTICE and qtype.bits < 6 for qtype in qtypes):
            say(f"Warning: {job.name}: {OFF_THE_LATTICE}")


def _scan(model: Model) -> Scan:
    """Return a hash of the weights, each tensor's largest magnitude, and those on a 4-bit lattice.

    The scan runs again after a change to the code that reads, decodes or merges weights. If the
    values come out the same, so does the hash, and the cached quantizations stay valid.
    """
    decoder = model.source.decoder

    def compute() -> Scan:
        hashes, max_abs, lattice = {}, {}, dict.fromkeys(decoder.matrices(), True)
        with step("Checking the weights", len(decoder.shapes())) as tick:
            for name in decoder.shapes():
                extremes: list[torch.Tensor] = []
                for slice_name in decoder.slices_of(name):
                    weight = model.source.weight(slice_name)
                    hashes[slice_name] = tensor_hash(weight)
                    extremes += weight.aminmax()
                    lattice[name] = lattice.get(name, False) and on_lattice(weight)
                max_abs[name] = float(torch.stack(extremes).abs().max())
                tick()
        return digest(model.fingerprint, hashes), max_abs, list(filter(lattice.get, lattice))

    return tuple(cached_json(model.cache, "checks", model.fingerprint, compute))


def _checkpoint_name(source: Source, names: list[str]) -> str:
    """Name the first tensor as the checkpoint does, and count the others."""
    index, _, role = names[0].rpartition(".")
    pattern = next(name for name, roles in source.family.tensors.items() if role in roles)
    return pattern.format(index, "*") + (f" (and {len(names) - 1} more)" if names[1:] else "")
