"""One model's files, ours and the peers': each made, timed and scored as one step.

A finished step is kept as JSON, so that a benchmark of several hours can be taken up again.
"""

import json
import shutil
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from benchmarks import peers
from benchmarks.peers import Made
from benchmarks.running import build, run, score
from fixtures.layouts import write_weights
from fixtures.sources import fetch_model, open_source

OURS = "Quantkiln"
# The built-in text has prose too, but that is not what the peers calibrate on.
KINDS = ("wikipedia", "code", "dialogue", "chinese", "prose")
Entry = dict[str, Any]


@dataclass(frozen=True)
class Contest:
    source: str
    texts: Path
    samples: int
    work: Path

    @property
    def checkpoint(self) -> Path:
        return Path(self.source) if Path(self.source).is_dir() else fetch_model(self.source)

    @property
    def calibration_text(self) -> Path:
        return self.texts / "wikitext-calibration.txt"

    @property
    def scoring_text(self) -> Path:
        return self.texts / "wikitext-eval.txt"


def once(contest: Contest, name: str, step: Callable[[Path], Entry]) -> Entry:
    """`step` gets an empty folder."""
    folder = contest.work / name
    kept = folder / "result.json"
    if not kept.exists():
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        kept.write_text(json.dumps(step(folder)), "utf-8")
    return json.loads(kept.read_bytes())


def untied(contest: Contest) -> Contest:
    """The same model, saved with a head of its own, as most large ones have."""

    def step(folder: Path) -> Entry:
        for path in contest.checkpoint.glob("*.json"):
            shutil.copyfile(path, folder / path.name)
        config = json.loads((folder / "config.json").read_bytes()) | {"tie_word_embeddings": False}
        (folder / "config.json").write_text(json.dumps(config), "utf-8")
        weight = open_source(contest.checkpoint, "tied").weight
        write_weights(folder, lambda name: weight("embedding" if name == "head" else name), False)
        return {"path": str(folder)}

    return replace(
        contest, source=once(contest, "untied-source", step)["path"], work=contest.work / "untied"
    )


def built(
    contest: Contest, name: str, target: Entry, text: str = "wikipedia", cold: bool = False
) -> Entry:
    """Ours. `text` is what it calibrates on: `wikipedia`, or our `own` built-in text."""

    def step(folder: Path) -> Entry:
        calibration: Entry = {"samples": contest.samples}
        if text == "wikipedia":
            calibration["text"] = str(contest.calibration_text)
        recipe = {"source": contest.source, "calibration": calibration, "targets": {"t": target}}
        output = folder / "cold" if cold else folder
        records, result = build(output, recipe, "--no-validate")
        shutil.rmtree(folder / "cache", ignore_errors=True)
        return {
            "name": name,
            "maker": OURS,
            "format": target["format"],
            "text": text,
            "settings": ", ".join(f"{k}: {v}" for k, v in target.items() if k != "format"),
            "path": str(output / records["t"]["path"]),
            "seconds": result.seconds if cold else None,
            "peak_bytes": result.peak_bytes,
        }

    return once(contest, name, step)


def made(
    contest: Contest, name: str, about: tuple[str, str, str], make: Callable[[Path], Made]
) -> Entry:
    """A peer's. `about` is its format, maker and settings."""

    def step(folder: Path) -> Entry:
        path, seconds = make(folder)
        facts = dict(zip(("format", "maker", "settings"), about, strict=True))
        return facts | {"name": name, "path": str(path), "seconds": seconds}

    return once(contest, name, step)


def scored(contest: Contest, entry: Entry, *flags: str, every_kind: bool = True) -> Entry:
    def step(_: Path) -> Entry:
        def on(*text: object) -> Entry:
            return score(contest.work, contest.source, {"": entry["path"]}, *text, *flags)[""]

        record = on("--text", contest.scoring_text)
        others = on()["kld_by_kind"] if every_kind else {}
        return record | {"klds": {"wikipedia": record["kld"], **others}}

    return once(contest, f"{entry['name']}/score", step) | entry


def by_llama_cpp(contest: Contest) -> Callable[..., Entry]:
    """A function from a name, a preset and perhaps a mix, to a file with an importance matrix."""
    # Of its float types, llama-imatrix is fastest on this one.
    floats = Path(built(contest, "f32", {"format": "gguf", "type": "f32"})["path"])
    windows = (floats, contest.calibration_text, contest.samples)
    matrix = made(
        contest,
        "imatrix",
        ("gguf", "llama.cpp", "imatrix"),
        lambda folder: peers.importance_matrix(*windows, folder / "imatrix.gguf"),
    )

    def quantized(name: str, preset: str, *mix: Any) -> Entry:
        settings, flags = preset, ["--imatrix", matrix["path"]]
        if mix:
            types, savings, _ = mix
            settings = ", ".join(f"{kind} {to}" for kind, to in types.items()).removeprefix("* ")
            settings += "; to fit, " + ", ".join(f"{kind} {to}" for kind, to in savings)
            flags += peers.mix_flags(floats, *mix)

        def make(folder: Path) -> Made:
            path, seconds = peers.llama_quantize(floats, preset, folder / "model.gguf", *flags)
            return path, matrix["seconds"] + seconds

        return made(contest, name, ("gguf", "llama.cpp", settings), make)

    return quantized


def decoding_speeds(contest: Contest, entries: Sequence[Entry]) -> dict[str, float]:
    def step(_: Path) -> Entry:
        arguments = [entry["path"] for entry in entries]
        printed = run(sys.executable, "-m", "benchmarks.decoding", *arguments).output
        speeds = json.loads(printed.splitlines()[-1])
        return {entry["name"]: speed for entry, speed in zip(entries, speeds, strict=True)}

    return once(contest, f"{entries[0]['name']}/decoding", step)
