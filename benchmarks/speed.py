"""Time the ladder of `--to gguf` against llama.cpp, and compare the files' KLDs.

LLAMA_CPP=DIR python -m benchmarks.speed TEXTS MODEL [--samples N] [--blocks N] [--avx2]

DIR should hold programs that were compiled for this CPU, or for AVX2 with `--avx2`.
"""

import argparse
import json
import shutil
import sys
from pathlib import Path

from benchmarks.comparison import (
    MODELS,
    Comparison,
    Entry,
    fastest_float_type,
    llama_cpp_quantizer,
    once,
    with_config,
)
from benchmarks.running import WORK, conclude, print_table, run, target_records, write_recipe
from benchmarks.scoring import text_scores
from converters.gguf import GGUF
from fixtures.layouts import random_checkpoint
from pipelines.recipe.sections import Validation
from pipelines.recipe.target_specs import parse_targets

RANDOM_MODEL = "four-blocks"  # of Llama-3.1-8B's shape, with random weights
PRESETS = (*GGUF.default_sizes, *GGUF.default_types)
BUILDS = {"fast": "gguf:effort=fast", "default": "gguf", "one": "gguf:Q4_K_M"}  # as for --to
TIME_GOALS = {"fast": 0.7, "default": 1.3}  # as ratios to llama.cpp's time for the ladder
FAST_KLD_GOAL = 0.85


def cold_build(setup: Comparison, name: str, module: str) -> Entry:
    """Build with an empty cache and without validation. Return the times, and the files by size."""

    def step(folder: Path) -> Entry:
        calibration = {"samples": setup.samples, "text": str(setup.calibration_text)}
        recipe = {"source": setup.source, "calibration": calibration}
        path = write_recipe(folder, recipe | {"targets": parse_targets([BUILDS[name]])})
        flags = (path, "--no-validate", "--output", folder / "out", "--cache", folder / "cache")
        plan = json.loads(run(sys.executable, "-m", module, "plan", *flags, "--json").output)
        result = run(sys.executable, "-m", module, "build", *flags)
        shutil.rmtree(folder / "cache")
        records = target_records(folder / "out").values()
        return {
            "files": {record["preset"]: str(folder / "out" / record["path"]) for record in records},
            "planned": plan["building_seconds"],
            "seconds": result.seconds,
            "peak_bytes": result.peak_bytes,
            "log": result.log,
        }

    return once(setup, name, step)


def compare_times(ours: dict[str, Entry], their_seconds: float) -> dict[str, bool]:
    rows: list[tuple[str, ...]] = [("llama.cpp", f"{their_seconds:.0f}", "", "", "")]
    goals = {}
    for name, entry in ours.items():
        seconds, peak = entry["seconds"], entry["peak_bytes"] / 1e9
        ratio, planned = seconds / their_seconds, entry["planned"] / seconds
        rows.append((name, f"{seconds:.0f}", f"{ratio:.2f}", f"{planned:.2f}", f"{peak:.1f}"))
        goals[f"{name}: under 6 GB"] = peak < 6
        if limit := TIME_GOALS.get(name):
            goals[f"{name}: at most {limit} of llama.cpp's time"] = ratio <= limit
    print_table(("Build", "Seconds", "To llama.cpp", "Planned to real", "Peak GB"), rows)
    return goals


def compare_klds(
    setup: Comparison, ours: dict[str, Entry], theirs: dict[str, Entry], samples: int
) -> dict[str, bool]:
    """Score each file on its engine as validation does, but without the checks."""
    settings = Validation(samples=samples, text=str(setup.scoring_text))

    def kld(name: str, path: str) -> float:
        entry = {"name": f"{name}-scores", "path": path}
        return float(text_scores(setup, entry, str(samples), settings)["kld"])

    ladders = {name: entry["files"] for name, entry in ours.items() if name in TIME_GOALS}
    rows, goals = [], {}
    for size in GGUF.default_sizes:
        peer = kld(size, theirs[size]["path"])
        klds = {name: kld(f"{name}-{size}", files[size]) for name, files in ladders.items()}
        rows.append((size, f"{peer:.4f}", *(f"{k:.4f} ({k / peer:.2f})" for k in klds.values())))
        if "fast" in klds:
            goal = f"fast: at most {FAST_KLD_GOAL} of llama.cpp's KLD at {size}"
            goals[goal] = klds["fast"] <= FAST_KLD_GOAL * peer
    print_table(("KLD", "llama.cpp", *ladders), rows)
    return goals


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("texts", type=Path, help="as for `vendors`, with ../families beside it")
    parser.add_argument("model", choices=[*MODELS, RANDOM_MODEL])
    parser.add_argument("--samples", type=int, default=64, help="to calibrate each tool on")
    parser.add_argument("--scored", type=int, default=8, help="samples to score; 0 for none")
    parser.add_argument("--builds", nargs="+", choices=BUILDS, default=list(BUILDS))
    parser.add_argument("--avx2", action="store_true", help="switch AVX-512 off for Quantkiln")
    parser.add_argument("--blocks", type=int, help="time only so many blocks, and score nothing")
    parser.add_argument("--resume", action="store_true", help="keep the steps that have finished")
    args = parser.parse_args()
    texts, module = args.texts.resolve(), "benchmarks.avx2_only" if args.avx2 else "quantkiln"
    work = WORK.resolve() / f"speed-{args.model}-{args.samples}{'-avx2' * args.avx2}"
    if not args.resume:
        shutil.rmtree(work, ignore_errors=True)
    source = MODELS.get(args.model, str(work / "source"))
    if args.model == RANDOM_MODEL and not Path(source).exists():
        random_checkpoint(Path(source), texts.parent / "families/llama3", num_hidden_layers=4)
    setup = Comparison(source, texts, args.samples, work)
    if args.blocks:
        setup = with_config(setup, f"{args.blocks}-blocks", num_hidden_layers=args.blocks)

    quantize = llama_cpp_quantizer(setup, fastest_float_type(setup))
    theirs = {preset: quantize(preset, preset) for preset in PRESETS}
    # Each file's time includes that of the one importance matrix.
    repeated = (len(theirs) - 1) * theirs["Q8_0"]["imatrix_seconds"]
    ours = {name: cold_build(setup, name, module) for name in args.builds}
    goals = compare_times(ours, sum(entry["seconds"] for entry in theirs.values()) - repeated)
    if args.model in MODELS and args.scored and not args.blocks:
        goals |= compare_klds(setup, ours, theirs, args.scored)
    conclude(goals)


if __name__ == "__main__":
    main()
