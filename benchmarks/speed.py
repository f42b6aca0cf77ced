"""Time cold builds, with and without AVX-512, against llama.cpp and against `plan`'s estimate.

python -m benchmarks.speed TEXTS MODEL [--samples N] [--builds NAME...] [--resume]
"""

import argparse
import json
import shutil
import sys
import time
from pathlib import Path

import llama_cpp

from benchmarks.comparison import (
    Comparison,
    Entry,
    built,
    decoding_speeds,
    llama_cpp_quantizer,
    once,
    score_entry,
)
from benchmarks.peers import CONTEXT
from benchmarks.running import WORK, conclude, print_table, run, target_records, write_recipe
from fixtures.layouts import random_checkpoint

MODELS = {"135M": "Q4_0", "1.7B": "Q4_K_M", "four-blocks": "Q4_K_M"}
# Each build has the module to run, the target's key, and its time limit relative to llama.cpp's.
BUILDS = {
    "type": ("quantkiln", "type", 0.7),
    "size": ("quantkiln", "size", 1.0),
    "type-avx2": ("benchmarks.avx2_only", "type", 1.3),
    "size-avx2": ("benchmarks.avx2_only", "size", 1.7),
}


def native_pass(setup: Comparison, floats: str) -> Entry:
    """Time one forward pass over the text, which is a lower bound for computing an imatrix."""
    model = llama_cpp.Llama(floats, n_ctx=CONTEXT, verbose=False)
    ids, started = model.tokenize(setup.calibration_text.read_bytes()), time.monotonic()
    for start in range(0, setup.samples * CONTEXT, CONTEXT):
        model.reset()
        model.eval(ids[start : start + CONTEXT])
    return {"seconds": time.monotonic() - started}


def cold_build(setup: Comparison, name: str, module: str, target: Entry) -> Entry:
    def step(folder: Path) -> Entry:
        calibration = {"samples": setup.samples, "text": str(setup.calibration_text)}
        recipe = {"source": setup.source, "calibration": calibration, "targets": {"t": target}}
        path = write_recipe(folder, recipe)
        flags = (path, "--no-validate", "--output", folder / "out", "--cache", folder / "cache")
        plan = json.loads(run(sys.executable, "-m", module, "plan", *flags, "--json").output)
        result = run(sys.executable, "-m", module, "build", *flags)
        shutil.rmtree(folder / "cache")
        record = target_records(folder / "out")["t"]
        return {
            "name": name,
            "path": str(folder / "out" / record["path"]),
            "planned": plan["targets"]["t"]["building_seconds"],
            "seconds": result.seconds,
            "peak_bytes": result.peak_bytes,
            "log": result.log,
        }

    return once(setup, name, step)


def compare(setup: Comparison, preset: str, names: list[str], trained: bool) -> dict[str, bool]:
    theirs = llama_cpp_quantizer(setup)(preset, preset)
    floats = built(setup, "f32", {"format": "gguf", "type": "f32"})["path"]
    pass_seconds = once(setup, "native", lambda _: native_pass(setup, floats))["seconds"]
    values = {"type": preset, "size": Path(theirs["path"]).stat().st_size}
    goals, rows, ours = {}, [], []
    for name in names:
        module, key, limit = BUILDS[name]
        entry = cold_build(setup, name, module, {"format": "gguf", key: values[key]})
        ours.append(entry)
        seconds, peak = entry["seconds"], entry["peak_bytes"] / 1e9
        ratio, planned = seconds / theirs["seconds"], entry["planned"] / seconds
        kld = f"{score_entry(setup, entry, every_kind=False)['kld']:.4f}" if trained else ""
        ratios = (f"{each:.2f}" for each in (ratio, seconds / pass_seconds, planned))
        rows.append((name, f"{seconds:.0f}", *ratios, f"{peak:.1f}", kld))
        if preset == "Q4_K_M":  # The small model is here only for its estimate and its KLD.
            goals[f"{name}: at most {limit} of llama.cpp's time"] = ratio <= limit
        goals[f"{name}: planned within 30%"] = abs(planned - 1) <= 0.3
        goals[f"{name}: under 6 GB"] = peak < 6
    print(f"llama.cpp takes {theirs['seconds']:.0f} s, and a native pass {pass_seconds:.0f} s.")
    print_table(("Build", "Seconds", "To llama.cpp", "To a pass", "Planned", "GB", "KLD"), rows)
    speeds = decoding_speeds(setup, [*ours, theirs])
    relative = {name: speeds[name] / speeds[preset] for name in names}
    return goals | {f"{n} decodes at {s:.2f} ≥ 0.95": s >= 0.95 for n, s in relative.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("texts", type=Path, help="as for `vendors`, with ../families beside it")
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("--samples", type=int, default=64, help="to calibrate each tool on")
    parser.add_argument("--builds", nargs="+", choices=BUILDS, default=list(BUILDS))
    parser.add_argument("--resume", action="store_true", help="keep the steps that have finished")
    args = parser.parse_args()
    texts, work = args.texts.resolve(), WORK.resolve() / f"speed-{args.model}-{args.samples}"
    if not args.resume:
        shutil.rmtree(work, ignore_errors=True)
    source = f"HuggingFaceTB/SmolLM2-{args.model}-Instruct"
    trained = args.model != "four-blocks"
    if not trained:
        source = str(work / "source")
        if not Path(source).exists():
            random_checkpoint(Path(source), texts.parent / "families/llama3", num_hidden_layers=4)
    setup = Comparison(source, texts, args.samples, work)
    conclude(compare(setup, MODELS[args.model], args.builds, trained))


if __name__ == "__main__":
    main()
