"""A conversation's sequence on PowerInfer."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from gguf import TokenType

from converters.engine import Logits
from converters.gguf.vocabulary import BUILT_IN_STOPS
from converters.powerinfer.library import Loaded
from converters.powerinfer.reader import read_file
from converters.session import (
    Lexicon,
    Placement,
    Special,
    chosen_context,
    chosen_device,
    usual_threads,
)


class PowerInferSession:
    continues = True

    def __init__(self, path: Path, wanted: Placement) -> None:
        file = read_file(path)
        self.context = self.short_context = chosen_context(wanted, file.decoder.context)
        self.loaded = loaded = Loaded(path, self.context, usual_threads(), all_logits=False)
        self.device = chosen_device(wanted.device or loaded.device, [loaded.device], "PowerInfer")
        self.lexicon = lexicon(loaded, file.keys)

    def rewind(self, length: int) -> None:
        self.loaded.length = length

    def read(self, ids: Sequence[int]) -> Logits:
        return self.loaded.read(ids)[-1]


def lexicon(loaded: Loaded, keys: Mapping[str, Any]) -> Lexicon:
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
    return Lexicon(
        encode_plain=loaded.encode_plain,
        pieces=[loaded.piece(token) for token in range(loaded.vocabulary)],
        specials=specials,
        prefix=[bos] * own.get("add_bos_token", own["model"] == "llama"),
        stops=stops,
        template=keys.get("tokenizer.chat_template"),
        bos=spellings[bos],
        eos=spellings[loaded.eos],
    )
