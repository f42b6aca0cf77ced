"""Validation, chat and the server run every format through the `Engine` interface."""

import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from converters.errors import InputError
from converters.runtime.codec import TextCodec
from converters.threads import default_threads
from converters.tokenizer.template import Messages, Tools

Logits = NDArray[np.float32]
Embeddings = NDArray[np.float32]
Image = NDArray[np.uint8]  # [height, width, colours]
MAX_TIMING_SECONDS = 10
# Engines allocate the KV cache for the whole context, and some models declare 131,072 tokens. So
# the context starts small, and grows on demand.
DEFAULT_CONTEXT = 4096
DEFAULT_MAX_CONTEXT = 32768


class EngineLostError(RuntimeError):
    """The engine cannot be used again."""


@dataclass(frozen=True)
class EngineOptions:
    """These options say how to load an engine. None selects the artifact's default."""

    max_length: int | None = None
    device: str | None = None
    gpu_layers: int | None = None
    threads: int = field(default_factory=default_threads)
    scoring: bool = False  # enables `Engine.score`, and clamps `max_length` to the model's
    float32: bool = False  # switch off any reduced precision that the engine would choose

    def context(self, declared: int) -> int:
        """Return the context length to start with, for a model that declares that many tokens."""
        if self.max_length and self.max_length > declared and not self.scoring:
            raise InputError(f"--max-length: this model takes {declared} tokens at most.")
        return min(declared, self.max_length or DEFAULT_CONTEXT)

    def max_context(self, declared: int) -> int:
        """Return the length to which the context may grow."""
        return min(declared, self.max_length or DEFAULT_MAX_CONTEXT)


class EngineTokenizer(Protocol):
    """This is the tokenizer built into an engine. Validation compares it with the source's."""

    def encode(self, text: str) -> list[int]:
        """Tokenize a text. Special tokens are recognised, and no prefix is added."""

    def encode_chat(self, messages: Messages, tools: Tools | None = None) -> list[int]:
        """Apply the chat template and tokenize the prompt, as the engine's own chat API does."""

    def prefix(self) -> list[int]:
        """Return the ids, such as BOS, that the engine adds before a plain prompt."""

    def decode(self, ids: Sequence[int]) -> str:
        """Return the text that a user would see for these ids."""


class Engine(ABC):
    """An engine runs an artifact on one device, and holds the KV cache of one sequence."""

    context: int  # the current context length, in tokens
    max_context = 0  # the length to which `reserve` may grow the context
    cache_bytes_per_token = 0  # the RAM that `reserve` allocates up front; 0 if none or unknown
    short_context: int  # past this length, longrope applies its long factors to the whole sequence
    device: str
    # If false, the engine can only rewind to 0, and takes one token at a time after the prompt.
    continues = True
    takes_gpu_layers = False

    @abstractmethod
    def __init__(self, path: Path, options: EngineOptions) -> None: ...

    @staticmethod
    def load_tokenizer(folder: Path) -> EngineTokenizer:
        """Load the tokenizer that `Converter.write_tokenizer` wrote, without a model."""
        raise NotImplementedError

    @abstractmethod
    def native_tokenizer(self) -> EngineTokenizer: ...

    @abstractmethod
    def codec(self) -> TextCodec: ...

    @abstractmethod
    def describe(self) -> dict[str, Any]:
        """Return the engine's name, version, device and settings, for the manifest."""

    @abstractmethod
    def rewind(self, length: int) -> None:
        """Truncate the sequence and its KV cache to `length` tokens."""

    @abstractmethod
    def eval(self, ids: Sequence[int]) -> Logits:
        """Append the ids to the sequence, and return the last position's logits [vocabulary].

        The next call may overwrite the array.
        """

    @abstractmethod
    def score(self, ids: Sequence[int]) -> Logits:
        """Start a new sequence, and return every position's logits [len(ids), vocabulary]."""

    @abstractmethod
    def stops_on(self, token: int) -> bool:
        """Return whether the engine's own generation loop stops at this token."""

    def embed_image(self, vision_file: Path, image: Image) -> Embeddings:
        """Return what the language model reads for an image, or for its first tile."""
        raise NotImplementedError

    def reserve(self, context: int) -> None:
        """Resize the context, and start a new sequence.

        If this fails, the engine is unusable until another call succeeds.
        """
        self.context = context
        self.rewind(0)

    def step(self, token: int) -> Logits:
        """Append one token, and return a copy of the logits."""
        return self.eval([token]).copy()

    def greedy_steps(self, ids: Sequence[int], count: int) -> Iterator[object]:
        """Decode `count` tokens after the prompt `ids`, and yield after each one.

        An engine that has a generation loop of its own overrides this, so that its loop is timed.
        """
        self.rewind(0)
        for _ in range(count):
            ids = [int(self.eval(ids).argmax())]
            yield ids

    def decode_speed(self, ids: Sequence[int], count: int) -> float:
        """Return the median tokens per second of `greedy_steps`, not counting the prefill."""
        times: list[float] = []
        for _ in self.greedy_steps(ids, count):
            times.append(time.perf_counter())
            if len(times) > 3 and times[-1] - times[0] > MAX_TIMING_SECONDS:
                break
        return 1 / float(np.median(np.diff(times)))


def chosen_device(name: str, available: Sequence[str], engine: str) -> str:
    """Return the available device that was requested. `GPU` also matches `GPU.0`."""
    for device in available:
        if name.lower() in (device.lower(), device.lower().partition(".")[0]):
            return device
    raise InputError(
        f"--device: {engine} has no {name!r:.40} here. Choose from: {', '.join(available)}."
    )
