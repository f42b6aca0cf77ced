"""onnxruntime-genai's tokenizer."""

import json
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

    def printed(self, token: int) -> str:
        return str(self.tokenizer.create_stream().decode(token))
