"""What validation asks of a stock engine. Each format's `engine` module has one."""

import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from converters.engine_text import EngineText

Logits = NDArray[np.float32]
LONGEST_TIMING = 10  # seconds


@dataclass(frozen=True)
class EngineSettings:
    context: int
    threads: int
    float32: bool = False  # switch off the reduced precision that OpenVINO uses by default


class Engine(Protocol):
    @property
    def text(self) -> EngineText: ...

    def about(self) -> dict[str, Any]:
        """Its name, version, device and settings."""

    def start(self, ids: Sequence[int]) -> Logits:
        """Begin a new sequence; logits [len(ids), vocabulary]."""

    def step(self, token: int) -> Logits:
        """Add one id to the sequence; logits [vocabulary]."""

    def stops_on(self, token: int) -> bool: ...

    def decode_speed(self, ids: Sequence[int], count: int) -> float:
        """Tokens per second over `count` greedy steps after a prompt."""


def tokens_per_second(steps: Iterable[object]) -> float:
    """The pace of a generation loop after its first step, which also reads the prompt."""
    times: list[float] = []
    for _ in steps:
        times.append(time.perf_counter())
        if len(times) > 3 and times[-1] - times[0] > LONGEST_TIMING:
            break
    return 1 / float(np.median(np.diff(times)))
