"""What validation observes of a PowerInfer file, with its engine or without."""

from collections.abc import Iterator
from typing import Any

import torch

from converters.engine import EngineSettings
from converters.powerinfer.library import SETTING, library_path
from converters.powerinfer.own_pass import sparse_states
from converters.powerinfer.reader import read_file
from pipelines.artifacts import Artifact
from pipelines.validation import probe
from quantizers.products import linear

NOTE = (
    "PowerInfer did not run. The figures are from Quantkiln's own sparse pass over the file, and "
    f"its tokenizer and speed are unchecked. {SETTING} names a build of the engine."
)


def observe(
    artifact: Artifact, settings: EngineSettings, asked: probe.Questions
) -> Iterator[tuple[str, Any]]:
    on_engine = library_path() is not None
    yield from _own_pass(artifact, asked, "own_logits" if on_engine else "logits")
    if on_engine:
        yield from probe.observe(artifact, settings, asked)


def _own_pass(artifact: Artifact, asked: probe.Questions, kind: str) -> Iterator[tuple[str, Any]]:
    file = read_file(artifact.path)
    about = {"name": "Quantkiln's sparse pass", "version": "in float32", "device": "cpu"}
    yield "engine", about | {"settings": {"threshold": file.threshold}, "ran": False, "note": NOTE}
    windows = torch.tensor(asked.windows)[:, :-1]
    if windows.max() >= file.decoder.vocab:
        raise ValueError("the text has ids that it lacks: it was made from another model")
    states, tallies = sparse_states(file, windows)
    yield "sparsity", [tally.shares() for tally in tallies]
    head = file.weight("head")
    yield "own_opening", linear(states[0, : probe.REPLAYED_TOKENS], head).numpy()
    for window in states:
        yield kind, linear(window[asked.first_scored :], head).numpy()
