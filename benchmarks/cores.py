"""Time builds beside a busy process, and on one and two Ray workers. It is meant for two cores.

python -m benchmarks.cores TEXTS [busy | ray]
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path
from unittest.mock import patch

from benchmarks.comparison import MODELS, Comparison, Entry, with_config
from benchmarks.running import WORK, build, conclude, print_table
from fixtures import ray_nodes
from pipelines.store.hashes import file_hash

FOLDER = WORK.absolute() / "cores"
BUSY_GOAL, RAY_GOAL = 2.0, 0.7


def first_blocks(texts: Path, model: str, blocks: int) -> str:
    whole = Comparison(MODELS[model], texts, 0, FOLDER)
    return with_config(whole, f"{model}-{blocks}", num_hidden_layers=blocks).source


def cold_build(source: str, target: Entry, *flags: str) -> tuple[float, str]:
    """Return the seconds that a build takes with an empty cache, and its file's hash."""
    output = FOLDER / "build" / "output"
    shutil.rmtree(output.parent, ignore_errors=True)
    recipe = {"source": source, "targets": {"t": {"format": "gguf", **target}}}
    records, result = build(output, recipe, "--no-validate", *flags)
    return result.seconds, file_hash(output / records["t"]["path"])


def beside_a_busy_process(texts: Path) -> dict[str, bool]:
    source, rows, goals = first_blocks(texts, "135M", 4), [], {}
    targets = {method: {"type": "Q4_0", "method": method} for method in ("gptq", "awq", "rtn")}
    targets["gptq, with a size"] = {"size": "6bpw"}
    for name, target in targets.items():
        cold_build(source, target)  # this compiles the kernels
        alone, _ = cold_build(source, target)
        with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy:
            try:
                beside, _ = cold_build(source, target)
            finally:
                busy.kill()
        rows.append((name, f"{alone:.1f}", f"{beside:.1f}", f"{beside / alone:.2f}"))
        goals[f"{name}: at most {BUSY_GOAL} times as long"] = beside <= BUSY_GOAL * alone
    print_table(("Method", "Seconds alone", "Beside a busy process", "Ratio"), rows)
    return goals


def on_ray(texts: Path) -> dict[str, bool]:
    source, builds = first_blocks(texts, "1.7B", 12), []
    for nodes in (1, 2):
        with (
            patch.dict(os.environ, ray_nodes.ENVIRONMENT, OMP_NUM_THREADS="1"),
            ray_nodes.local_cluster(nodes) as (address, _),
        ):
            target = {"type": "Q4_K_M", "effort": "fast"}
            builds.append(cold_build(source, target, "--ray", address))
    (one, one_hash), (two, two_hash) = builds
    print_table(("One worker", "Two", "Ratio"), [(f"{one:.0f}", f"{two:.0f}", f"{two / one:.2f}")])
    return {
        f"two workers: at most {RAY_GOAL} of the time": two <= RAY_GOAL * one,
        "two workers: the same bytes": one_hash == two_hash,
    }


if __name__ == "__main__":
    steps, texts = {"busy": beside_a_busy_process, "ray": on_ray}, Path(sys.argv[1]).absolute()
    conclude({k: met for name in sys.argv[2:] or steps for k, met in steps[name](texts).items()})
