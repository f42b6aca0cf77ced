"""The part of validation that runs in the child process, beside the engine. It only observes."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from converters.registry import Artifact
from converters.running.engine import Engine, EngineOptions, Logits
from pipelines.validation.text_probe import TextQuestions, observe_text

REPLAYED_TOKENS = 192
STEPWISE_TOKENS = 16
SPEED_TOKENS = 48
LONG_STEPS = 32  # the last ids of the long sequence are read one by one, and compared


@dataclass(frozen=True)
class Questions:
    sequences: list[list[int]]
    first_scored: int
    text: TextQuestions
    stops: tuple[int, ...]  # end a sample reply
    prompts: list[tuple[list[int], int]]  # ids, and the most tokens in their reply
    vocabulary: int  # logits beyond it are padding
    long: list[list[int]]  # one long sequence, in the pieces in which it is read


def observe(
    artifact: Artifact, options: EngineOptions, asked: Questions
) -> Iterator[tuple[str, Any]]:
    engine = artifact.format.engine(artifact.path, options)
    yield "engine", engine.about()
    for index, window in enumerate(asked.sequences):
        logits = engine.start(window[:-1])  # the last id is only ever an answer
        yield "logits", logits[asked.first_scored :]
        if not index:
            yield "opening", logits[:REPLAYED_TOKENS]

    ids = asked.sequences[0][:-1][: 3 * STEPWISE_TOKENS]
    start = max(1, len(ids) - STEPWISE_TOKENS)
    at_once = engine.start(ids)[start:]
    engine.start(ids[:start])
    yield "stepwise", (at_once, np.stack([engine.step(token) for token in ids[start:]]))

    yield "replies", [_greedy(engine, *prompt, asked) for prompt in asked.prompts]
    yield "text", observe_text(engine, asked.text)
    prompt = ids[: min(8, engine.context // 4)]
    yield "speed", engine.decode_speed(prompt, min(SPEED_TOKENS, engine.context // 2))
    if asked.long:
        engine.reserve(sum(map(len, asked.long)))
        yield "long", np.stack([engine.read(piece).copy() for piece in asked.long][-LONG_STEPS:])


def observe_sparse(
    artifact: Artifact, options: EngineOptions, asked: Questions
) -> Iterator[tuple[str, Any]]:
    """Our own pass first, which stands in for an engine that is not here."""
    import torch

    from quantizers.kernels.matmul import linear

    converter = artifact.format.converter
    on_engine = converter.engine_inputs()[0] is not None
    own = converter.sparse_pass(artifact.path, torch.tensor(asked.sequences)[:, :-1])
    assert own
    yield from (("engine", own.about), ("sparsity", own.shares))
    yield "own_opening", linear(own.states[0, :REPLAYED_TOKENS], own.head).numpy()
    for window in own.states:
        logits = linear(window[asked.first_scored :], own.head).numpy()
        yield "own_logits" if on_engine else "logits", logits
    del own
    yield from observe(artifact, options, asked) if on_engine else ()


def read_sequences(
    artifact: Artifact, options: EngineOptions, sequences: list[list[int]], first_scored: int
) -> Iterator[Logits]:
    engine = artifact.format.engine(artifact.path, options)
    return (engine.start(window[:-1])[first_scored:] for window in sequences)


def _greedy(engine: Engine, prompt: list[int], most: int, asked: Questions) -> list[int]:
    reply = [int(engine.start(prompt)[-1, : asked.vocabulary].argmax())]
    while len(reply) < most and reply[-1] not in asked.stops:
        reply.append(int(engine.step(reply[-1])[: asked.vocabulary].argmax()))
    return reply
