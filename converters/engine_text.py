"""What validation asks of an engine's tokenizer. Each format's `text` module has one."""

from typing import Protocol

Messages = list[dict[str, str]]


class EngineText(Protocol):
    def encode(self, text: str) -> list[int]:
        """Ids from the engine's own tokenizer, special tokens recognised, no prefix added."""

    def encode_chat(self, messages: Messages) -> list[int]:
        """The ids that the engine's own chat path makes of a prompt."""

    def printed(self, token: int) -> str:
        """What a user would see of this id."""
