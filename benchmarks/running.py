"""This module runs programs for the benchmarks, and prints their results."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import yaml

# Other tools inherit the settings of `converters` that turn telemetry off.
from converters.threads import SPIN_LIMITS

WORK = Path("artifacts/bench")


@dataclass(frozen=True)
class Run:
    output: str
    log: str
    seconds: float
    peak_bytes: int


def private_bytes(process: psutil.Process) -> int:
    """Return the resident memory that no file backs (RssAnon), of a process and its descendants."""
    total = 0
    with suppress(psutil.Error):
        for member in (process, *process.children(recursive=True)):
            memory = member.memory_info()
            total += memory.rss - memory.shared
    return total


def run(*command: object, statuses: Sequence[int] = (0,)) -> Run:
    """Run a program to its end, and exit unless its status is one of `statuses`."""
    words = list(map(str, command))
    started, peak = time.monotonic(), 0
    print(time.strftime("%T"), *words, file=sys.stderr, flush=True)
    with tempfile.TemporaryFile() as output, tempfile.TemporaryFile() as log:
        process = psutil.Popen(words, stdin=subprocess.DEVNULL, stdout=output, stderr=log)
        while process.poll() is None:
            peak = max(peak, private_bytes(process))
            time.sleep(0.05)
        output.seek(0)
        log.seek(0)
        stdout, stderr = (file.read().decode(errors="replace") for file in (output, log))
    if process.returncode not in statuses:
        sys.exit(f"{words[0]} ended with status {process.returncode}:\n{stdout}{stderr[-3000:]}")
    return Run(stdout, stderr, time.monotonic() - started, peak)


def llama_cpp(program: str, *arguments: object) -> Run:
    """Run one of llama.cpp's programs, with threads that spin as long as they usually do."""
    unset = (word for name in SPIN_LIMITS for word in ("-u", name))
    return run("env", *unset, Path(os.environ.get("LLAMA_CPP", ""), f"llama-{program}"), *arguments)


def quantkiln(*arguments: object, cache: Path) -> Run:
    return run(sys.executable, "-m", "quantkiln", *arguments, "--cache", cache, statuses=(0, 1))


def write_recipe(folder: Path, recipe: dict[str, Any]) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / "recipe.yaml"
    path.write_text(yaml.safe_dump(recipe, sort_keys=False), "utf-8")
    return path


def target_records(output: Path) -> dict[str, Any]:
    return json.loads((output / "manifest.json").read_bytes())["targets"]


def build(folder: Path, recipe: dict[str, Any], *flags: object) -> tuple[dict[str, Any], Run]:
    """Return the targets' records, and the run. Builds in one parent folder share a cache."""
    path = write_recipe(folder, recipe)
    result = quantkiln("build", path, "--output", folder, *flags, cache=folder.parent / "cache")
    if not result.output:
        sys.exit(result.log)
    return target_records(folder), result


def score(work: Path, source: str, artifacts: dict[str, Path], *flags: object) -> dict[str, Any]:
    arguments = ("validate", *artifacts.values(), "--source", source, "--json", *flags)
    records = json.loads(quantkiln(*arguments, cache=work / "cache").output)["targets"]
    return {name: records[str(path)] for name, path in artifacts.items()}


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    print()
    for row in (headings, ["---"] * len(headings), *rows):
        print("|", " | ".join(map(str, row)), "|", flush=True)


def conclude(goals: dict[str, bool]) -> None:
    """Print whether each goal was met, and exit with status 1 if any was missed."""
    rows = [(goal, "met" if met else "MISSED") for goal, met in goals.items()]
    print_table(("Goal", "Result"), rows)
    sys.exit(0 if all(goals.values()) else 1)
