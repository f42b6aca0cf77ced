"""Measure the time and memory of the shipped recipes' methods on one full-size block.

python -m benchmarks.one_block FAMILIES [RECIPE...]

FAMILIES is as for `full_size`.
"""

import shutil
import sys
import time
from functools import partial
from pathlib import Path

import torch

from benchmarks.running import WORK, conclude, print_table, run
from converters.powerinfer import PowerInferTarget
from fixtures.layouts import FOLDERS, RELU_70B, random_checkpoint
from fixtures.quantizing import quantize_blocks
from fixtures.sources import open_source
from pipelines.planning.jobs import plan_job
from pipelines.recipe.reading import load_recipe
from pipelines.store.scratch import scratch_tensor
from quantizers.kernels.matmul import fast_dtype
from quantizers.model.forward import embed_in_batches
from quantizers.model.params import Params
from quantizers.qtypes.qtype import as_values
from quantizers.sparse import predictors

SOURCE = WORK / "one-block"
TARGETS = {"phi3-int4-awq": "int4-awq", "aquila-q4": "q4_0", "llama3.1-q4": "q4_k_m"}
MAX_BYTES = dict.fromkeys(TARGETS, 8e9) | {"relullama-70b": 16e9}
TARGETS["relullama-70b"] = "q4_0"
# The 70B's whole text would take an hour, and the memory that grows with it is in mapped files.
FEW_SAMPLES = 4


def quantize_block(name: str) -> None:
    """Print the seconds for one block. This runs in a child process, whose memory is watched."""
    _, recipe = load_recipe(name, None, {})
    source, target = open_source(SOURCE, name), recipe.targets[TARGETS[name]]
    sparse = isinstance(target, PowerInferTarget)
    samples = FEW_SAMPLES if sparse else recipe.calibration.samples
    shape = (samples, recipe.calibration.context)
    torch.manual_seed(0)
    sequences = torch.randint(source.tokenizer.size, shape)
    job = plan_job(source, name, target, text_given=True)
    method = job.calibrated_method
    assert method
    decoder, qtypes, allocate = source.decoder, job.file.qtypes, partial(scratch_tensor, SOURCE)
    started = time.monotonic()
    dtype = fast_dtype(sequences.device)
    blocks = quantize_blocks(method, decoder, source.weight, qtypes, sequences, dtype, allocate)
    stored = dict(next(blocks))
    del blocks  # Its buffers would count towards the predictor's memory.
    if isinstance(target, PowerInferTarget):
        block = Params({key[2:]: as_values(stored.pop(key), dtype) for key in list(stored)})
        ranks = predictors.default_ranks(source.decoder.hidden)[-1:]
        states = embed_in_batches(decoder, source.weight, sequences, allocate).residual
        predictors.train(block, states, target.recall, ranks, qtypes["0.gate"])
    print(f"{time.monotonic() - started:.0f}")


def main(families: str, *names: str) -> None:
    rows, goals = [], {}
    for name in names or TARGETS:
        shutil.rmtree(SOURCE, ignore_errors=True)
        folder, changes = (FOLDERS[name], {}) if name in FOLDERS else ("llama2", RELU_70B)
        random_checkpoint(SOURCE, Path(families, folder), **changes | {"num_hidden_layers": 1})
        code = f"from benchmarks.one_block import quantize_block; quantize_block({name!r})"
        result, limit = run(sys.executable, "-c", code), MAX_BYTES[name]
        rows.append((name, result.output.strip(), f"{result.peak_bytes / 1e9:.2f}"))
        goals[f"{name}: under {limit / 1e9:g} GB"] = result.peak_bytes < limit
    shutil.rmtree(SOURCE)
    print_table(("Recipe", "Seconds", "Peak GB"), rows)
    conclude(goals)


if __name__ == "__main__":
    main(*sys.argv[1:])
