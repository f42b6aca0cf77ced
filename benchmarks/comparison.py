"""These steps build, time and score one model's files, with Quantkiln and with other tools.

A finished step's result is kept as JSON, so that a benchmark of several hours can be resumed.
"""

import json
import shutil
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks import peers
from benchmarks.peers import PeerFile
from benchmarks.running import build, run, score
from fixtures.layouts import write_weights
from fixtures.sources import fetch_model, open_source

OURS = "Quantkiln"
# Among the kinds of scoring text, Wikipedia is apart from prose: the other tools calibrate on it.
KINDS = ("wikipedia", "code", "dialogue", "chinese", "prose")
Entry = dict[str, Any]  # a step's result, which usually describes one file


@dataclass(frozen=True)
class Comparison:
    """This holds what all steps of one benchmark share."""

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


def once(setup: Comparison, name: str, step: Callable[[Path], Entry]) -> Entry:
    """Return the stored result of a step, first running it in an empty folder if there is none."""
    folder = setup.work / name
    result_file = folder / "result.json"
    if not result_file.exists():
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        result_file.write_text(json.dumps(step(folder)), "utf-8")
    return json.loads(result_file.read_bytes())


def with_config(setup: Comparison, name: str, **changes: object) -> Comparison:
    """Return the setup for a copy of the model, such as one with an untied head or few blocks."""

    def step(folder: Path) -> Entry:
        for path in setup.checkpoint.glob("*.json"):
            shutil.copyfile(path, folder / path.name)
        config = json.loads((folder / "config.json").read_bytes()) | changes
        for key in config.keys() & {"layer_types", "no_rope_layers"}:  # one entry for each block
            config[key] = config[key][: config["num_hidden_layers"]]
        (folder / "config.json").write_text(json.dumps(config), "utf-8")
        source = open_source(setup.checkpoint, "whole")
        head = source.decoder.head
        write_weights(folder, lambda name: source.weight(head if name == "head" else name), False)
        return {"path": str(folder)}

    source = once(setup, f"{name}-source", step)["path"]
    return replace(setup, source=source, work=setup.work / name)


def built(
    setup: Comparison, name: str, target: Entry, text: str = "wikipedia", cold: bool = False
) -> Entry:
    """Build a target with Quantkiln, calibrated on `wikipedia` or on its `own` built-in text.

    A `cold` build has an empty cache, and only such a build is timed.
    """

    def step(folder: Path) -> Entry:
        calibration: Entry = {"samples": setup.samples}
        if text == "wikipedia":
            calibration["text"] = str(setup.calibration_text)
        recipe = {"source": setup.source, "calibration": calibration, "targets": {"t": target}}
        output = folder / "cold" if cold else folder
        records, result = build(output, recipe, "--no-validate")
        shutil.rmtree(folder / "cache", ignore_errors=True)
        return {
            "name": name,
            "tool": OURS,
            "format": target["format"],
            "text": text,
            "settings": ", ".join(f"{k}: {v}" for k, v in target.items() if k != "format"),
            "path": str(output / records["t"]["path"]),
            "seconds": result.seconds if cold else None,
            "peak_bytes": result.peak_bytes,
        }

    return once(setup, name, step)


def made(
    setup: Comparison, name: str, about: tuple[str, str, str], make: Callable[[Path], PeerFile]
) -> Entry:
    """Build a file with another tool. `about` is its format, the tool's name and its settings."""

    def step(folder: Path) -> Entry:
        path, seconds = make(folder)
        fields = dict(zip(("format", "tool", "settings"), about, strict=True))
        return fields | {"name": name, "path": str(path), "seconds": seconds}

    return once(setup, name, step)


def score_entry(setup: Comparison, entry: Entry, *flags: str, every_kind: bool = True) -> Entry:
    """Add a file's scores on Wikipedia, and with `every_kind` on each kind of built-in text."""

    def step(_: Path) -> Entry:
        def score_on(*text: object) -> Entry:
            return score(setup.work, setup.source, {"": entry["path"]}, *text, *flags)[""]

        record = score_on("--text", setup.scoring_text)
        others = score_on()["kld_by_kind"] if every_kind else {}
        return record | {"klds": {"wikipedia": record["kld"], **others}}

    return once(setup, f"{entry['name']}/score", step) | entry


def llama_cpp_quantizer(setup: Comparison, float_type: str = "f32") -> Callable[..., Entry]:
    """Compute an imatrix, and return a function that runs `llama-quantize` with it.

    The function takes a step's name, a preset, and optionally the arguments of `peers.mix_flags`.
    conda-forge's `llama-imatrix` is fastest on the default `float_type`.
    """
    float_file = Path(built(setup, float_type, {"format": "gguf", "type": float_type})["path"])
    compute = partial(peers.importance_matrix, float_file, setup.calibration_text, setup.samples)
    imatrix = made(setup, "imatrix", ("gguf", "llama.cpp", "imatrix"), compute)

    def quantize(name: str, preset: str, *mix: Any) -> Entry:
        settings, flags = preset, ["--imatrix", imatrix["path"]]
        if mix:
            types, fallbacks, _ = mix
            settings = ", ".join(f"{kind} {to}" for kind, to in types.items()).removeprefix("* ")
            settings += "; to fit, " + ", ".join(f"{kind} {to}" for kind, to in fallbacks)
            flags += peers.mix_flags(float_file, *mix)

        def make(folder: Path) -> PeerFile:
            path, seconds = peers.llama_quantize(float_file, preset, folder / "model.gguf", *flags)
            return path, imatrix["seconds"] + seconds

        entry = made(setup, name, ("gguf", "llama.cpp", settings), make)
        return entry | {"imatrix_seconds": imatrix["seconds"]}

    return quantize


def decoding_speeds(setup: Comparison, entries: Sequence[Entry]) -> dict[str, float]:
    def step(_: Path) -> Entry:
        arguments = [entry["path"] for entry in entries]
        printed = run(sys.executable, "-m", "benchmarks.decoding", *arguments).output
        speeds = json.loads(printed.splitlines()[-1])
        return {entry["name"]: speed for entry, speed in zip(entries, speeds, strict=True)}

    return once(setup, f"{entries[0]['name']}/decoding", step)
