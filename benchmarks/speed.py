"""Cold builds against llama.cpp's, with and without AVX-512, and against the plan's estimate.

python -m benchmarks.speed TEXTS MODEL [--samples N] [--builds NAME...] [--resume]
"""

import argparse
import json
import shutil
import sys
import time
from pathlib import Path

import llama_cpp
import yaml

from benchmarks.contest import Contest, Entry, built, by_llama_cpp, decoding_speeds, once, scored
from benchmarks.peers import CONTEXT
from benchmarks.running import WORK, conclude, print_table, run
from fixtures.layouts import random_checkpoint

MODELS = {"135M": "Q4_0", "1.7B": "Q4_K_M", "four-blocks": "Q4_K_M"}
# What runs the command, the target's key, and the most time as a share of llama.cpp's.
BUILDS = {
    "type": ("quantkiln", "type", 0.7),
    "size": ("quantkiln", "size", 1.0),
    "type-avx2": ("benchmarks.avx2_only", "type", 1.3),
    "size-avx2": ("benchmarks.avx2_only", "size", 1.7),
}


def native_pass(contest: Contest, floats: str) -> Entry:
    """No importance matrix made on this machine can take less: it leaves out sums and logits."""
    model = llama_cpp.Llama(floats, n_ctx=CONTEXT, verbose=False)
    ids, started = model.tokenize(contest.calibration_text.read_bytes()), time.monotonic()
    for start in range(0, contest.samples * CONTEXT, CONTEXT):
        model.reset()
        model.eval(ids[start : start + CONTEXT])
    return {"seconds": time.monotonic() - started}


def cold_build(contest: Contest, name: str, module: str, target: Entry) -> Entry:
    def step(folder: Path) -> Entry:
        calibration = {"samples": contest.samples, "text": str(contest.calibration_text)}
        recipe = {"source": contest.source, "calibration": calibration, "targets": {"t": target}}
        (path := folder / "recipe.yaml").write_text(yaml.safe_dump(recipe), "utf-8")
        flags = (path, "--no-validate", "--output", folder / "out", "--cache", folder / "cache")
        plan = json.loads(run(sys.executable, "-m", module, "plan", *flags, "--json").output)
        result = run(sys.executable, "-m", module, "build", *flags)
        shutil.rmtree(folder / "cache")
        record = json.loads((folder / "out/manifest.json").read_bytes())["targets"]["t"]
        return {
            "name": name,
            "path": str(folder / "out" / record["path"]),
            "planned": plan["targets"]["t"]["building_seconds"],
            "seconds": result.seconds,
            "peak_bytes": result.peak_bytes,
            "log": result.log,
        }

    return once(contest, name, step)


def compare(contest: Contest, preset: str, names: list[str], trained: bool) -> dict[str, bool]:
    theirs = by_llama_cpp(contest)(preset, preset)
    floats = built(contest, "f32", {"format": "gguf", "type": "f32"})["path"]
    floor = once(contest, "native", lambda _: native_pass(contest, floats))["seconds"]
    values = {"type": preset, "size": Path(theirs["path"]).stat().st_size}
    goals, rows, ours = {}, [], []
    for name in names:
        module, key, most = BUILDS[name]
        ours.append(
            entry := cold_build(contest, name, module, {"format": "gguf", key: values[key]})
        )
        seconds, peak = entry["seconds"], entry["peak_bytes"] / 1e9
        share, guess = seconds / theirs["seconds"], entry["planned"] / seconds
        kld = f"{scored(contest, entry, every_kind=False)['kld']:.4f}" if trained else ""
        rows.append(
            (
                name,
                f"{seconds:.0f}",
                f"{share:.2f}",
                f"{seconds / floor:.2f}",
                f"{guess:.2f}",
                f"{peak:.1f}",
                kld,
            )
        )
        if preset == "Q4_K_M":  # the small model is here for its estimate and its KLD
            goals[f"{name}: at most {most} of llama.cpp's time"] = share <= most
        goals[f"{name}: planned within 30%"] = abs(guess - 1) <= 0.3
        goals[f"{name}: under 6 GB"] = peak < 6
    print(f"llama.cpp takes {theirs['seconds']:.0f} s, and a native pass {floor:.0f} s.")
    print_table(("Build", "Seconds", "To llama.cpp", "To a pass", "Planned", "GB", "KLD"), rows)
    speeds = decoding_speeds(contest, [*ours, theirs])
    shares = {name: speeds[name] / speeds[preset] for name in names}
    return goals | {f"{n} decodes at {s:.2f} ≥ 0.95": s >= 0.95 for n, s in shares.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("texts", type=Path, help="as for `vendors`, with ../families beside it")
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("--samples", type=int, default=64, help="calibration windows, for all")
    parser.add_argument("--builds", nargs="+", choices=BUILDS, default=list(BUILDS))
    parser.add_argument("--resume", action="store_true", help="keep the steps that have finished")
    wanted = parser.parse_args()
    texts, work = wanted.texts.resolve(), WORK.resolve() / f"speed-{wanted.model}-{wanted.samples}"
    if not wanted.resume:
        shutil.rmtree(work, ignore_errors=True)
    source, trained = f"HuggingFaceTB/SmolLM2-{wanted.model}-Instruct", wanted.model[0].isdigit()
    if not trained:
        source = str(work / "source")
        if not Path(source).exists():
            random_checkpoint(Path(source), texts.parent / "families/llama3", num_hidden_layers=4)
    contest = Contest(source, texts, wanted.samples, work)
    conclude(compare(contest, MODELS[wanted.model], wanted.builds, trained))


if __name__ == "__main__":
    main()
