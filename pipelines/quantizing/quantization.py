"""This module is the quantization stage: it runs a method over a model, one block at a time.

Results are cached by quantization type and not by target, so targets of any format can share them.
"""

import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from pipelines.progress import say, step
from pipelines.quantizing.model import FloatModel
from pipelines.store.cache import delete_parts, find_part, store_part
from pipelines.store.cached_tensors import Part, cached_parts, cached_tensors
from quantizers.methods import method_named
from quantizers.methods.method import HEAD_HESSIAN, Calibrated, quantize_blocks
from quantizers.model.forward import embed_in_batches
from quantizers.model.names import in_block
from quantizers.qtypes.packing import flattened, unflattened
from quantizers.qtypes.qtype import QuantType, Stored, Tensors

STATE_SECONDS = 20  # between saves of the residual streams


@dataclass(frozen=True)
class QuantConfig:
    """This is all that the quantization stage knows of a target."""

    method: str
    qtypes: Mapping[str, QuantType]  # the other tensors stay float
    smoothed: bool


def quantize(model: FloatModel, config: QuantConfig, sequences: Tensor | None) -> Tensors:
    """Quantize the model, and return a function that reads one tensor of the result at a time."""
    method, qtypes = method_named(config.method), config.qtypes
    if not method or not qtypes:
        return model.weight
    calibrated = method.calibrated if config.smoothed else method.unsmoothed or method.calibrated
    stored = Part()
    if calibrated and sequences is not None:
        stored = _quantize_calibrated(model, config, calibrated, sequences)

    def read_tensor(name: str) -> Stored:
        if name not in qtypes:
            return stored[name] if name in stored else model.weight(name)
        if f"{name}:scales" in stored:
            return unflattened(stored, name, qtypes[name])
        # The method is not calibrated, or this is an untied embedding, which has no inputs.
        return method.quantize_matrix(model.weight(name), qtypes[name], None)

    return read_tensor


def _quantize_calibrated(
    model: FloatModel, config: QuantConfig, method: Calibrated, sequences: Tensor
) -> Part:
    """Quantize the blocks and then the head. Return their tensors, mapped from the cache.

    The head is cached apart, so targets that differ only in its type share the blocks.
    """
    decoder, weights, dtype = model.decoder, model.on_device, model.dtype
    qtypes = {name: qtype for name, qtype in config.qtypes.items() if in_block(name)}
    blocks = len(decoder.blocks)

    def run_blocks(folder: Path, done: Sequence[Part]) -> Iterator[tuple[int, Part]]:
        """Yield each block, and last the Hessian of the head's inputs."""
        allocate = partial(model.allocate, folder)
        embed = partial(embed_in_batches, decoder, weights, sequences, allocate)
        states = [embed() for _ in range(method.streams)]
        streams = [tensor for state in states for tensor in state.tensors()]
        if first := _restore_streams(streams, folder, len(done)):
            say(f"Resuming after block {first} of {blocks}.")
        results = quantize_blocks(method, decoder, weights, qtypes, states, dtype, allocate, first)
        saved, saved_at = first, time.monotonic()
        with step(f"Quantizing blocks with {config.method}", blocks + 1 - first) as tick:
            for index in range(first, blocks + 1):
                # No variable holds the block, so that it is freed before the next is computed.
                yield index, flattened(next(results))
                # A stopped build resumes from the last streams that were saved.
                if index < blocks and time.monotonic() - saved_at >= STATE_SECONDS:
                    store_part(folder, f"state-{index + 1}", partial(_save_streams, streams))
                    delete_parts(folder, f"state-{saved}")
                    saved, saved_at = index + 1, time.monotonic()
                tick()

    def run_head(qtype: QuantType) -> Part:
        with step(f"Quantizing the head with {config.method}"):
            hessian = stored[HEAD_HESSIAN].to(model.device, copy=True)
            return flattened(method.quantize_head(decoder, weights, qtype, hessian))

    inputs = (model.cache_key, config.method, config.smoothed, qtypes, sequences)
    parts = cached_parts(model.cache, "blocks", inputs, blocks + 1, run_blocks)
    stored = {name: tensor for part in parts for name, tensor in part.items()}
    if head := config.qtypes.get(decoder.head):
        stored |= cached_tensors(model.cache, "head", (inputs, head), partial(run_head, head))
    return stored


def _save_streams(streams: Sequence[Tensor], path: Path) -> None:
    """Write one sequence at a time, because a whole stream may be too large to copy."""
    with path.open("wb") as file:
        file.writelines(sequence.cpu().numpy().data for stream in streams for sequence in stream)


def _restore_streams(streams: Sequence[Tensor], folder: Path, latest: int) -> int:
    """Load the latest saved streams in place, and return the index of the block that they enter."""
    for index in range(latest, 0, -1):
        if path := find_part(folder, f"state-{index}"):
            with path.open("rb") as file:
                for sequence in (sequence for stream in streams for sequence in stream):
                    buffer = torch.empty(sequence.shape)
                    file.readinto(buffer.numpy().data)
                    sequence.copy_(buffer)
            return index
    return 0
