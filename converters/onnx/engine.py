"""onnxruntime-genai."""

import json
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime_genai as genai

from converters.engine import EngineSettings, Logits, tokens_per_second
from converters.onnx.text import OnnxText


def built_for(described: dict[str, Any]) -> str:
    options = described["decoder"].get("session_options", {}).get("provider_options", [])
    return str(next((name.lower() for option in options for name in option), "cpu"))


def has_provider(name: str) -> bool:
    return name == "cpu" or bool(getattr(genai, f"is_{name}_available", lambda: False)())


def force_token(generator: Any, token: int) -> None:
    """Make it the engine's own next choice."""
    forced = np.zeros_like(generator.get_logits())
    forced[..., token] = 100
    generator.set_logits(forced)
    generator.generate_next_token()


class OnnxRuntimeGenAI:
    def __init__(self, folder: Path, settings: EngineSettings) -> None:
        self.folder = folder
        self.described = json.loads((folder / "genai_config.json").read_bytes())["model"]
        self.context = min(settings.context, self.described["context_length"])
        self.device = self.built_for = built_for(self.described)
        config = genai.Config(str(folder))
        if not has_provider(self.built_for):
            config.clear_providers()
            self.device = "cpu"
        self.model = genai.Model(config)
        self.generator: Any = None
        self.continues = self.device != "dml"  # whether a generator takes ids a second time
        self.ids: list[int] = []

    @cached_property
    def text(self) -> OnnxText:
        return OnnxText(self.model)

    def about(self) -> dict[str, Any]:
        about = {
            "name": "onnxruntime-genai",
            "version": genai.__version__,
            "device": self.device,
            "settings": {"max_length": self.context},
        }
        if self.device != self.built_for:
            about["note"] = f"Built for {self.built_for}, which is absent here: scored on the CPU."
        return about

    def _begin(self, ids: Sequence[int], **search: Any) -> None:
        self.generator, self.ids = None, list(ids)  # free its cache first
        parameters = genai.GeneratorParams(self.model)
        parameters.set_search_options(max_length=self.context, do_sample=False, **search)
        self.generator = genai.Generator(self.model, parameters)
        self.generator.append_tokens(np.array(ids, np.int32))

    def _logits(self) -> Logits:
        return np.array(self.generator.get_output("logits")[0], np.float32)

    def start(self, ids: Sequence[int]) -> Logits:
        self._begin(ids)
        logits = self._logits()
        if len(logits) == len(ids):
            return logits
        # Some exporters keep only the last position's logits.
        self._begin(ids[:1])
        return np.stack([self._logits()[-1], *map(self.step, ids[1:])])

    def step(self, token: int) -> Logits:
        self.ids.append(token)
        if self.continues:
            self.generator.append_tokens(np.array([token], np.int32))
        elif token in np.ravel(self.described["eos_token_id"]):
            self._begin(self.ids)  # as the engine's own choice it would end the sequence
        else:
            force_token(self.generator, token)
            return np.array(self.generator.get_logits()[0, -1], np.float32)
        return np.asarray(self._logits()[-1])

    def stops_on(self, token: int) -> bool:
        self._begin([token])
        force_token(self.generator, token)
        return bool(self.generator.is_done())

    def decode_speed(self, ids: Sequence[int], count: int) -> float:
        def steps() -> Iterator[None]:
            self._begin(ids, min_length=len(ids) + count)
            for _ in range(count):
                yield self.generator.generate_next_token()

        return tokens_per_second(steps())
