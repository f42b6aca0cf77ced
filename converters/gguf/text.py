"""llama.cpp's tokenizer."""

import ctypes
from collections.abc import Sequence
from pathlib import Path

import llama_cpp
from llama_cpp.llama_chat_format import Jinja2ChatFormatter

from converters.engine_text import Messages

LONGEST_PIECE = 4096


class LlamaCppText:
    def __init__(self, llama: llama_cpp.Llama) -> None:
        self.llama = llama
        self.vocabulary = llama_cpp.llama_model_get_vocab(llama.model)
        self.room = ctypes.create_string_buffer(LONGEST_PIECE)

    def encode(self, text: str) -> list[int]:
        return self.llama.tokenize(text.encode(), add_bos=False, special=True)

    def encode_chat(self, messages: Messages) -> list[int]:
        bos, eos = (
            self._piece(token, special=True).decode()
            for token in (self.llama.token_bos(), self.llama.token_eos())
        )
        formatter = Jinja2ChatFormatter(self.llama.metadata["tokenizer.chat_template"], eos, bos)
        chat = formatter(messages=messages)  # type: ignore[arg-type]
        return self.llama.tokenize(chat.prompt.encode(), not chat.added_special, special=True)

    def prefix(self) -> list[int]:
        return self.llama.tokenize(b"")

    def decode(self, ids: Sequence[int]) -> str:
        return b"".join(map(self._piece, ids)).decode(errors="replace")

    def _piece(self, token: int, special: bool = False) -> bytes:
        """`Llama.detokenize` garbles a piece of over 32 bytes."""
        room = (self.room, len(self.room))
        size = llama_cpp.llama_token_to_piece(self.vocabulary, token, *room, 0, special)
        return ctypes.string_at(self.room, max(size, 0))


def without_weights(folder: Path) -> LlamaCppText:
    (path,) = folder.glob("*.gguf")
    return LlamaCppText(llama_cpp.Llama(str(path), vocab_only=True, verbose=False))
