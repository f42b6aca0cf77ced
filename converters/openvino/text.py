"""openvino-genai's tokenizer."""

from collections.abc import Sequence
from pathlib import Path

import openvino_genai as genai

from converters.engine_text import Messages


class OpenVinoText:
    def __init__(self, folder: Path) -> None:
        self.tokenizer = genai.Tokenizer(folder)

    def encode(self, text: str) -> list[int]:
        return list(
            self.tokenizer.encode(text, add_special_tokens=False).input_ids.data[0].tolist()
        )

    def encode_chat(self, messages: Messages) -> list[int]:
        return self.encode(self.tokenizer.apply_chat_template(messages, add_generation_prompt=True))

    def prefix(self) -> list[int]:
        whole = self.tokenizer.encode("a", add_special_tokens=True).input_ids.data[0].tolist()
        return list(whole[: len(whole) - len(self.encode("a"))])

    def decode(self, ids: Sequence[int]) -> str:
        return str(self.tokenizer.decode(list(ids)))


def without_weights(folder: Path) -> OpenVinoText:
    return OpenVinoText(folder)
