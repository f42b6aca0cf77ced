"""This module runs an artifact on its engine in the child process. The parent judges it."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from converters.registry import Artifact
from converters.runtime.engine import Embeddings, Engine, EngineOptions, Image, Logits
from pipelines.validation.text_probe import TextInputs, TextResults, observe_text

REPLAYED_TOKENS = 192
STEPWISE_TOKENS = 16
SPEED_TOKENS = 48
LONG_STEPS = 32  # how many of the long sequence's last ids are decoded one by one, and compared


@dataclass(frozen=True)
class Prompt:
    """This is a prompt for a sample reply."""

    text: str
    ids: list[int]
    max_tokens: int  # in the reply


@dataclass(frozen=True)
class ProbeInputs:
    """This is everything that validation runs on an engine."""

    sequences: list[list[int]]
    first_scored: int  # the first position of a sequence whose logits are scored
    text: TextInputs
    prompts: Sequence[Prompt]
    stops: tuple[int, ...]  # the ids that end a sample reply
    vocab_size: int  # logits beyond it are padding
    long_chunks: list[list[int]]  # one long sequence, in the chunks in which it is fed
    images: Mapping[Path, Image]  # by the vision file that is to encode each


@dataclass(frozen=True)
class EngineResults:
    """This holds all that the engine computed besides the scored logits. It is sent last."""

    engine: dict[str, Any]  # the manifest's `engine` entry
    replay_logits: Logits  # at the start of the first sequence
    prefill_logits: Logits  # of a few tokens that were fed at once
    stepwise_logits: Logits  # of the same tokens, fed one by one
    replies: dict[str, list[int]]  # by the prompt's text
    text: TextResults
    tokens_per_second: float
    long_logits: Logits | None  # at the end of the long sequence
    image_embeddings: dict[Path, Embeddings]


def probe_engine(
    artifact: Artifact, options: EngineOptions, inputs: ProbeInputs
) -> Iterator[Logits | EngineResults]:
    """Yield each sequence's scored logits separately, as they are large, and then the rest."""
    engine = artifact.format.engine(artifact.path, options)
    about = engine.describe()
    for index, sequence in enumerate(inputs.sequences):
        logits = engine.score(sequence[:-1])  # the last id is only a label
        yield logits[inputs.first_scored :]
        if index == 0:
            replay_logits = logits[:REPLAYED_TOKENS].copy()

    ids = inputs.sequences[0][:-1][: 3 * STEPWISE_TOKENS]
    start = max(1, len(ids) - STEPWISE_TOKENS)
    prefill_logits = engine.score(ids)[start:]
    engine.score(ids[:start])
    speed_prompt = ids[: min(8, engine.context // 4)]
    yield EngineResults(
        about,
        replay_logits,
        prefill_logits,
        stepwise_logits=np.stack([engine.step(token) for token in ids[start:]]),
        replies={prompt.text: _greedy_reply(engine, prompt, inputs) for prompt in inputs.prompts},
        text=observe_text(engine, inputs.text),
        tokens_per_second=engine.decode_speed(speed_prompt, min(SPEED_TOKENS, engine.context // 2)),
        long_logits=_long_logits(engine, inputs.long_chunks) if inputs.long_chunks else None,
        image_embeddings={p: engine.embed_image(p, image) for p, image in inputs.images.items()},
    )


def probe_logits(
    artifact: Artifact, options: EngineOptions, sequences: list[list[int]], first_scored: int
) -> Iterator[Logits]:
    """Yield only the scored logits of each sequence."""
    engine = artifact.format.engine(artifact.path, options)
    return (engine.score(sequence[:-1])[first_scored:] for sequence in sequences)


def _greedy_reply(engine: Engine, prompt: Prompt, inputs: ProbeInputs) -> list[int]:
    reply = [int(engine.score(prompt.ids)[-1, : inputs.vocab_size].argmax())]
    while len(reply) < prompt.max_tokens and reply[-1] not in inputs.stops:
        reply.append(int(engine.step(reply[-1])[: inputs.vocab_size].argmax()))
    return reply


def _long_logits(engine: Engine, chunks: list[list[int]]) -> Logits:
    engine.reserve(sum(map(len, chunks)))
    return np.stack([engine.eval(chunk).copy() for chunk in chunks][-LONG_STEPS:])
