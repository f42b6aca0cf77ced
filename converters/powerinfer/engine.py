"""PowerInfer, from the user's own build."""

from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from converters.engine import EngineSettings, Logits, tokens_per_second
from converters.powerinfer.library import Loaded
from converters.powerinfer.reader import read_file
from converters.powerinfer.text import PowerInferText


class PowerInfer:
    def __init__(self, path: Path, settings: EngineSettings) -> None:
        self.file, self.settings = read_file(path), settings
        # Its threads add into one output without a lock, so only one gives repeatable logits.
        self.loaded = Loaded(path, settings.context, threads=1, all_logits=True)
        self.text = PowerInferText(self.loaded, self.file.keys)

    def about(self) -> dict[str, Any]:
        return {
            "name": "PowerInfer",
            "version": "(own build)",
            "device": self.loaded.device,
            "settings": {
                "threads": self.loaded.threads,
                "threads for speed": self.settings.threads,
                "context": self.settings.context,
                "threshold": self.file.threshold,
            },
        }

    def start(self, ids: Sequence[int]) -> Logits:
        self.loaded.length = 0
        return self.loaded.read(ids)

    def step(self, token: int) -> Logits:
        return self.loaded.read([token])[0]

    def stops_on(self, token: int) -> bool:
        return token == self.loaded.eos

    def decode_speed(self, ids: Sequence[int], count: int) -> float:
        def steps() -> Iterator[None]:
            logits = self.start(ids)[-1]
            while True:
                yield None
                logits = self.step(int(logits.argmax()))

        self.loaded.use_threads(self.settings.threads)
        speed = tokens_per_second(islice(steps(), count))
        self.loaded.use_threads(1)
        return speed
