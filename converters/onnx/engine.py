"""onnxruntime-genai."""

import json
from collections.abc import Sequence
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime_genai as genai

from converters.files import read_json
from converters.onnx import GENAI_CONFIG
from converters.running.codec import TextCodec, folder_codec
from converters.running.engine import (
    Engine,
    EngineOptions,
    EngineText,
    Logits,
    chosen_device,
    short_context,
    tokens_per_second,
)
from converters.tokenizer.template import Messages, Tools

EMPTY_MODEL = '<ir_version: 10, opset_import: ["": 21]> empty (float[1] x) => (float[1] x) {}'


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


class OnnxRuntimeGenAI(Engine):
    def __init__(self, folder: Path, options: EngineOptions) -> None:
        self.folder, self.described = folder, read_json(folder / GENAI_CONFIG)["model"]
        declared = self.described["context_length"]
        self.context, self.longest = options.context(declared), options.longest(declared)
        self.short_context = short_context(folder, declared)
        self.built_for = own = built_for(self.described)
        present = list(filter(has_provider, dict.fromkeys(("cpu", "cuda", "dml", own))))
        usual = own if own in present else "cpu"
        self.device = chosen_device(options.device or usual, present, "onnxruntime-genai")
        self.continues = self.device != "dml"  # whether a generator takes ids a second time
        if self.device == "cpu":
            keys = ("num_hidden_layers", "num_key_value_heads", "head_size")
            values = 2 * prod(self.described["decoder"].get(key, 0) for key in keys)
            self.cache_bytes_per_token = values * (4 if own == "cpu" else 2)
        config = genai.Config(str(folder))
        if self.device != own:
            config.clear_providers()
            if self.device != "cpu":
                config.append_provider(self.device)
        self.model = genai.Model(config)
        self._begin()

    @staticmethod
    def text_alone(folder: Path) -> EngineText:
        """DirectML's release makes a tokenizer only from a model, so it gets an empty one."""
        from onnx.parser import parse_model

        config, graph = genai.Config(str(folder)), parse_model(EMPTY_MODEL).SerializeToString()
        config.clear_providers()
        config.overlay(json.dumps({"model": {"decoder": {"filename": "empty"}}}))
        config.add_model_data("empty", graph)
        return OnnxText(genai.Model(config))

    def text(self) -> EngineText:
        return OnnxText(self.model)

    def codec(self) -> TextCodec:
        return folder_codec(self.folder, self.described.get("eos_token_id"))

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

    def _begin(self, ids: Sequence[int] = (), **search: Any) -> None:
        self.generator: Any = None  # free its cache first
        parameters = genai.GeneratorParams(self.model)
        parameters.set_search_options(max_length=self.context, do_sample=False, **search)
        self.generator, self.ids = genai.Generator(self.model, parameters), list(ids)
        if ids:
            self.generator.append_tokens(np.array(ids, np.int32))

    def reserve(self, context: int) -> None:
        self.context = context
        self._begin()

    def rewind(self, length: int) -> None:
        if self.continues and length < len(self.ids):
            self.generator.rewind_to(length)
            del self.ids[length:]
        elif length < len(self.ids):
            self._begin()

    def read(self, ids: Sequence[int]) -> Logits:
        first = not self.ids
        self.ids += ids
        if self.continues or first:
            self.generator.append_tokens(np.array(ids, np.int32))
        elif ids[0] in np.ravel(self.described["eos_token_id"]):
            self._begin(self.ids)  # as the engine's own choice it would end the sequence
        else:
            (token,) = ids  # DirectML takes a further id only as the engine's own choice
            force_token(self.generator, token)
            return np.asarray(self.generator.get_logits()[0, -1], np.float32)
        # A millisecond sooner than get_logits.
        return np.asarray(self.generator.get_output("logits")[0, -1], np.float32)

    def start(self, ids: Sequence[int]) -> Logits:
        self._begin(ids)
        logits = np.array(self.generator.get_output("logits")[0], np.float32)
        if len(logits) == len(ids):
            return logits
        # Some exporters keep only the last position's logits.
        self._begin()
        return np.stack(list(map(self.step, ids)))

    def stops_on(self, token: int) -> bool:
        self._begin([token])
        force_token(self.generator, token)
        return bool(self.generator.is_done())

    def decode_speed(self, ids: Sequence[int], count: int) -> float:
        self._begin(ids, min_length=len(ids) + count)
        return tokens_per_second(self.generator.generate_next_token() for _ in range(count))


class OnnxText:
    def __init__(self, model: Any) -> None:
        self.tokenizer = genai.Tokenizer(model)

    def encode(self, text: str) -> list[int]:
        return [int(token) for token in self.tokenizer.encode(text)]

    def encode_chat(self, messages: Messages, tools: Tools | None = None) -> list[int]:
        prompt = self.tokenizer.apply_chat_template(
            json.dumps(messages),
            tools=json.dumps(tools) if tools else None,
            add_generation_prompt=True,
        )
        return self.encode(prompt)

    def prefix(self) -> list[int]:
        self.tokenizer.update_options(add_special_tokens="true")
        whole = self.encode("a")
        self.tokenizer.update_options(add_special_tokens="false")
        return whole[: len(whole) - len(self.encode("a"))]

    def decode(self, ids: Sequence[int]) -> str:
        return "".join(map(self.tokenizer.create_stream().decode, ids))
