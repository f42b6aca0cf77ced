"""The part of validation that runs in the child process, beside the engine. It only observes."""

import importlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from converters.engine import Engine, EngineSettings, Messages
from pipelines.artifacts import Artifact
from pipelines.child import summary

ENGINES = {
    "gguf": "LlamaCpp",
    "onnx": "OnnxRuntimeGenAI",
    "openvino": "OpenVINO",
    "powerinfer": "PowerInfer",
}
STEPWISE_TOKENS = 16
SPEED_TOKENS = 48


@dataclass(frozen=True)
class Questions:
    windows: list[list[int]]
    first_scored: int
    texts: list[str]
    chat: Messages | None
    stops: tuple[int, ...]  # end a sample reply
    engine_stops: tuple[int, ...]  # those of them that the engine must know
    prompts: list[tuple[list[int], int]]  # ids, and the most tokens in their reply
    vocabulary: int  # logits beyond it are padding


@dataclass(frozen=True)
class Failure:
    """Stands for an answer that the engine could not give."""

    reason: str


def load_engine(artifact: Artifact, settings: EngineSettings) -> Engine:
    module = importlib.import_module(f"converters.{artifact.format}.engine")
    engine: Engine = getattr(module, ENGINES[artifact.format])(artifact.path, settings)
    return engine


def observe(
    artifact: Artifact, settings: EngineSettings, asked: Questions
) -> Iterator[tuple[str, Any]]:
    engine = load_engine(artifact, settings)
    yield "engine", engine.about()
    yield "bits", engine.narrowest_bits()
    yield "rope_base", engine.rope_base()
    for window in asked.windows:
        # The last id is only ever an answer.
        yield "logits", engine.start(window[:-1])[asked.first_scored :]

    ids = asked.windows[0][:-1][: 3 * STEPWISE_TOKENS]
    start = max(1, len(ids) - STEPWISE_TOKENS)
    at_once = engine.start(ids)[start:]
    engine.start(ids[:start])
    yield "stepwise", (at_once, np.stack([engine.step(token) for token in ids[start:]]))

    yield "replies", [_greedy(engine, *prompt, asked) for prompt in asked.prompts]
    yield "tokenizer", _attempt(lambda: [engine.encode(text) for text in asked.texts])
    if chat := asked.chat:
        yield "chat", _attempt(lambda: engine.encode_chat(chat))
    yield (
        "stops",
        _attempt(lambda: [(engine.stops_on(i), engine.printed(i)) for i in asked.engine_stops]),
    )
    prompt = ids[: min(8, settings.context // 4)]
    yield "speed", engine.decode_speed(prompt, min(SPEED_TOKENS, settings.context // 2))


def _greedy(engine: Engine, prompt: list[int], most: int, asked: Questions) -> list[int]:
    reply = [int(engine.start(prompt)[-1, : asked.vocabulary].argmax())]
    while len(reply) < most and reply[-1] not in asked.stops:
        reply.append(int(engine.step(reply[-1])[: asked.vocabulary].argmax()))
    return reply


def _attempt(ask: Callable[[], Any]) -> Any:
    try:
        return ask()
    except Exception as error:
        return Failure(summary(error))
