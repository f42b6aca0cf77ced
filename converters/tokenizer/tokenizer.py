"""A checkpoint's tokenizer, with the special ids and the chat template that go with it."""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import date
from functools import cached_property
from typing import Any

import tokenizers

from converters.errors import InputError
from converters.tokenizer.sentencepiece_model import SPACE
from converters.tokenizer.splitting import rule_of
from converters.tokenizer.steps import encoded
from converters.tokenizer.template import Messages, MessagesRefusedError, Tools, render_chat
from converters.tokenizer.vocabulary import added_spellings, slices_of

# Some templates print the date. Texts that shape a model must not depend on the day of the build.
FIXED_DAY = date(2025, 1, 1)
GREETING = [{"role": "user", "content": "Hello"}]
CHAT: Messages = [
    {"role": "user", "content": "Hello, who are you?"},
    {"role": "assistant", "content": "I am a model."},
    {"role": "user", "content": "你好! What is 12 + 30?"},
]


@dataclass(frozen=True)
class Tokenizer:
    codec: tokenizers.Tokenizer
    prefix: tuple[int, ...]  # starts every input
    stops: tuple[int, ...]  # the first is the end-of-sequence id
    bos: int | None
    unknown: int | None
    padding: int | None
    template: str | None
    as_saved: tokenizers.Tokenizer | None = None  # where tokenizer.json puts spaces otherwise
    saved_template: str | None = None  # before it was fitted to the engines
    tidies: bool = False  # its files let decoding drop the space before punctuation; ours do not
    named_templates: Mapping[str, str] = field(default_factory=dict)  # such as tool_use
    padding_side: str | None = None  # if the checkpoint states one

    @cached_property
    def chats(self) -> bool:
        """Whether there is a template, and it takes a user's turn with no system turn."""
        return self.takes(GREETING)

    def takes(self, messages: Messages, tools: Tools | None = None) -> bool:
        try:
            return bool(self.template and self.chat(messages, tools=tools))
        except MessagesRefusedError:
            return False

    @cached_property
    def sample_chats(self) -> list[Messages]:
        """A conversation that the template takes, and again with whitespace next to each marker."""
        system = [{"role": "system", "content": "Be brief."}]
        for chat in (CHAT, system + CHAT, CHAT[:1], system + CHAT[:1]) if self.template else ():
            with suppress(MessagesRefusedError):
                self.chat(chat)
                return [chat, [turn | {"content": f" {turn['content']}\n"} for turn in chat]]
        return []

    @property
    def size(self) -> int:
        return int(self.codec.get_vocab_size())

    @property
    def adds_space(self) -> bool:
        """Before each stretch of text, as SentencePiece does."""
        return bool(self.codec.encode("a").tokens[-1].startswith(SPACE))

    @cached_property
    def pieces(self) -> list[bytes]:
        return slices_of(self.codec)

    @cached_property
    def rule(self) -> str | None:
        """By which a byte-level vocabulary cuts text, if it is a known one."""
        return rule_of(self.codec)

    @cached_property
    def markers(self) -> list[tokenizers.AddedToken]:
        """The special tokens of a conversation, or with no template the stop tokens."""
        text = "".join([*map(self.chat, self.sample_chats)] or map(self.spelling, self.stops))
        added = sorted(self.codec.get_added_tokens_decoder().items())
        return [token for _, token in added if token.special and token.content in text]

    @property
    def swallows_like_phi3(self) -> bool:
        """The one way in which every engine can let markers swallow whitespace."""
        plain = ("<unk>", "<s>", "<|endoftext|>")
        known = all(self.codec.token_to_id(spelling) is not None for spelling in (*plain, "</s>"))
        swallowing = [marker for marker in self.markers if marker.rstrip]
        alike = all(m.rstrip == (m.content not in plain) and not m.lstrip for m in self.markers)
        return known and alike and bool(swallowing)

    def spec(self) -> dict[str, Any]:
        """The content of a tokenizer.json."""
        return dict(json.loads(self.codec.to_str()))

    @cached_property
    def _added_spellings(self) -> dict[int, str]:
        return added_spellings(self.codec)

    def spelling(self, token: int | None) -> str:
        if token is None:
            return ""
        return self._added_spellings.get(token) or self.codec.id_to_token(token) or ""

    def encode(self, text: str) -> list[int]:
        """Without the prefix."""
        return list(encoded(self.codec, text).ids)

    def readings(self, text: str) -> list[list[int]]:
        """Every right way to encode a text; ours comes first."""
        codecs = filter(None, (self.codec, self.as_saved))
        return [list(encoded(codec, text).ids) for codec in codecs]

    def chat_readings(
        self, messages: Messages, today: date = FIXED_DAY, tools: Tools | None = None
    ) -> list[list[int]]:
        """Our ids for a prompt, and those that the checkpoint's files give."""
        saved = replace(self, template=self.saved_template or self.template)
        ours, theirs = (each.chat(messages, today=today, tools=tools) for each in (self, saved))
        return [self.encode(ours), self.readings(theirs)[-1]]

    def chat(
        self,
        messages: Messages,
        prompt: bool = True,
        today: date = FIXED_DAY,
        tools: Tools | None = None,
    ) -> str:
        if self.template is None:
            raise InputError("The model has no chat template. Name one in source.chat_template.")
        bos, eos = self.spelling(self.bos), self.spelling(self.stops[0])
        return render_chat(self.template, messages, prompt, bos, eos, today, {"tools": tools})
