"""The part of validation that runs in the child process, beside the engine. It only observes."""

import importlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from converters.engine import Engine, EngineSettings, Logits
from converters.session import Placement
from pipelines.artifacts import Artifact
from pipelines.talk.replies import load_speaker
from pipelines.validation.text_probe import TextQuestions, observe_text

ENGINES = {
    "gguf": "LlamaCpp",
    "onnx": "OnnxRuntimeGenAI",
    "openvino": "OpenVINO",
    "powerinfer": "PowerInfer",
}
REPLAYED_TOKENS = 192
STEPWISE_TOKENS = 16
SPEED_TOKENS = 48


@dataclass(frozen=True)
class Questions:
    windows: list[list[int]]
    first_scored: int
    text: TextQuestions
    stops: tuple[int, ...]  # end a sample reply
    prompts: list[tuple[list[int], int]]  # ids, and the most tokens in their reply
    vocabulary: int  # logits beyond it are padding


def load_engine(artifact: Artifact, settings: EngineSettings) -> Engine:
    module = importlib.import_module(f"converters.{artifact.format}.engine")
    engine: Engine = getattr(module, ENGINES[artifact.format])(artifact.path, settings)
    return engine


def observe(
    artifact: Artifact, settings: EngineSettings, asked: Questions
) -> Iterator[tuple[str, Any]]:
    engine = load_engine(artifact, settings)
    yield "engine", engine.about()
    for index, window in enumerate(asked.windows):
        logits = engine.start(window[:-1])  # the last id is only ever an answer
        yield "logits", logits[asked.first_scored :]
        if not index:
            yield "opening", logits[:REPLAYED_TOKENS]

    ids = asked.windows[0][:-1][: 3 * STEPWISE_TOKENS]
    start = max(1, len(ids) - STEPWISE_TOKENS)
    at_once = engine.start(ids)[start:]
    engine.start(ids[:start])
    yield "stepwise", (at_once, np.stack([engine.step(token) for token in ids[start:]]))

    yield "replies", [_greedy(engine, *prompt, asked) for prompt in asked.prompts]
    yield "text", observe_text(engine, asked.text)
    prompt = ids[: min(8, settings.context // 4)]
    yield "speed", engine.decode_speed(prompt, min(SPEED_TOKENS, settings.context // 2))


def read_windows(
    artifact: Artifact, settings: EngineSettings, windows: list[list[int]], first_scored: int
) -> Iterator[Logits]:
    engine = load_engine(artifact, settings)
    return (engine.start(window[:-1])[first_scored:] for window in windows)


def read_long(artifact: Artifact, ids: list[int], steps: int) -> Iterator[Logits]:
    """As chat does: a prompt, whose other logits could fill the memory, and then id by id."""
    session = load_speaker(str(artifact.path), Placement(max_length=len(ids))).session
    prompt = len(ids) - steps
    pieces = [ids[:prompt], *([token] for token in ids[prompt:])]
    yield np.stack([session.read(piece).copy() for piece in pieces])


def _greedy(engine: Engine, prompt: list[int], most: int, asked: Questions) -> list[int]:
    reply = [int(engine.start(prompt)[-1, : asked.vocabulary].argmax())]
    while len(reply) < most and reply[-1] not in asked.stops:
        reply.append(int(engine.step(reply[-1])[: asked.vocabulary].argmax()))
    return reply
