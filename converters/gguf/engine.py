"""llama.cpp, through llama-cpp-python."""

from collections.abc import Sequence
from importlib.metadata import version
from itertools import islice
from pathlib import Path
from typing import Any

import llama_cpp

from converters.engine import EngineSettings, Logits, tokens_per_second
from converters.gguf.text import LlamaCppText


class LlamaCpp:
    def __init__(self, path: Path, settings: EngineSettings) -> None:
        self.settings = settings
        self.llama = llama_cpp.Llama(
            str(path),
            n_ctx=settings.context,
            n_threads=settings.threads,
            n_threads_batch=settings.threads,
            logits_all=True,
            verbose=False,
        )
        self.vocabulary = llama_cpp.llama_model_get_vocab(self.llama.model)
        self.text = LlamaCppText(self.llama)

    def about(self) -> dict[str, Any]:
        return {
            "name": "llama-cpp-python",
            "version": version("llama-cpp-python"),
            "device": "cpu",
            "settings": {"threads": self.settings.threads, "context": self.llama.n_ctx()},
        }

    def start(self, ids: Sequence[int]) -> Logits:
        self.llama.reset()
        self.llama.eval(ids)
        return self.llama.scores[: len(ids)].copy()

    def step(self, token: int) -> Logits:
        self.llama.eval([token])
        return self.llama.scores[self.llama.n_tokens - 1].copy()

    def stops_on(self, token: int) -> bool:
        return bool(llama_cpp.llama_vocab_is_eog(self.vocabulary, token))

    def decode_speed(self, ids: Sequence[int], count: int) -> float:
        self.llama.reset()
        return tokens_per_second(islice(self.llama.generate(ids, temp=0), count))
