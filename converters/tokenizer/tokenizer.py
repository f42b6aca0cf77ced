"""Define a checkpoint's tokenizer, together with its special token ids and chat templates."""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import date
from functools import cached_property
from typing import Any

import tokenizers

from converters.tokenizer.components import safe_encode
from converters.tokenizer.pre_tokenizer import identify_pre_tokenizer
from converters.tokenizer.sentencepiece_model import SPACE
from converters.tokenizer.template import Messages, MessagesRefusedError, Tools, render_chat
from converters.tokenizer.vocabulary import added_token_strings, decode_tokens

# Some templates print the date. Calibration texts must not depend on the day of the build.
FIXED_DATE = date(2025, 1, 1)
GREETING = [{"role": "user", "content": "Hello"}]
REQUEST = [{"role": "user", "content": "Write a text."}]
CHAT: Messages = [
    {"role": "user", "content": "Hello, who are you?"},
    {"role": "assistant", "content": "I am a model."},
    {"role": "user", "content": "你好! What is 12 + 30?"},
]


@dataclass(frozen=True)
class Tokenizer:
    """This is a checkpoint's tokenizer, adjusted so that the engines can reproduce its ids.

    `Model.tokenizer_digest` hashes the fields' values in this order.
    """

    backend: tokenizers.Tokenizer
    prefix: tuple[int, ...]  # the ids that start every input, usually BOS or none
    stops: tuple[int, ...]  # the ids that end a reply, with EOS first
    bos: int | None
    unk: int | None
    pad: int | None
    template: str | None  # the default chat template
    original_backend: tokenizers.Tokenizer | None = None  # if it adds leading spaces differently
    original_template: str | None = None  # the template before it was adjusted
    cleans_up_spaces: bool = False  # clean_up_tokenization_spaces, which artifacts omit
    named_templates: Mapping[str, str] = field(default_factory=dict)  # such as tool_use
    padding_side: str | None = None  # if the checkpoint states one
    chat_only: bool = False  # the model predicts text well only within a reply

    @cached_property
    def text_prefix(self) -> tuple[int, ...]:
        """Return the ids that go before a passage of calibration or validation text."""
        if not (self.chat_only and self.accepts(REQUEST)):
            return self.prefix
        return tuple(self.encode(self.render_chat(REQUEST)))

    @cached_property
    def supports_chat(self) -> bool:
        """Return whether there is a chat template, and it accepts a user message on its own."""
        return self.accepts(GREETING)

    def accepts(self, messages: Messages, tools: Tools | None = None) -> bool:
        """Return whether there is a chat template, and it renders these messages."""
        try:
            return bool(self.template and self.render_chat(messages, tools=tools))
        except MessagesRefusedError:
            return False

    @cached_property
    def sample_chats(self) -> list[Messages]:
        """Return a chat that the template accepts, and a copy with whitespace around each message.

        The list is empty if there is no template, or if it accepts none of the candidates.
        """
        system = [{"role": "system", "content": "Be brief."}]
        for chat in (CHAT, system + CHAT, CHAT[:1], system + CHAT[:1]) if self.template else ():
            with suppress(MessagesRefusedError):
                self.render_chat(chat)
                return [chat, [turn | {"content": f" {turn['content']}\n"} for turn in chat]]
        return []

    @property
    def size(self) -> int:
        return int(self.backend.get_vocab_size())

    @property
    def adds_prefix_space(self) -> bool:
        """Return whether a space is added before each span of text, as in SentencePiece."""
        return bool(self.backend.encode("a").tokens[-1].startswith(SPACE))

    @cached_property
    def token_bytes(self) -> list[bytes]:
        """Return the bytes that each id decodes to. Special tokens decode to nothing."""
        return decode_tokens(self.backend)

    @cached_property
    def pre_tokenizer_name(self) -> str | None:
        """Return the name of a byte-level vocabulary's pre-tokenizer, if it is a known one."""
        return identify_pre_tokenizer(self.backend)

    @cached_property
    def chat_special_tokens(self) -> list[tokenizers.AddedToken]:
        """Return the special tokens in a sample chat, or the stop tokens if there is none."""
        chats = "".join(map(self.render_chat, self.sample_chats))
        text = chats if self.sample_chats else "".join(map(self.token_string, self.stops))
        added = sorted(self.backend.get_added_tokens_decoder().items())
        return [token for _, token in added if token.special and token.content in text]

    @property
    def strips_like_phi3(self) -> bool:
        """Return whether special tokens strip whitespace exactly as Phi-3's do.

        That is the only use of `lstrip` and `rstrip` that every engine supports.
        """
        unstripped = ("<unk>", "<s>", "<|endoftext|>")
        has_tokens = None not in map(self.backend.token_to_id, (*unstripped, "</s>"))
        tokens = self.chat_special_tokens
        same_flags = all(t.rstrip == (t.content not in unstripped) and not t.lstrip for t in tokens)
        return has_tokens and same_flags and any(token.rstrip for token in tokens)

    def to_dict(self) -> dict[str, Any]:
        """Return the content of a tokenizer.json."""
        return dict(json.loads(self.backend.to_str()))

    @cached_property
    def _added_token_strings(self) -> dict[int, str]:
        return added_token_strings(self.backend)

    def token_string(self, token: int | None) -> str:
        """Return a token's string in the vocabulary, or an empty one for None or an unused id."""
        if token is None:
            return ""
        return self._added_token_strings.get(token) or self.backend.id_to_token(token) or ""

    def encode(self, text: str) -> list[int]:
        """Encode a text without the prefix."""
        return list(safe_encode(self.backend, text).ids)

    def valid_encodings(self, text: str) -> list[list[int]]:
        """Return each acceptable encoding of a text: this tokenizer's, then the original's."""
        backends = filter(None, (self.backend, self.original_backend))
        return [list(safe_encode(backend, text).ids) for backend in backends]

    def chat_encodings(
        self, messages: Messages, today: date = FIXED_DATE, tools: Tools | None = None
    ) -> list[list[int]]:
        """Return the ids of a chat prompt from this tokenizer, and from the original files."""
        original = replace(self, template=self.original_template or self.template)
        text = self.render_chat(messages, today=today, tools=tools)
        original_text = original.render_chat(messages, today=today, tools=tools)
        return [self.encode(text), self.valid_encodings(original_text)[-1]]

    def render_chat(
        self,
        messages: Messages,
        add_generation_prompt: bool = True,
        today: date = FIXED_DATE,
        tools: Tools | None = None,
    ) -> str:
        bos, eos = self.token_string(self.bos), self.token_string(self.stops[0])
        extra = {"tools": tools}
        return render_chat(self.template, messages, add_generation_prompt, bos, eos, today, extra)
