"""PowerInfer, from the user's own build."""

from collections.abc import Mapping, Sequence
from datetime import date
from pathlib import Path
from typing import Any

from gguf import TokenType

from converters.gguf.vocabulary import BUILT_IN_STOPS
from converters.powerinfer.library import Loaded
from converters.powerinfer.reader import read_file
from converters.running.codec import Special, TextCodec, spelled_ids
from converters.running.engine import Engine, EngineOptions, EngineText, Logits, chosen_device
from converters.tokenizer.template import Messages, Tools, render_chat


class PowerInfer(Engine):
    def __init__(self, path: Path, options: EngineOptions) -> None:
        self.file, self.options = read_file(path), options
        self.context = self.short_context = options.context(self.file.decoder.context)
        # Its threads add into one output without a lock, so only one gives repeatable logits.
        threads = 1 if options.scoring else options.threads
        self.loaded = loaded = Loaded(path, self.context, threads, all_logits=options.scoring)
        self.device = chosen_device(options.device or loaded.device, [loaded.device], "PowerInfer")

    def text(self) -> EngineText:
        return PowerInferText(self.codec())

    def codec(self) -> TextCodec:
        return _codec(self.loaded, self.file.keys)

    def about(self) -> dict[str, Any]:
        return {
            "name": "PowerInfer",
            "version": "(own build)",
            "device": self.device,
            "settings": {
                "threads": self.loaded.threads,
                "threads for speed": self.options.threads,
                "context": self.context,
                "threshold": self.file.threshold,
            },
        }

    def rewind(self, length: int) -> None:
        self.loaded.length = length

    def read(self, ids: Sequence[int]) -> Logits:
        return self.loaded.read(ids)[-1]

    def start(self, ids: Sequence[int]) -> Logits:
        self.rewind(0)
        return self.loaded.read(ids)

    def stops_on(self, token: int) -> bool:
        return token == self.loaded.eos

    def decode_speed(self, ids: Sequence[int], count: int) -> float:
        threads = self.loaded.threads
        self.loaded.use_threads(self.options.threads)
        speed = super().decode_speed(ids, count)
        self.loaded.use_threads(threads)
        return speed


class PowerInferText:
    def __init__(self, codec: TextCodec) -> None:
        self.codec = codec

    def encode(self, text: str) -> list[int]:
        return spelled_ids(self.codec, text)

    def encode_chat(self, messages: Messages, tools: Tools | None = None) -> list[int]:
        """The engine has no chat path; this is that of `quantkiln chat`."""
        known = self.codec
        template = known.template or ""
        return self.encode(
            render_chat(
                template, messages, True, known.bos, known.eos, date.today(), {"tools": tools}
            )
        )

    def prefix(self) -> list[int]:
        return list(self.codec.prefix)

    def decode(self, ids: Sequence[int]) -> str:
        return b"".join(self.codec.pieces[token] for token in ids).decode(errors="replace")


def _codec(loaded: Loaded, keys: Mapping[str, Any]) -> TextCodec:
    """The engine ignores the template and all stop ids but one, so those come from the keys."""
    own = {key.removeprefix("tokenizer.ggml."): value for key, value in keys.items()}
    spellings, bos = own["tokens"], own.get("bos_token_id", 1)
    specials = {
        spellings[token]: Special(token, lstrip=False, rstrip=False)
        for token, kind in enumerate(own.get("token_type", ()))
        if kind in (TokenType.CONTROL, TokenType.UNKNOWN, TokenType.USER_DEFINED)
    }
    stops = {specials[spelling].id for spelling in BUILT_IN_STOPS if spelling in specials}
    stops |= {own.get(f"{role}_token_id", loaded.eos) for role in ("eos", "eot", "eom")}
    return TextCodec(
        encode_plain=loaded.encode_plain,
        pieces=[loaded.piece(token) for token in range(loaded.vocabulary)],
        specials=specials,
        prefix=[bos] * own.get("add_bos_token", own["model"] == "llama"),
        stops=stops,
        template=keys.get("tokenizer.chat_template"),
        bos=spellings[bos],
        eos=spellings[loaded.eos],
    )
