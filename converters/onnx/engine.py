"""This engine runs an ONNX folder on onnxruntime-genai."""

import json
from collections.abc import Iterator, Sequence
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime_genai as genai

from converters.files import read_json
from converters.onnx import GENAI_CONFIG
from converters.runtime.codec import TextCodec, load_codec
from converters.runtime.engine import Engine, EngineOptions, EngineTokenizer, Logits, chosen_device
from converters.tokenizer.template import Messages, Tools

EMPTY_MODEL = '<ir_version: 10, opset_import: ["": 21]> empty (float[1] x) => (float[1] x) {}'


def _configured_provider(genai_config: dict[str, Any]) -> str:
    """Return the execution provider that the model was built for."""
    options = genai_config["decoder"].get("session_options", {}).get("provider_options", [])
    return str(next((name.lower() for option in options for name in option), "cpu"))


def _available_providers(*names: str) -> list[str]:
    checks = {name: getattr(genai, f"is_{name}_available", None) for name in names}
    return [name for name, check in checks.items() if name == "cpu" or (check and check())]


def _force_token(generator: Any, token: int) -> None:
    """Make the generator sample this token next."""
    forced = np.zeros_like(generator.get_logits())
    forced[..., token] = 100
    generator.set_logits(forced)
    generator.generate_next_token()


class OnnxRuntimeGenAI(Engine):
    def __init__(self, folder: Path, options: EngineOptions) -> None:
        self.folder = folder
        self.genai_config = read_json(folder / GENAI_CONFIG)["model"]
        declared = self.genai_config["context_length"]
        self.context, self.max_context = options.context(declared), options.max_context(declared)
        hf_config = read_json(folder / "config.json")
        self.short_context = int(hf_config.get("original_max_position_embeddings", declared))
        self.built_for = _configured_provider(self.genai_config)
        available = _available_providers("cpu", "cuda", "dml", self.built_for)
        default = self.built_for if self.built_for in available else "cpu"
        self.device = chosen_device(options.device or default, available, "onnxruntime-genai")
        # DirectML allows only one `append_tokens`, and a recurrent state cannot be rewound.
        recurrent = "past_recurrent_names" in self.genai_config["decoder"].get("inputs", {})
        self.continues = self.device != "dml" and not recurrent
        if self.device == "cpu":
            keys = ("num_hidden_layers", "num_key_value_heads", "head_size")
            values = 2 * prod(self.genai_config["decoder"].get(key, 0) for key in keys)
            self.cache_bytes_per_token = values * (4 if self.built_for == "cpu" else 2)
        config = genai.Config(str(folder))
        if self.device != self.built_for:
            config.clear_providers()
            if self.device != "cpu":
                config.append_provider(self.device)
        self.model = genai.Model(config)
        self._reset()

    @staticmethod
    def load_tokenizer(folder: Path) -> EngineTokenizer:
        """Load the tokenizer with an empty graph, since DirectML's release requires a model."""
        from onnx.parser import parse_model

        config = genai.Config(str(folder))
        config.clear_providers()
        config.overlay(json.dumps({"model": {"decoder": {"filename": "empty"}}}))
        config.add_model_data("empty", parse_model(EMPTY_MODEL).SerializeToString())
        return OnnxTokenizer(genai.Model(config))

    def native_tokenizer(self) -> EngineTokenizer:
        return OnnxTokenizer(self.model)

    def codec(self) -> TextCodec:
        return load_codec(self.folder, self.genai_config.get("eos_token_id"))

    def describe(self) -> dict[str, Any]:
        info = {
            "name": "onnxruntime-genai",
            "version": genai.__version__,
            "device": self.device,
            "settings": {"max_length": self.context},
        }
        if self.device != self.built_for:
            info["note"] = f"Built for {self.built_for}, which is absent here: scored on the CPU."
        return info

    def _reset(self, ids: Sequence[int] = (), **search: Any) -> None:
        self.generator: Any = None  # free the old KV cache first
        parameters = genai.GeneratorParams(self.model)
        parameters.set_search_options(max_length=self.context, do_sample=False, **search)
        self.generator, self.ids = genai.Generator(self.model, parameters), list(ids)
        if ids:
            self.generator.append_tokens(np.array(ids, np.int32))

    def reserve(self, context: int) -> None:
        self.context = context
        self._reset()

    def rewind(self, length: int) -> None:
        if self.continues and length < len(self.ids):
            self.generator.rewind_to(length)
            del self.ids[length:]
        elif length < len(self.ids):
            self._reset()

    def eval(self, ids: Sequence[int]) -> Logits:
        is_prompt = not self.ids
        self.ids += ids
        if self.device != "dml" or is_prompt:
            self.generator.append_tokens(np.array(ids, np.int32))
        elif ids[0] in np.ravel(self.genai_config["eos_token_id"]):
            self._reset(self.ids)  # forcing a stop token would end the sequence
        else:
            (token,) = ids  # after the prompt, DirectML only takes tokens that it sampled
            _force_token(self.generator, token)
            return np.asarray(self.generator.get_logits()[0, -1], np.float32)
        # This is a millisecond faster than `get_logits`.
        return np.asarray(self.generator.get_output("logits")[0, -1], np.float32)

    def score(self, ids: Sequence[int]) -> Logits:
        self._reset(ids)
        logits = np.array(self.generator.get_output("logits")[0], np.float32)
        if len(logits) == len(ids):
            return logits
        # Some exporters keep only the last position's logits.
        self._reset()
        return np.stack(list(map(self.step, ids)))

    def stops_on(self, token: int) -> bool:
        self._reset([token])
        _force_token(self.generator, token)
        return bool(self.generator.is_done())

    def greedy_steps(self, ids: Sequence[int], count: int) -> Iterator[object]:
        self._reset(ids, min_length=len(ids) + count)
        return (self.generator.generate_next_token() for _ in range(count))


class OnnxTokenizer:
    def __init__(self, model: Any) -> None:
        self.tokenizer = genai.Tokenizer(model)

    def encode(self, text: str) -> list[int]:
        return [int(token) for token in self.tokenizer.encode(text)]

    def encode_chat(self, messages: Messages, tools: Tools | None = None) -> list[int]:
        chat, specs = json.dumps(messages), json.dumps(tools) if tools else None
        prompt = self.tokenizer.apply_chat_template(chat, tools=specs, add_generation_prompt=True)
        return self.encode(prompt)

    def prefix(self) -> list[int]:
        self.tokenizer.update_options(add_special_tokens="true")
        with_prefix = self.encode("a")
        self.tokenizer.update_options(add_special_tokens="false")
        return with_prefix[: len(with_prefix) - len(self.encode("a"))]

    def decode(self, ids: Sequence[int]) -> str:
        return "".join(map(self.tokenizer.create_stream().decode, ids))
