"""This benchmark finds the share of computed neurons at which PowerInfer stops being faster.

QUANTKILN_POWERINFER=BUILD python -m benchmarks.sparse_speed FAMILIES

The model is four blocks of Llama 2 7B's shape. Its weights and predictors are random.
"""

import math
import re
import shutil
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import NormalDist, fmean, median

import torch

from benchmarks.decoding import vendors_loop
from benchmarks.running import WORK, build, print_table, run
from converters.powerinfer.library import BUILD_HINT, library_path
from converters.threads import default_threads
from fixtures.layouts import published_outline, random_checkpoint

BLOCKS, HIDDEN, NEURONS, RANK = 4, 4096, 11008, 1024
SHARES = (0.1, 0.2, 0.35)
ROUNDS, TOKENS = 7, 48
LITTLE_TEXT = {"samples": 1, "context": 64}


def write_predictors(folder: Path, share: float) -> Path:
    """Write random predictors that pick about this share of the neurons for any input.

    For hidden values h, a score is normal with the mean shift · Σh and the deviation ‖h‖. After the
    ReLU, Σh / ‖h‖ is close to √(rank / π).
    """
    shift = NormalDist().inv_cdf(share) * math.sqrt(math.pi / RANK)
    folder.mkdir(parents=True)
    for index in range(BLOCKS):
        fc1, fc2 = torch.randn(RANK, HIDDEN), torch.randn(NEURONS, RANK) + shift
        state = {"fc1.weight": fc1 / HIDDEN**0.5, "fc2.weight": fc2 / RANK**0.5}
        torch.save(state, folder / f"model_{index}.pt")
    return folder


def engine_speed(program: Path, path: Path) -> float:
    flags = ("-p", "The", "-n", TOKENS, "-c", 128, "-t", default_threads(), "--ignore-eos")
    log = run(program, "-m", path, *flags, "--log-disable").log
    return float(re.findall(r"([\d.]+) tokens per second", log)[-1])


def main(families: Path) -> None:
    program = (library_path() or sys.exit(BUILD_HINT)).parent / "bin" / "main"
    work = (WORK / "sparse-speed").absolute()
    shutil.rmtree(work, ignore_errors=True)
    source, published = work / "source", families / "llama2"

    def built(name: str, target: dict[str, str], *flags: str) -> tuple[Path, dict]:
        recipe = {"source": str(source), "targets": {"t": target | {"method": "rtn"}}}
        recipe |= {"calibration": LITTLE_TEXT, "validation": LITTLE_TEXT}
        record = build(work / name, recipe, *flags)[0]["t"]
        return work / name / record["path"], record

    # The engine's dense graph has SiLU, which is as fast as ReLU.
    random_checkpoint(source, published, num_hidden_layers=BLOCKS)
    dense, _ = built("dense", {"format": "gguf", "type": "Q4_0"}, "--no-validate")
    onnx, _ = built("onnx", {"format": "onnx", "type": "int4"}, "--no-validate")
    timers: dict[str, Callable[[], float]] = {
        "Dense Q4_0, on PowerInfer": partial(engine_speed, program, dense),
        "Dense int4, on onnxruntime-genai": partial(vendors_loop(onnx, 128)[1], [1], TOKENS),
    }
    published_outline(source, published, {"num_hidden_layers": BLOCKS, "hidden_act": "relu"})
    torch.manual_seed(0)
    for share in SHARES:
        predictors = str(write_predictors(work / f"predictors-{share}", share))
        target = {"format": "powerinfer", "type": "Q4_0", "predictors": predictors}
        path, record = built(f"sparse-{share}", target)
        computed = 1 - fmean(block["predicted_sparsity"] for block in record["sparsity"])
        timers[f"Sparse Q4_0, {computed:.0%} computed"] = partial(engine_speed, program, path)

    rounds = [[timer() for timer in timers.values()] for _ in range(ROUNDS)]
    rows = [
        (name, *(f"{median(each[index] / each[peer] for each in rounds):.2f}" for peer in (0, 1)))
        for index, name in enumerate(timers)
    ]
    print_table(("File", "Speed to dense PowerInfer", "Speed to dense ONNX"), rows)


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
