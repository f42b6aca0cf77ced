"""Running a method on a model. Results are stored by their grids, so targets can share one."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from converters.converter import Part
from pipelines.inputs.model import Model
from pipelines.progress import say, step
from pipelines.store.cache import drop_parts, find_part, store_part
from pipelines.store.cached_tensors import cached_tensors, resumed
from quantizers.methods import method_named
from quantizers.methods.method import HEAD_HESSIAN, Calibrated, quantize_blocks
from quantizers.methods.smoothing import is_smoothed
from quantizers.model.forward import embed_in_batches
from quantizers.model.names import in_block
from quantizers.qtypes.packing import flattened, unflattened
from quantizers.qtypes.qtype import QuantType, Stored, Tensors

STATE_SECONDS = 20


def quantized_tensors(
    model: Model,
    name: str,
    qtypes: Mapping[str, QuantType],
    calibration: Callable[[], Tensor] | None,
    smoothing: bool | None = None,
) -> Tensors:
    """The model's tensors, by the method of that `name`: on their grids, or else float."""
    if not (method := method_named(name)) or not qtypes:
        return model.source.weight
    decoder, stored = model.source.decoder, Part()
    smoothed = is_smoothed(method, decoder, qtypes, smoothing)
    calibrated = method.calibrated if smoothed else method.unsmoothed or method.calibrated
    if calibration and calibrated:
        sequences, own = (
            calibration(),
            {key: qtype for key, qtype in qtypes.items() if in_block(key)},
        )
        inputs = (model.cache_key, name, smoothed, own, sequences)
        compute = partial(_quantize_blocks, model, name, calibrated, own, sequences)
        for part in resumed(model.cache, "blocks", inputs, len(decoder.blocks) + 1, compute):
            stored |= part

        def quantize_head() -> Part:
            with step(f"Rounding the head by {name}"):
                hessian = stored[HEAD_HESSIAN].to(model.device, copy=True)
                qtype = qtypes[decoder.head]
                return flattened(calibrated.quantize_head(decoder, model.on_device, qtype, hessian))

        if decoder.head in qtypes:
            stored |= cached_tensors(
                model.cache, "head", (inputs, qtypes[decoder.head]), quantize_head
            )

    def tensor(key: str) -> Stored:
        if key not in qtypes:
            return stored[key] if key in stored else model.source.weight(key)
        if f"{key}:scales" in stored:
            return unflattened(stored, key, qtypes[key])
        # Also an embedding that is only looked up, which has no inputs to calibrate on.
        return method.quantize_matrix(model.source.weight(key), qtypes[key], None)

    return tensor


def _quantize_blocks(
    model: Model,
    name: str,
    method: Calibrated,
    qtypes: Mapping[str, QuantType],
    sequences: Tensor,
    folder: Path,
    done: Sequence[Part],
) -> Iterator[tuple[int, Part]]:
    """Now and then the streams that leave a block are stored, for a later build to go on from."""
    decoder, weights = model.source.decoder, model.on_device
    allocate, blocks = partial(model.room, folder), len(decoder.blocks)
    streams = [
        embed_in_batches(decoder, weights, sequences, allocate) for _ in range(method.streams)
    ]
    tensors = [tensor for state in streams for tensor in state.tensors()]
    if first := _restore(tensors, folder, len(done)):
        say(f"Resuming after block {first} of {blocks}.")
    results = quantize_blocks(
        method, decoder, weights, qtypes, streams, model.dtype, allocate, first
    )
    saved, saved_at = first, time.monotonic()
    with step(f"Rounding blocks by {name}", blocks + 1 - first) as tick:
        for index in range(first, blocks + 1):
            yield index, flattened(next(results))  # unnamed, so that it is freed before the next
            if index < blocks and time.monotonic() - saved_at >= STATE_SECONDS:
                store_part(folder, f"state-{index + 1}", partial(_save, tensors))
                drop_parts(folder, f"state-{saved}")
                saved, saved_at = index + 1, time.monotonic()
            tick()


def _save(streams: Sequence[Tensor], path: Path) -> None:
    """Window by window, since they may be too large to copy."""
    with path.open("wb") as file:
        file.writelines(window.cpu().numpy().data for stream in streams for window in stream)


def _restore(streams: Sequence[Tensor], folder: Path, latest: int) -> int:
    """Move them on as far as a stored state allows. Returns the block that they then enter."""
    for index in range(latest, 0, -1):
        if path := find_part(folder, f"state-{index}"):
            with path.open("rb") as file:
                for window in (window for stream in streams for window in stream):
                    room = torch.empty(window.shape)
                    file.readinto(room.numpy().data)
                    window.copy_(room)
            return index
    return 0
