"""This module is PowerInfer's own build stage, and writes the files from its results.

The stage gives each block a predictor, and counts how often each neuron fires.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from converters.converter import Export, StageResult
from converters.powerinfer import PowerInferTarget
from converters.powerinfer.imported import read_imported
from converters.powerinfer.plan import predictor_qtype
from converters.powerinfer.writer import SparseWriter, write_counts
from quantizers.kernels.matmul import fast_dtype
from quantizers.model.forward import Allocate, block_weights, embed_in_batches, load_block
from quantizers.model.params import Params
from quantizers.qtypes.packing import flattened, unflattened
from quantizers.qtypes.qtype import Stored, as_values
from quantizers.sparse import predictors
from quantizers.sparse.feed_forward import PREDICTOR_ROLES, run_dense, run_sparse

# A block's result has these, and its flattened predictor, its `rank` and its `firings`.
METRICS = ("predicted_sparsity", "recall")
# A random choice skips firing neurons as often as any others, which gives a ratio of 1.
CHANCE_RATIO = 0.75
# With this share of the neurons computed, the engine gains little or nothing over a dense file,
# depending on the CPU. `benchmarks/sparse_speed.py` measures it.
BREAK_EVEN = 0.35


def possible_ranks(hidden: int, target: PowerInferTarget) -> list[int]:
    rank = target.predictor_rank
    return [rank] if rank else predictors.default_ranks(hidden)


def compute_predictors(
    export: Export[PowerInferTarget], allocate: Allocate, done: Sequence[StageResult]
) -> Iterator[StageResult]:
    """Train or import each block's predictor, and count how often each neuron fires.

    A predictor gets the inputs that it will get in the engine: the earlier blocks are quantized,
    and skip neurons. So the blocks that are `done` are run again, though not trained.
    """
    decoder, target, given = export.source.decoder, export.target, export.extra_inputs
    imported = read_imported(given.folder, decoder) if given else None
    device, dtype = export.device, fast_dtype(export.device)
    assert export.sequences is not None

    def weights(dtype: torch.dtype) -> Callable[[str], Tensor]:
        return lambda name: as_values(export.tensors(name), dtype).to(device)

    state = embed_in_batches(decoder, weights(torch.float32), export.sequences, allocate)
    for index, (attention, mlp) in enumerate(decoder.blocks):
        params = load_block((attention, mlp), block_weights(weights(dtype), index), dtype)
        run_dense(attention, params, state)
        new = index >= len(done)
        matrices = imported.blocks[index] if imported else None
        result = _make_predictor(params, state.residual, target, matrices) if new else done[index]
        params |= {role: as_values(t).to(device) for role, t in _unpack(result, target).items()}
        tally = run_sparse(mlp, params, state, imported.threshold if imported else 0.0)
        if new:
            metrics = {key: torch.tensor(tally.metrics()[key]) for key in METRICS}
            yield {**result, **metrics, "firings": tally.firings}
        del params, result


def _make_predictor(
    params: Params, stream: Tensor, target: PowerInferTarget, given: dict[str, Tensor] | None
) -> StageResult:
    """Train a block's predictor or convert the imported one, and flatten it for the cache."""
    predictor: predictors.Predictor
    if given:
        predictor = {role: matrix.half() for role, matrix in given.items()}
        if qtype := predictor_qtype(target.type, len(given["fc1"])):
            given = {role: t.to(params["gate"].device, torch.float32) for role, t in given.items()}
            predictor = predictors.quantize_predictor(params.replace(given), stream, qtype)
    else:
        ranks = possible_ranks(stream.shape[-1], target)
        qtype = predictor_qtype(target.type, ranks[0])
        predictor = predictors.train(params, stream, target.recall, ranks, qtype)
    fc1 = predictor["fc1"]
    rank = len(fc1 if isinstance(fc1, Tensor) else fc1.codes)
    return flattened(predictor) | {"rank": torch.tensor(rank)}


def _unpack(result: StageResult, target: PowerInferTarget) -> dict[str, Stored]:
    """Return the matrices of a block's predictor."""
    qtype = predictor_qtype(target.type, int(result["rank"]))
    return {r: unflattened(result, r, qtype) if qtype else result[r] for r in PREDICTOR_ROLES}


def write_files(export: Export[PowerInferTarget]) -> dict[str, Any]:
    source, target, given = export.source, export.target, export.extra_inputs
    results = export.stage_results

    def read_tensor(name: str) -> Stored:
        index, _, role = name.rpartition(".")
        if role in PREDICTOR_ROLES:
            return _unpack(results[int(index)], target)[role]
        return export.tensors(name)

    ranks = [int(result["rank"]) for result in results]
    threshold = read_imported(given.folder, source.decoder).threshold if given else 0.0
    writer = SparseWriter(source, target.type, export.qtypes, ranks, threshold)
    writer.write(export.path, read_tensor)
    write_counts(export.folder, [result["firings"] for result in results])
    origin = {"path": given and given.path, "revision": given and given.revision}
    summary = origin | {"ranks": ranks, "threshold": threshold}
    metrics = [{key: float(result[key]) for key in METRICS} for result in results]
    warnings = [*chance_warnings(metrics, "calibration"), *speed_warnings(metrics)]
    return {"tensors": writer.types, "predictors": summary, "warnings": warnings}


def chance_warnings(blocks: Sequence[Mapping[str, float]], text: str) -> list[str]:
    """Warn of the blocks whose predictors do no better than chance on the named text."""
    weak = [
        str(index)
        for index, block in enumerate(blocks)
        if 1 - block["recall"] >= CHANCE_RATIO * block["predicted_sparsity"]
    ]
    if not weak:
        return []
    return [
        f"On the {text} text, the predictors of {len(weak)} of {len(blocks)} blocks "
        f"({', '.join(weak)}) are no better than chance. Train them with more calibration.samples "
        "or a higher predictor_rank, or name predictors that were made for this model."
    ]


def speed_warnings(blocks: Sequence[Mapping[str, float]]) -> list[str]:
    """Warn if so many neurons are left to compute that skipping the others gains little."""
    computed = 1 - fmean(block["predicted_sparsity"] for block in blocks)
    if computed < BREAK_EVEN:
        return []
    return [
        f"The predictors leave {computed:.0%} of the neurons to compute. From about "
        f"{BREAK_EVEN:.0%} on, PowerInfer on a CPU is little or no faster than with a dense "
        "file. Lower recall, or build this model as onnx or openvino."
    ]
