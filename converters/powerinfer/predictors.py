"""Making a PowerInfer target: each block's predictor and firing counts, and then the files."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from converters.converter import Export, Part
from converters.powerinfer import PowerInferTarget
from converters.powerinfer.chance import chance_warnings
from converters.powerinfer.plan import predictor_qtype
from converters.powerinfer.published import Published, read_published
from converters.powerinfer.writer import SparseWriter, write_counts
from quantizers.model.forward import Allocate, block_weights, embed_in_batches, load_block
from quantizers.model.params import Params
from quantizers.qtypes.packing import flattened, unflattened
from quantizers.qtypes.qtype import Stored, as_values
from quantizers.sparse import predictors
from quantizers.sparse.feed_forward import PREDICTOR_ROLES, run_dense, run_sparse

Found = Mapping[str, Tensor]  # a block's predictor, flattened, its `rank`, `firings` and SHARES
SHARES = ("predicted_sparsity", "recall")


def possible_ranks(hidden: int, target: PowerInferTarget) -> list[int]:
    rank = target.predictor_rank
    return [rank] if rank else predictors.usual_ranks(hidden)


def write_sparse(export: Export[PowerInferTarget]) -> dict[str, Any]:
    source, target, given = export.source, export.target, export.companion
    published = read_published(given.folder, source.decoder) if given else None
    found = export.resumed(len(source.decoder.blocks), partial(_blocks, export, published))

    def tensor(name: str) -> Stored:
        index, _, part = name.rpartition(".")
        if part in PREDICTOR_ROLES:
            return _predictor(found[int(index)], target)[part]
        return export.tensors(name)

    ranks, threshold = [int(each["rank"]) for each in found], _threshold(published)
    writer = SparseWriter(source, target.type, export.qtypes, ranks, threshold)
    with export.step(f"Writing {export.name}", None):
        writer.write(export.path, tensor)
        write_counts(export.folder, [each["firings"] for each in found])
    origin = {"path": given and given.path, "revision": given and given.revision}
    about = origin | {"ranks": ranks, "threshold": threshold}
    shares = [{key: float(each[key]) for key in SHARES} for each in found]
    warnings = chance_warnings(shares, "calibration")
    return {"tensors": writer.types, "predictors": about, "warnings": warnings}


def _blocks(
    export: Export[PowerInferTarget],
    published: Published | None,
    allocate: Allocate,
    done: Sequence[Part],
) -> Iterator[tuple[int, Part]]:
    """A predictor sees what it will see in the engine: rounded weights, and skipped neurons."""
    decoder, target, device = export.source.decoder, export.target, export.device
    assert export.sequences

    def weights(dtype: torch.dtype) -> Callable[[str], Tensor]:
        return lambda name: as_values(export.tensors(name), dtype).to(device)

    stream = embed_in_batches(decoder, weights(torch.float32), export.sequences(), allocate)
    title = "Counting the neurons' firings" if published else "Training predictors"
    with export.step(title, len(decoder.blocks)) as tick:
        for index, (attention, mlp) in enumerate(decoder.blocks):
            block = load_block(
                (attention, mlp), block_weights(weights(export.dtype), index), export.dtype
            )
            run_dense(attention, block, stream)
            new = index >= len(done)
            made = _make(block, stream.residual, target, published, index) if new else done[index]
            block |= {p: as_values(t).to(device) for p, t in _predictor(made, target).items()}
            tally = run_sparse(mlp, block, stream, _threshold(published))
            if new:
                shares = {key: torch.tensor(tally.shares()[key]) for key in SHARES}
                yield index, {**made, **shares, "firings": tally.firings}
            del block, made
            tick()


def _make(
    block: Params, stream: Tensor, target: PowerInferTarget, published: Published | None, index: int
) -> Found:
    made: predictors.Predictor
    if published:
        given = {part: published.tensors[f"{index}.{part}"] for part in PREDICTOR_ROLES}
        made = {part: matrix.half() for part, matrix in given.items()}
        if qtype := predictor_qtype(target.type, published.ranks[index]):
            given = {part: t.to(block["gate"].device, torch.float32) for part, t in given.items()}
            made = predictors.quantize_predictor(block.replace(given), stream, qtype)
    else:
        ranks = possible_ranks(stream.shape[-1], target)
        qtype = predictor_qtype(target.type, ranks[0])
        made = predictors.train(block, stream, target.recall, ranks, qtype)
    fc1 = made["fc1"]
    rank = len(fc1 if isinstance(fc1, Tensor) else fc1.codes)
    return flattened(made) | {"rank": torch.tensor(rank)}


def _predictor(found: Found, target: PowerInferTarget) -> dict[str, Stored]:
    qtype = predictor_qtype(target.type, int(found["rank"]))
    return {
        part: unflattened(found, part, qtype) if qtype else found[part] for part in PREDICTOR_ROLES
    }


def _threshold(published: Published | None) -> float:
    return published.threshold if published else 0.0
