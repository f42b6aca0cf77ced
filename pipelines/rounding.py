"""Running a method on a model. Results are stored by their grids, so targets can share one."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import takewhile
from pathlib import Path

from torch import Tensor

from converters.tensors import Stored, Tensors
from pipelines.cache import drop_parts, entry, find_part, store_part
from pipelines.cached_tensors import (
    cached_tensors,
    find_tensors,
    flattened,
    store_tensors,
    unflattened,
)
from pipelines.model import Model
from pipelines.progress import say, step
from pipelines.scratch import scratch_tensor
from quantizers import awq, gptq
from quantizers.candidates import search_trials
from quantizers.decoder import first_stream, in_block
from quantizers.grids import Grid
from quantizers.nearest import round_nearest, rtn
from quantizers.statistics import HEAD_HESSIAN

ALGORITHMS = {"gptq": gptq, "awq": awq}


def rounded_tensors(
    model: Model, method: str, grids: Mapping[str, Grid], calibration: Callable[[], Tensor] | None
) -> Tensors:
    """The model's tensors by name: on their grids where they have one, else float."""
    source = model.source
    if calibration is None or not grids:
        return lambda name: (
            rtn(source.weight(name), grids[name]) if name in grids else source.weight(name)
        )

    decoder, windows, algorithm = source.decoder, calibration(), ALGORITHMS[method]
    block_grids = {name: grid for name, grid in grids.items() if in_block(name)}
    inputs = (model.cache_key, method, block_grids, windows)
    with entry(model.cache, "blocks", inputs) as folder:
        stored = _rounded_blocks(model, method, block_grids, windows, folder)

    def round_head() -> dict[str, Tensor]:
        with step(f"Rounding the head by {method}"):
            hessian = stored[HEAD_HESSIAN].to(model.device, copy=True)
            grid = grids[decoder.head]
            return flattened(algorithm.round_head(decoder, model.on_device, grid, hessian))

    if decoder.head in grids:
        stored |= cached_tensors(model.cache, "head", (inputs, grids[decoder.head]), round_head)

    def tensor(name: str) -> Stored:
        if name not in grids:
            return stored[name] if name in stored else source.weight(name)
        if in_block(name) or name == decoder.head:
            return unflattened(stored, name, grids[name])
        # An embedding that is only looked up has no inputs to calibrate on.
        return round_nearest(source.weight(name), grids[name], search_trials(grids[name]))

    return tensor


def _rounded_blocks(
    model: Model, method: str, grids: Mapping[str, Grid], windows: Tensor, folder: Path
) -> dict[str, Tensor]:
    """Each block is stored with the streams that leave it, from which a later build goes on."""
    decoder, algorithm = model.source.decoder, ALGORITHMS[method]
    parts = decoder.blocks + 1  # the last is the head's Hessian
    found = (find_tensors(folder, f"block-{index}") for index in range(parts))
    done = list(filter(None, takewhile(bool, found)))
    if len(done) < parts:
        allocate = partial(scratch_tensor, folder)
        streams = [
            first_stream(decoder, model.on_device, windows, allocate)
            for _ in range(algorithm.STREAMS)
        ]
        del done[_restore(streams, folder, len(done)) :]
        if done:
            say(f"Resuming after block {len(done)} of {decoder.blocks}.")
        how = (streams, model.dtype, allocate, len(done))
        with step(f"Rounding blocks by {method}", parts - len(done)) as tick:
            for result in algorithm.round_blocks(decoder, model.on_device, grids, *how):
                done.append(store_tensors(folder, f"block-{len(done)}", flattened(result)))
                if len(done) < parts:
                    store_part(folder, f"streams-{len(done)}", partial(_save, streams))
                    drop_parts(folder, f"streams-{len(done) - 1}")
                tick()
    drop_parts(folder, "streams-*")
    return {name: tensor for block in done for name, tensor in block.items()}


def _save(streams: Sequence[Tensor], path: Path) -> None:
    """As they lie, since they may be too large to copy."""
    with path.open("wb") as file:
        file.writelines(stream.numpy().data for stream in streams)


def _restore(streams: Sequence[Tensor], folder: Path, latest: int) -> int:
    """Move them on as far as a stored state allows. Returns the block that they then enter."""
    for index in range(latest, 0, -1):
        if path := find_part(folder, f"streams-{index}"):
            with path.open("rb") as file:
                for stream in streams:
                    file.readinto(stream.numpy().data)
            return index
    return 0
