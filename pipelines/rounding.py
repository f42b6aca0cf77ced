"""Running a method on a model. Results are stored by their grids, so targets can share one."""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

from torch import Tensor

from converters.checkpoint.shards import map_shard
from converters.tensors import Stored, Tensors
from pipelines.cache import cached_folder, cached_tensors, save_tensors
from pipelines.model import Model
from pipelines.progress import step
from pipelines.scratch import scratch_tensor
from quantizers import awq, gptq
from quantizers.candidates import search_trials
from quantizers.decoder import in_block
from quantizers.grids import Grid, Quantized
from quantizers.nearest import round_nearest, rtn
from quantizers.statistics import HEAD_HESSIAN


def rounded_tensors(
    model: Model,
    method: str,
    grids: Mapping[str, Grid],
    calibration: Callable[[], Tensor] | None,
    cache: Path,
) -> Tensors:
    """The model's tensors by name: on their grids where they have one, else float."""
    source = model.source
    if calibration is None or not grids:
        return lambda name: (
            rtn(source.weight(name), grids[name]) if name in grids else source.weight(name)
        )

    decoder, windows = source.decoder, calibration()
    algorithm = awq if method == "awq" else gptq
    block_grids = {name: grid for name, grid in grids.items() if in_block(name)}
    inputs = (model.cache_key, method, block_grids, windows)

    def round_blocks(folder: Path) -> None:
        allocate = partial(scratch_tensor, folder)
        results = algorithm.round_blocks(
            decoder, model.on_device, block_grids, windows, model.dtype, allocate
        )
        with step(f"Rounding blocks by {method}", decoder.blocks + 1) as tick:
            for index, result in enumerate(results):
                save_tensors(folder / f"{index}.safetensors", _flatten(result))
                tick()

    folder = cached_folder(cache, "blocks", inputs, round_blocks)
    stored = {name: tensor for path in folder.iterdir() for name, tensor in map_shard(path).items()}

    def round_head() -> dict[str, Tensor]:
        with step(f"Rounding the head by {method}"):
            hessian = stored[HEAD_HESSIAN].to(model.device, copy=True)
            grid = grids[decoder.head]
            return _flatten(algorithm.round_head(decoder, model.on_device, grid, hessian))

    if decoder.head in grids:
        stored |= cached_tensors(cache, "head", (inputs, grids[decoder.head]), round_head)

    def tensor(name: str) -> Stored:
        if name not in grids:
            return stored[name] if name in stored else source.weight(name)
        fields = {key.split(":")[1]: t for key, t in stored.items() if key.startswith(f"{name}:")}
        if fields:
            return Quantized(grids[name], **fields)
        # An embedding that is only looked up has no inputs to calibrate on.
        return round_nearest(source.weight(name), grids[name], search_trials(grids[name]))

    return tensor


def _flatten(result: Mapping[str, Stored]) -> dict[str, Tensor]:
    flat: dict[str, Tensor] = {}
    for name, value in result.items():
        if isinstance(value, Quantized):
            flat |= {f"{name}:{field}": tensor for field, tensor in value.tensors().items()}
        else:
            flat[name] = value
    return flat
