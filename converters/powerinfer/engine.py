"""This module runs a file on the user's own build of PowerInfer."""

from collections.abc import Mapping, Sequence
from datetime import date
from pathlib import Path
from typing import Any

from gguf import TokenType

from converters.gguf.vocabulary import BUILT_IN_STOPS
from converters.powerinfer.library import PowerInferModel
from converters.powerinfer.reader import read_file
from converters.runtime.codec import Special, TextCodec, encode_with_specials
from converters.runtime.engine import Engine, EngineOptions, EngineTokenizer, Logits, chosen_device
from converters.tokenizer.template import Messages, Tools, render_chat


class PowerInfer(Engine):
    def __init__(self, path: Path, options: EngineOptions) -> None:
        self.file, self.options = read_file(path), options
        self.context = self.short_context = options.context(self.file.decoder.context)
        # Its threads add into one output without a lock, so only one gives repeatable logits.
        threads = 1 if options.scoring else options.threads
        self.model = PowerInferModel(path, self.context, threads, all_logits=options.scoring)
        device = self.model.device
        self.device = chosen_device(options.device or device, [device], "PowerInfer")

    def native_tokenizer(self) -> EngineTokenizer:
        return PowerInferTokenizer(self.codec())

    def codec(self) -> TextCodec:
        return _codec(self.model, self.file.keys)

    def describe(self) -> dict[str, Any]:
        return {
            "name": "PowerInfer",
            "version": "(own build)",
            "device": self.device,
            "settings": {
                "threads": self.model.threads,
                "threads for speed": self.options.threads,
                "context": self.context,
                "threshold": self.file.threshold,
            },
        }

    def rewind(self, length: int) -> None:
        self.model.length = length

    def eval(self, ids: Sequence[int]) -> Logits:
        return self.model.eval(ids)[-1]

    def score(self, ids: Sequence[int]) -> Logits:
        self.rewind(0)
        return self.model.eval(ids)

    def stops_on(self, token: int) -> bool:
        return token == self.model.eos

    def decode_speed(self, ids: Sequence[int], count: int) -> float:
        threads = self.model.threads
        self.model.set_threads(self.options.threads)
        speed = super().decode_speed(ids, count)
        self.model.set_threads(threads)
        return speed


class PowerInferTokenizer:
    def __init__(self, codec: TextCodec) -> None:
        self.codec = codec

    def encode(self, text: str) -> list[int]:
        return encode_with_specials(self.codec, text)

    def encode_chat(self, messages: Messages, tools: Tools | None = None) -> list[int]:
        """Render the chat as `quantkiln chat` does, since the engine has no chat templates."""
        template, bos, eos = self.codec.template or "", self.codec.bos, self.codec.eos
        text = render_chat(template, messages, True, bos, eos, date.today(), {"tools": tools})
        return self.encode(text)

    def prefix(self) -> list[int]:
        return list(self.codec.prefix)

    def decode(self, ids: Sequence[int]) -> str:
        return b"".join(self.codec.pieces[token] for token in ids).decode(errors="replace")


def _codec(model: PowerInferModel, keys: Mapping[str, Any]) -> TextCodec:
    """Build the codec. The template and the stop tokens come from the file's metadata.

    The engine itself ignores the template, and all stop tokens but one.
    """
    vocab = {key.removeprefix("tokenizer.ggml."): value for key, value in keys.items()}
    strings, bos = vocab["tokens"], vocab.get("bos_token_id", 1)
    specials = {
        strings[token]: Special(token, lstrip=False, rstrip=False)
        for token, token_type in enumerate(vocab.get("token_type", ()))
        if token_type in (TokenType.CONTROL, TokenType.UNKNOWN, TokenType.USER_DEFINED)
    }
    stops = {specials[string].id for string in BUILT_IN_STOPS if string in specials}
    stops |= {vocab.get(f"{role}_token_id", model.eos) for role in ("eos", "eot", "eom")}
    return TextCodec(
        encode_plain=model.encode_plain,
        pieces=[model.token_to_piece(token) for token in range(model.vocab_size)],
        specials=specials,
        prefix=[bos] if vocab.get("add_bos_token", vocab["model"] == "llama") else [],
        stops=stops,
        template=keys.get("tokenizer.chat_template"),
        bos=strings[bos],
        eos=strings[model.eos],
    )
