"""These steps build and time one model's files, with Quantkiln and with other tools.

A finished step's result is kept as JSON, so that a benchmark of several hours can be resumed.
"""

import json
import shutil
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks import peers
from benchmarks.peers import PeerFile
from benchmarks.running import build
from fixtures.layouts import write_weights
from fixtures.sources import fetch_model, open_source
from pipelines.inputs.built_in_text import built_in_ids

MODELS = {
    "135M": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "1.7B": "HuggingFaceTB/SmolLM2-1.7B-Instruct",
    "3B": "HuggingFaceTB/SmolLM3-3B",
    "Granite": "ibm-granite/granite-3.1-1b-a400m-instruct",
}
Entry = dict[str, Any]  # a step's result, which usually describes one file


@dataclass(frozen=True)
class Comparison:
    """This holds what all steps of one benchmark share."""

    source: str
    texts: Path
    samples: int
    work: Path
    varied: bool = False  # all tools calibrate on Quantkiln's built-in text, and not on Wikipedia

    @property
    def checkpoint(self) -> Path:
        return Path(self.source) if Path(self.source).is_dir() else fetch_model(self.source)

    @property
    def calibration_text(self) -> Path:
        if not self.varied:
            return self.texts / "wikitext-calibration.txt"

        def step(folder: Path) -> Entry:
            tokenizer, path = open_source(self.checkpoint, "text").tokenizer, folder / "text.txt"
            # Encoding the text again may give slightly fewer ids.
            ids = built_in_ids(tokenizer, (self.samples + 2) * peers.CONTEXT)
            path.write_text(tokenizer.backend.decode(ids, skip_special_tokens=False), "utf-8")
            return {"path": str(path)}

        return Path(once(self, "varied-text", step)["path"])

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


def built(setup: Comparison, name: str, target: Entry, **calibration: object) -> Entry:
    """Build a target with Quantkiln. The builds of a comparison share a cache."""

    def step(folder: Path) -> Entry:
        text = {} if setup.varied else {"text": str(setup.calibration_text)}
        settings = {"samples": setup.samples, **text, **calibration}
        recipe = {"source": setup.source, "calibration": settings, "targets": {"t": target}}
        records, result = build(folder, recipe, "--no-validate")
        entry = {"name": name, "path": str(folder / records["t"]["path"])}
        return entry | {"seconds": result.seconds, "peak_bytes": result.peak_bytes}

    return once(setup, name, step)


def made(setup: Comparison, name: str, make: Callable[[Path], PeerFile]) -> Entry:
    """Build a file with another tool."""

    def step(folder: Path) -> Entry:
        path, seconds = make(folder)
        return {"name": name, "path": str(path), "seconds": seconds}

    return once(setup, name, step)


def fastest_float_type(setup: Comparison) -> str:
    """Return the float type on which `llama-imatrix` takes the least time for one block."""
    setup = with_config(setup, "one-block", num_hidden_layers=1)

    def step(folder: Path) -> Entry:
        seconds = {}
        for name in ("f32", "f16", "bf16"):
            path = Path(built(setup, name, {"format": "gguf", "type": name})["path"])
            seconds[name] = peers.importance_matrix(path, setup.calibration_text, 16, folder)[1]
            shutil.rmtree(setup.work / name)
        return seconds

    seconds = once(setup, "float-types", step)
    return min(seconds, key=seconds.__getitem__)


def llama_cpp_quantizer(setup: Comparison, float_type: str = "f32") -> Callable[..., Entry]:
    """Compute an imatrix, and return a function that runs `llama-quantize` with it.

    The function takes a step's name, a preset, and optionally the arguments of `peers.mix_flags`.
    conda-forge's `llama-imatrix` is fastest on the default `float_type`.
    """
    float_file = Path(built(setup, float_type, {"format": "gguf", "type": float_type})["path"])
    compute = partial(peers.importance_matrix, float_file, setup.calibration_text, setup.samples)
    imatrix = made(setup, "imatrix", compute)

    def quantize(name: str, preset: str, *mix: Any) -> Entry:
        def make(folder: Path) -> PeerFile:
            types = peers.mix_flags(float_file, *mix) if mix else []
            flags = "--imatrix", imatrix["path"], *types
            path, seconds = peers.llama_quantize(float_file, preset, folder / "model.gguf", *flags)
            return path, imatrix["seconds"] + seconds

        return made(setup, name, make) | {"imatrix_seconds": imatrix["seconds"]}

    return quantize
