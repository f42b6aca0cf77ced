"""A conversation's sequence on llama.cpp."""

import ctypes
import io
from collections.abc import Mapping, Sequence
from contextlib import closing, redirect_stderr
from pathlib import Path

import llama_cpp
import numpy as np

from converters.engine import Logits
from converters.errors import InputError
from converters.session import (
    Lexicon,
    Placement,
    Special,
    chosen_context,
    chosen_device,
    usual_threads,
)

# GGUF has no key for a prefix of several tokens.
LONG_PREFIXES = {"chatglm": ("[gMASK]", "<sop>", "sop")}
LONGEST_PIECE = 4096


class LlamaCppSession:
    continues = True

    def __init__(self, path: Path, wanted: Placement) -> None:
        # Without its weights, it warns that the model has no context.
        with (
            redirect_stderr(io.StringIO()),
            closing(llama_cpp.Llama(str(path), vocab_only=True, verbose=False)) as header,
        ):
            keys = header.metadata
        architecture = keys["general.architecture"]
        self.context = _context(wanted, keys, architecture)
        self.short_context = self.context  # llama.cpp picks its factors by the context alone
        usual = "gpu" if wanted.gpu_layers else "cpu"
        self.device = chosen_device(wanted.device or usual, _devices(), "llama.cpp")
        if wanted.gpu_layers and self.device == "cpu":
            raise InputError("--gpu-layers needs a GPU. Leave out either it or --device cpu.")
        layers = -1 if wanted.gpu_layers is None else wanted.gpu_layers
        threads = usual_threads()
        self.llama = llama_cpp.Llama(
            str(path),
            n_ctx=self.context,
            n_gpu_layers=0 if self.device == "cpu" else layers,
            n_threads=threads,
            n_threads_batch=threads,
            verbose=False,
        )
        self.lexicon = _lexicon(self.llama, architecture)

    def rewind(self, length: int) -> None:
        self.llama.n_tokens = length  # `eval` drops the cache beyond it

    def read(self, ids: Sequence[int]) -> Logits:
        self.llama.eval(ids)
        logits = llama_cpp.llama_get_logits_ith(self.llama.ctx, -1)
        return np.ctypeslib.as_array(logits, (len(self.lexicon.pieces),))


def _context(wanted: Placement, keys: Mapping[str, str], architecture: str) -> int:
    """Within what llama.cpp computes rightly, whatever the file declares."""
    most = int(keys[f"{architecture}.context_length"])
    if architecture != "phi3":
        return chosen_context(wanted, most)
    most = min(most, int(keys.get("phi3.attention.sliding_window", 0)) or most)
    short = int(keys.get("phi3.rope.scaling.original_context_length", most))
    return chosen_context(wanted, most if wanted.max_length else min(most, short))


def _devices() -> list[str]:
    if not llama_cpp.llama_supports_gpu_offload():
        return ["cpu"]
    return ["cpu", "gpu"] + ["cuda"] * (b"CUDA" in llama_cpp.llama_print_system_info())


def _lexicon(llama: llama_cpp.Llama, architecture: str) -> Lexicon:
    vocabulary, ids = llama_cpp.llama_model_get_vocab(llama.model), range(llama.n_vocab())
    assert vocabulary
    room = ctypes.create_string_buffer(LONGEST_PIECE)

    def piece(token: int, special: bool = False) -> bytes:
        """`Llama.detokenize` garbles a piece of over 32 bytes."""
        size = llama_cpp.llama_token_to_piece(vocabulary, token, room, len(room), 0, special)
        return ctypes.string_at(room, max(size, 0))

    def spelling(token: int) -> str:
        return piece(token, special=True).decode(errors="replace") if token >= 0 else ""

    hidden = llama_cpp.LLAMA_TOKEN_ATTR_CONTROL | llama_cpp.LLAMA_TOKEN_ATTR_UNKNOWN
    strips = (llama_cpp.LLAMA_TOKEN_ATTR_LSTRIP, llama_cpp.LLAMA_TOKEN_ATTR_RSTRIP)
    specials = {
        spelling(token): Special(token, *(bool(marks & strip) for strip in strips))
        for token in ids
        if (marks := llama_cpp.llama_vocab_get_attr(vocabulary, token)) & hidden
    }
    long_prefix = [specials[s].id for s in LONG_PREFIXES.get(architecture, ()) if s in specials]
    return Lexicon(
        encode_plain=lambda text: llama.tokenize(text.encode(), add_bos=False, special=False),
        pieces=[piece(token) for token in ids],
        specials=specials,
        prefix=long_prefix or llama.tokenize(b""),
        stops={token for token in ids if llama_cpp.llama_vocab_is_eog(vocabulary, token)},
        template=llama.metadata.get("tokenizer.chat_template"),
        bos=spelling(llama.token_bos()),
        eos=spelling(llama.token_eos()),
    )
