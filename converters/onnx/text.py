"""onnxruntime-genai's tokenizer."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import onnxruntime_genai as genai

from converters.engine_text import Messages


class OnnxText:
    def __init__(self, model: Any) -> None:
        self.tokenizer = genai.Tokenizer(model)

    def encode(self, text: str) -> list[int]:
        return [int(token) for token in self.tokenizer.encode(text)]

    def encode_chat(self, messages: Messages) -> list[int]:
        prompt = self.tokenizer.apply_chat_template(
            json.dumps(messages), add_generation_prompt=True
        )
        return self.encode(prompt)

    def prefix(self) -> list[int]:
        self.tokenizer.update_options(add_special_tokens="true")
        whole = self.encode("a")
        self.tokenizer.update_options(add_special_tokens="false")
        return whole[: len(whole) - len(self.encode("a"))]

    def decode(self, ids: Sequence[int]) -> str:
        return "".join(map(self.tokenizer.create_stream().decode, ids))


def without_weights(folder: Path) -> OnnxText:
    return OnnxText(str(folder))
