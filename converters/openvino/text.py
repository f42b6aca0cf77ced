"""openvino-genai's tokenizer."""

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

    def printed(self, token: int) -> str:
        return str(self.tokenizer.decode([token]))
