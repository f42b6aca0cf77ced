"""PowerInfer's tokenizer."""

from collections.abc import Mapping, Sequence
from datetime import date
from typing import Any

from converters.checkpoint.template import render_chat
from converters.engine_text import Messages
from converters.lexicon import spelled_ids
from converters.powerinfer.library import Loaded
from converters.powerinfer.session import lexicon


class PowerInferText:
    def __init__(self, loaded: Loaded, keys: Mapping[str, Any]) -> None:
        self.loaded, self.lexicon = loaded, lexicon(loaded, keys)

    def encode(self, text: str) -> list[int]:
        return spelled_ids(self.lexicon, text)

    def encode_chat(self, messages: Messages) -> list[int]:
        """The engine has no chat path; this is that of `quantkiln chat`."""
        known = self.lexicon
        template = known.template or ""
        return self.encode(
            render_chat(template, messages, True, known.bos, known.eos, date.today())
        )

    def prefix(self) -> list[int]:
        return list(self.lexicon.prefix)

    def decode(self, ids: Sequence[int]) -> str:
        return b"".join(self.lexicon.pieces[token] for token in ids).decode(errors="replace")
