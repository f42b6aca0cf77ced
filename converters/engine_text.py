"""What validation asks of an engine's tokenizer. Each format's `text` module has one."""

from collections.abc import Sequence
from typing import Protocol

Messages = list[dict[str, str]]


class EngineText(Protocol):
    def encode(self, text: str) -> list[int]:
        """Ids from the engine's own tokenizer, special tokens recognised, no prefix added."""

    def encode_chat(self, messages: Messages) -> list[int]:
        """The ids that the engine's own chat path makes of a prompt."""

    def prefix(self) -> list[int]:
        """What the engine puts before a plain prompt, when it is asked for special tokens."""

    def decode(self, ids: Sequence[int]) -> str:
        """What a user would see of these ids."""
