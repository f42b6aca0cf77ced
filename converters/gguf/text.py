"""llama.cpp's tokenizer."""

import llama_cpp
from llama_cpp.llama_chat_format import Jinja2ChatFormatter

from converters.engine_text import Messages


class LlamaCppText:
    def __init__(self, llama: llama_cpp.Llama) -> None:
        self.llama = llama

    def encode(self, text: str) -> list[int]:
        return self.llama.tokenize(text.encode(), add_bos=False, special=True)

    def encode_chat(self, messages: Messages) -> list[int]:
        bos, eos = (
            self.llama.detokenize([token], special=True).decode()
            for token in (self.llama.token_bos(), self.llama.token_eos())
        )
        formatter = Jinja2ChatFormatter(self.llama.metadata["tokenizer.chat_template"], eos, bos)
        chat = formatter(messages=messages)  # type: ignore[arg-type]
        return self.llama.tokenize(chat.prompt.encode(), not chat.added_special, special=True)

    def printed(self, token: int) -> str:
        return self.llama.detokenize([token]).decode(errors="replace")
