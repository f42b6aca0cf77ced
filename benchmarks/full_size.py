"""The shipped recipes on random weights at the real size: memory, file size and tensor count.

python -m benchmarks.full_size FAMILIES [RECIPE...], FAMILIES holding each model's published config
and tokenizer. Whole models are rounded by rtn (or NNCF); the recipe's own method runs on one block.
"""

import json
import shutil
import struct
import sys
from pathlib import Path

import torch

from benchmarks.running import WORK, conclude, print_table, quantkiln, run
from benchmarks.stand_ins import write_weights
from converters.checkpoint.config import read_config
from converters.checkpoint.source import describe
from pipelines.recipe_file import load_recipe

FOLDERS = {
    "chatglm3-int4": "chatglm3",
    "phi3-int4-awq": "phi3",
    "aquila-q4": "aquila",
    "llama3.1-q4": "llama3",
}
MIB, GIB = 2**20, 2**30
KNOWN_BYTES = {
    ("chatglm3-int4", "int4"): 4e9,
    ("aquila-q4", "f16"): 13916 * MIB,
    ("aquila-q4", "q4_0"): 4015 * MIB,
    ("llama3.1-q4", "f16"): 15 * GIB,
    ("llama3.1-q4", "q4_k_m"): 4.6 * GIB,
}
KNOWN_TENSORS = {"aquila-q4": 291, "llama3.1-q4": 292}
FREE_BYTES = 45e9


def random_checkpoint(folder: Path, published: Path) -> None:
    folder.mkdir(parents=True)
    for path in published.iterdir():
        if not path.name.endswith(".index.json"):
            (folder / path.name).symlink_to(path.resolve())
    config = read_config(folder)
    shapes, dtype = describe(config)[1].shapes(), getattr(torch, config.values["torch_dtype"])
    torch.manual_seed(0)
    # Drawing billions of numbers takes minutes; runs of one pool serve as well.
    pool = (torch.randn(1 << 26) * 0.01).to(dtype)

    def weight(name: str) -> torch.Tensor:
        if name.endswith("_norm"):
            return torch.ones(shapes[name], dtype=dtype)
        rows, *columns = shapes[name]
        width = columns[0] if columns else 1
        runs = pool.unfold(0, width, 1)
        return runs[torch.randint(len(runs), (rows,))].view(shapes[name])

    write_weights(folder, weight, pickled=dtype == torch.float16)


def tensor_count(path: Path) -> int:
    with path.open("rb") as file:
        return struct.unpack("<4sIQ", file.read(16))[2]


def measure(name: str, families: Path, goals: dict[str, bool]) -> list[tuple[object, ...]]:
    work = WORK / "full-size"
    shutil.rmtree(work, ignore_errors=True)
    if shutil.disk_usage(".").free < FREE_BYTES:
        sys.exit(f"This needs {FREE_BYTES / 1e9:.0f} GB of free disk.")
    source, targets = work / "source", load_recipe(name, None, {})[1].targets
    random_checkpoint(source, families / FOLDERS[name])

    rows = []
    for key, target in targets.items():
        calibrated = target.quantized and target.method != "nncf"
        changes = ["validation.samples=1", "validation.context=32"]
        changes += [f"targets.{key}.method=rtn"] * calibrated
        flags = ("--source", source, "--only", key, *(f"--set={change}" for change in changes))
        result = quantkiln("build", name, *flags, "--output", work / "built", cache=work / "cache")
        print(result.output or result.log, flush=True)
        record = json.loads((work / "built" / "manifest.json").read_bytes())["targets"][key]
        count = tensor_count(work / "built" / record["path"]) if target.format == "gguf" else ""
        shutil.rmtree(work / "built")
        block = (
            run(sys.executable, "-m", "benchmarks.one_block", name, source, key)
            if calibrated
            else None
        )
        rows.append(
            (
                *(name, key, f"{record['weight_bytes'] / MIB:.0f}", count),
                *(f"{record['build_seconds']:.0f}", f"{result.peak_bytes / 1e9:.2f}"),
                f"{record['tokens_per_second'] or 0:.1f}",
                f"{block.output.strip()} s, {block.peak_bytes / 1e9:.2f} GB" if block else "",
            )
        )
        print(*rows[-1], flush=True)

        most = 12e9 if target.method == "nncf" else 8e9
        peak = max(result.peak_bytes, block.peak_bytes if block else 0)
        goals[f"{name} {key}: generates and passes"] = record["passed"]
        goals[f"{name} {key}: under {most / 1e9:.0f} GB"] = peak < most
        if known := KNOWN_BYTES.get((name, key)):
            goals[f"{name} {key}: size within 2%"] = abs(record["weight_bytes"] / known - 1) <= 0.02
        if count:
            goals[f"{name} {key}: {KNOWN_TENSORS[name]} tensors"] = count == KNOWN_TENSORS[name]
    shutil.rmtree(work)
    return rows


def main(families: str, *names: str) -> None:
    goals: dict[str, bool] = {}
    rows = [row for name in names or FOLDERS for row in measure(name, Path(families), goals)]
    print_table(
        ("Recipe", "Target", "MiB", "Tensors", "Build s", "Peak GB", "Tokens/s", "One block"), rows
    )
    conclude(goals)


if __name__ == "__main__":
    main(*sys.argv[1:])
