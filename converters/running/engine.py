"""What validation, chat and the server ask of a stock engine."""

import os
import platform
import subprocess
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import psutil
from numpy.typing import NDArray

from converters.errors import InputError
from converters.files import read_json
from converters.running.codec import TextCodec
from converters.tokenizer.template import Messages, Tools

Logits = NDArray[np.float32]
LONGEST_TIMING = 10  # seconds
# Engines allocate their cache for the whole context, which some models put at 131,072.
USUAL_CONTEXT, LONGEST_CONTEXT = 4096, 32768


def usual_threads() -> int:
    """One for each core that this process may use. Engines spin, so more would starve them."""
    if (platform.system(), platform.machine()) == ("Darwin", "arm64"):
        # All threads wait for the slowest, so the efficiency cores are left out.
        return int(subprocess.check_output(["/usr/sbin/sysctl", "-n", "hw.perflevel0.physicalcpu"]))
    limited = hasattr(os, "sched_getaffinity")
    allowed = len(os.sched_getaffinity(0)) if limited else psutil.cpu_count()
    return int(min(psutil.cpu_count(logical=False) or 1, allowed))


@dataclass(frozen=True)
class EngineOptions:
    """None leaves the choice to the artifact."""

    max_length: int | None = None
    device: str | None = None
    gpu_layers: int | None = None
    threads: int = field(default_factory=usual_threads)
    scoring: bool = False  # `start` will be called; a length past the artifact's is cut short
    float32: bool = False  # switch off any reduced precision that the engine would choose

    def context(self, declared: int) -> int:
        if self.max_length and self.max_length > declared and not self.scoring:
            raise InputError(f"--max-length: this model takes {declared} tokens at most.")
        return min(declared, self.max_length or USUAL_CONTEXT)

    def longest(self, declared: int) -> int:
        return min(declared, self.max_length or LONGEST_CONTEXT)


class EngineText(Protocol):
    """The engine's own tokenizer."""

    def encode(self, text: str) -> list[int]:
        """With special tokens recognised, and no prefix added."""

    def encode_chat(self, messages: Messages, tools: Tools | None = None) -> list[int]:
        """The ids that the engine's own chat path makes of a prompt."""

    def prefix(self) -> list[int]:
        """What the engine puts before a plain prompt, when it is asked for special tokens."""

    def decode(self, ids: Sequence[int]) -> str:
        """What a user would see of these ids."""


class Engine(ABC):
    """One sequence on one device."""

    context: int
    longest = 0  # to which `reserve` may grow the context, where the user has set none
    cache_bytes_per_token = 0  # of main memory, where `reserve` allocates the KV cache at once
    short_context: int  # past it, longrope turns the whole sequence by other angles
    device: str
    continues = True  # whether it can rewind, and read more than one id after the start
    takes_gpu_layers = False

    @abstractmethod
    def __init__(self, path: Path, options: EngineOptions) -> None: ...

    @staticmethod
    def text_alone(folder: Path) -> EngineText:
        """Of what `Converter.write_tokenizer` wrote."""
        raise NotImplementedError

    @abstractmethod
    def text(self) -> EngineText: ...

    @abstractmethod
    def codec(self) -> TextCodec: ...

    @abstractmethod
    def about(self) -> dict[str, Any]:
        """Its name, version, device and settings."""

    @abstractmethod
    def rewind(self, length: int) -> None:
        """Forget all but the first `length` ids."""

    @abstractmethod
    def read(self, ids: Sequence[int]) -> Logits:
        """Add ids to the sequence; the logits [vocabulary] after the last, until the next call."""

    @abstractmethod
    def start(self, ids: Sequence[int]) -> Logits:
        """Begin a new sequence; logits [len(ids), vocabulary]."""

    @abstractmethod
    def stops_on(self, token: int) -> bool: ...

    def reserve(self, context: int) -> None:
        """Begin a new sequence, which may grow so long. If that fails, the engine is unusable
        until another call succeeds."""
        self.context = context
        self.rewind(0)

    def step(self, token: int) -> Logits:
        return self.read([token]).copy()

    def decode_speed(self, ids: Sequence[int], count: int) -> float:
        """Tokens per second over `count` greedy steps after a prompt."""

        def steps(unread: Sequence[int]) -> Iterator[None]:
            self.rewind(0)
            for _ in range(count):
                unread = [int(self.read(unread).argmax())]
                yield None

        return tokens_per_second(steps(ids))


def tokens_per_second(steps: Iterable[object]) -> float:
    """The pace of a generation loop after its first step, which also reads the prompt."""
    times: list[float] = []
    for _ in steps:
        times.append(time.perf_counter())
        if len(times) > 3 and times[-1] - times[0] > LONGEST_TIMING:
            break
    return 1 / float(np.median(np.diff(times)))


def short_context(folder: Path, context: int) -> int:
    return int(read_json(folder / "config.json").get("original_max_position_embeddings", context))


def chosen_device(wanted: str, present: Sequence[str], engine: str) -> str:
    """`GPU` also names `GPU.0`."""
    for device in present:
        if wanted.lower() in (device.lower(), device.lower().partition(".")[0]):
            return device
    raise InputError(
        f"--device: {engine} has no {wanted!r:.40} here. Choose from: {', '.join(present)}."
    )
