"""Check that killed builds resume, and time a warm rerun and the refusal of bad input.

python -m benchmarks.robustness

The killed builds are of SmolLM2-135M's first blocks, so that twenty of them take minutes.
"""

import json
import os
import random
import shutil
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
from safetensors.torch import load_file, save_file

from benchmarks.running import WORK, conclude, print_table, quantkiln, run, write_recipe
from fixtures.sources import SMALL_MODEL, fetch_model
from pipelines.store.hashes import file_hash

FOLDER = WORK / "robustness"
KILLS, BLOCKS = 20, 4
TARGETS = {
    "gguf": {"format": "gguf", "size": "6bpw"},
    "onnx": {"format": "onnx", "type": "int4", "method": "awq"},
    "openvino": {"format": "openvino", "type": "int4"},
}


def shortened_model(folder: Path) -> Path:
    shutil.copytree(fetch_model(SMALL_MODEL), folder)
    kept = {
        name: tensor.clone()
        for name, tensor in load_file(folder / "model.safetensors").items()
        if ".layers." not in name or int(name.split(".")[2]) < BLOCKS
    }
    save_file(kept, folder / "model.safetensors")
    edit_config(folder, num_hidden_layers=BLOCKS)
    return folder.resolve()


def edit_config(folder: Path, **changes: object) -> None:
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_bytes()) | changes), "utf-8")


def file_hashes(output: Path) -> dict[str, dict[str, str]]:
    folders = (output / name for name in TARGETS if (output / name).exists())
    return {each.name: {path.name: file_hash(path) for path in each.iterdir()} for each in folders}


def killed_builds(source: Path) -> dict[str, bool]:
    """Start builds from an empty cache, kill each at a random moment, and resume it."""
    work = FOLDER / "killed"
    calibration = {"samples": 8, "context": 64}
    keys = {"source": str(source), "calibration": calibration, "targets": TARGETS}
    recipe = write_recipe(FOLDER, keys)
    paths = ("--output", work / "out", "--cache", work / "cache")
    command = (sys.executable, "-m", "quantkiln", "build", recipe, "--no-validate", *paths)
    seconds, expected = run(*command).seconds, file_hashes(work / "out")
    rng = random.Random(0)
    rows: list[tuple[object, ...]] = []
    while len(rows) < KILLS:
        shutil.rmtree(work, ignore_errors=True)
        build = psutil.Popen(
            command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, encoding="utf-8"
        )
        moment = rng.uniform(0, seconds)
        time.sleep(moment)
        children = []
        with suppress(psutil.Error):
            children = build.children(recursive=True)
            build.kill()
        log = ["Starting", *build.communicate()[1].splitlines()]
        if build.returncode == 0:
            continue
        alive = psutil.wait_procs(children, timeout=1)[1]
        no_child = all(child.status() == psutil.STATUS_ZOMBIE for child in alive)
        intact = file_hashes(work / "out").items() <= expected.items()
        run(*command)
        rows.append(
            (f"{moment:.1f}", log[-1], no_child, intact, file_hashes(work / "out") == expected)
        )
    claims = ("No child left", "No partial artifact", "Resumes to the same bytes")
    print_table(("Second", "Last line", *claims), rows)
    return {claim: all(row[2 + i] for row in rows) for i, claim in enumerate(claims)}


def refusals(source: Path) -> dict[str, bool]:
    faults = {
        "a truncated shard": lambda f: os.truncate(f / "model.safetensors", 10**6),
        "a wrong shape": lambda f: edit_config(f, intermediate_size=1024),
        "an unknown architecture": lambda f: edit_config(f, model_type="gpt2"),
        "an impossible size": lambda _: None,
    }
    goals, folder = {}, FOLDER / "faulty"
    for name, corrupt in faults.items():
        shutil.rmtree(folder, ignore_errors=True)
        corrupt(shutil.copytree(source, folder))
        changes = ("--source", folder, "--set", "targets.gguf.size=1MB", "--output", folder / "out")
        command = (sys.executable, "-m", "quantkiln", "build", FOLDER / "recipe.yaml", *changes)
        seconds = run(*command, statuses=(2,)).seconds
        goals[f"Refusing {name}: {seconds:.1f} s < 5"] = seconds < 5
    return goals


def warm_rerun() -> dict[str, bool]:
    arguments = ("build", "smollm2-135m", "--output", FOLDER / "default")
    cold, warm = (quantkiln(*arguments, cache=FOLDER / "cache") for _ in range(2))
    print(cold.output)
    share = warm.seconds / cold.seconds
    goal = f"Warm rerun: {warm.seconds:.1f} s / {cold.seconds:.0f} s = {share:.1%} < 5%"
    return {goal: share < 0.05}


def main() -> None:
    shutil.rmtree(FOLDER, ignore_errors=True)
    source = shortened_model(FOLDER / "source")
    conclude(warm_rerun() | killed_builds(source) | refusals(source))


if __name__ == "__main__":
    main()
