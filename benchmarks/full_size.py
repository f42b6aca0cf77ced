"""Build the shipped recipes on full-size random weights, and check memory, size and tensor count.

python -m benchmarks.full_size FAMILIES [RECIPE...]

FAMILIES holds each model's published config and tokenizer. `rtn` replaces the calibrated methods,
which `one_block` measures.
"""

import shutil
import struct
import sys
from pathlib import Path

from benchmarks.running import WORK, conclude, print_table, quantkiln, target_records
from fixtures.layouts import FOLDERS, random_checkpoint
from pipelines.recipe.reading import load_recipe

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

    rows: list[tuple[object, ...]] = []
    for key, target in targets.items():
        changes = ["validation.samples=1", "validation.context=32"]
        if target.quantized and target.method != "nncf":
            changes.append(f"targets.{key}.method=rtn")
        flags = ("--source", source, "--only", key, *(f"--set={change}" for change in changes))
        result = quantkiln("build", name, *flags, "--output", work / "built", cache=work / "cache")
        print(result.output or result.log, flush=True)
        record = target_records(work / "built")[key]
        count = tensor_count(work / "built" / record["path"]) if target.format == "gguf" else ""
        shutil.rmtree(work / "built")
        peak, limit = result.peak_bytes, 12e9 if target.method == "nncf" else 8e9
        size = f"{record['weight_bytes'] / MIB:.0f}"
        rows.append((name, key, size, count, f"{record['build_seconds']:.0f}", f"{peak / 1e9:.2f}"))
        print(*rows[-1], flush=True)

        goals[f"{name} {key}: generates and passes"] = record["passed"]
        goals[f"{name} {key}: under {limit / 1e9:.0f} GB"] = peak < limit
        if known := KNOWN_BYTES.get((name, key)):
            goals[f"{name} {key}: size within 2%"] = abs(record["weight_bytes"] / known - 1) <= 0.02
        if count:
            goals[f"{name} {key}: {KNOWN_TENSORS[name]} tensors"] = count == KNOWN_TENSORS[name]
    shutil.rmtree(work)
    return rows


def main(families: str, *names: str) -> None:
    goals: dict[str, bool] = {}
    rows = [row for name in names or FOLDERS for row in measure(name, Path(families), goals)]
    print_table(("Recipe", "Target", "MiB", "Tensors", "Build s", "Peak GB"), rows)
    conclude(goals)


if __name__ == "__main__":
    main(*sys.argv[1:])
