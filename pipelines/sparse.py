"""Making a PowerInfer target: each block's predictor and firing counts, and then the files."""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from converters.powerinfer import writer
from converters.powerinfer.plan import predictor_grid
from converters.powerinfer.published import Published
from converters.tensors import Stored, Tensors
from pipelines.cache import entry, remembered_hash
from pipelines.cached_tensors import find_tensors, flattened, store_tensors, unflattened
from pipelines.model import Model
from pipelines.predictor_files import Imported
from pipelines.progress import step
from pipelines.recipe import PowerInferTarget
from pipelines.scratch import scratch_tensor
from quantizers import predictors
from quantizers.decoder import Block, Decoder, first_stream, load_block
from quantizers.grids import Grid, as_values
from quantizers.sparse import PREDICTOR_PARTS, pass_attention, pass_feed_forward

Found = Mapping[str, Tensor]  # a block's predictor, flattened, and its `rank` and `firings`


def possible_ranks(decoder: Decoder, target: PowerInferTarget) -> list[int]:
    rank = target.predictor_rank
    return [rank] if rank else predictors.usual_ranks(decoder.hidden)


def predictor_inputs(imported: Imported | None, cache: Path) -> object:
    """All that imported predictors add to a result's inputs."""
    if not (published := imported and imported.published):
        return None
    return [remembered_hash(cache, path) for path in published.files], published.threshold


def write_sparse(
    path: Path,
    model: Model,
    target: PowerInferTarget,
    grids: Mapping[str, Grid],
    tensors: Tensors,
    windows: Tensor,
    imported: Imported | None,
) -> dict[str, Any]:
    """Returns what the manifest says of the content."""
    source, published = model.source, imported.published if imported else None
    inputs = (model.cache_key, target, windows, predictor_inputs(imported, model.cache))
    with entry(model.cache, "predictors", inputs) as folder:
        found = _blocks(model, target, tensors, windows, published, folder)

    def tensor(name: str) -> Stored:
        index, _, part = name.rpartition(".")
        if part in PREDICTOR_PARTS:
            return _predictor(found[int(index)], target)[part]
        return tensors(name)

    ranks, threshold = [int(each["rank"]) for each in found], _threshold(published)
    types = writer.matrix_types(source, target.type, grids, ranks)
    with step(f"Writing {path.parent.name}"):
        writer.write(path, source, target.type, types, ranks, threshold, tensor)
        writer.write_counts(path.parent, [each["firings"] for each in found])
    origin = {"path": imported and imported.path, "revision": imported and imported.revision}
    return {"tensors": types, "predictors": origin | {"ranks": ranks, "threshold": threshold}}


def _blocks(
    model: Model,
    target: PowerInferTarget,
    tensors: Tensors,
    windows: Tensor,
    published: Published | None,
    folder: Path,
) -> list[Found]:
    """A predictor sees what it will see in the engine: rounded weights, and skipped neurons."""
    decoder = model.source.decoder
    found = [find_tensors(folder, f"block-{index}") or {} for index in range(decoder.blocks)]
    if all(found):
        return list(found)

    def weights(dtype: torch.dtype) -> Callable[[str], Tensor]:
        return lambda name: as_values(tensors(name), dtype).to(model.device)

    stream = first_stream(decoder, weights(torch.float32), windows, partial(scratch_tensor, folder))
    title = "Counting the neurons' firings" if published else "Training predictors"
    with step(title, decoder.blocks) as tick:
        for index, stored in enumerate(found):
            block = load_block(decoder, weights(model.dtype), index, model.dtype)
            pass_attention(decoder, block, stream)
            made = stored or _make(decoder, block, stream, target, published, index)
            block |= {p: as_values(t).to(model.device) for p, t in _predictor(made, target).items()}
            tally = pass_feed_forward(decoder, block, stream, _threshold(published))
            if not stored:
                result = {**made, "firings": tally.firings}
                found[index] = store_tensors(folder, f"block-{index}", result)
            del block, made
            tick()
    return list(found)


def _make(
    decoder: Decoder,
    block: Block,
    stream: Tensor,
    target: PowerInferTarget,
    published: Published | None,
    index: int,
) -> Found:
    made: predictors.Predictor
    if published:
        given = {part: published.tensors[f"{index}.{part}"] for part in PREDICTOR_PARTS}
        made = {part: matrix.half() for part, matrix in given.items()}
        if grid := predictor_grid(target.type, published.ranks[index]):
            given = {part: t.to(block["gate"].device, torch.float32) for part, t in given.items()}
            made = predictors.round_predictor(block | given, stream, grid)
    else:
        ranks = possible_ranks(decoder, target)
        grid = predictor_grid(target.type, ranks[0])
        made = predictors.train(block, stream, target.recall, ranks, grid)
    fc1 = made["fc1"]
    rank = len(fc1 if isinstance(fc1, Tensor) else fc1.codes)
    return flattened(made) | {"rank": torch.tensor(rank)}


def _predictor(found: Found, target: PowerInferTarget) -> dict[str, Stored]:
    grid = predictor_grid(target.type, int(found["rank"]))
    return {
        part: unflattened(found, part, grid) if grid else found[part] for part in PREDICTOR_PARTS
    }


def _threshold(published: Published | None) -> float:
    return published.threshold if published else 0.0
