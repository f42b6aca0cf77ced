"""llama.cpp, through llama-cpp-python."""

import ctypes
import io
import re
from collections.abc import Mapping, Sequence
from contextlib import closing, redirect_stderr
from importlib.metadata import version
from itertools import islice
from pathlib import Path
from typing import Any

import llama_cpp
import numpy as np
from llama_cpp.llama_chat_format import Jinja2ChatFormatter

from converters.errors import InputError
from converters.gguf.vocabulary import STOP_KEYS
from converters.running.codec import Special, TextCodec, any_of
from converters.running.engine import (
    Engine,
    EngineOptions,
    EngineText,
    Logits,
    chosen_device,
    tokens_per_second,
)
from converters.running.stack import with_stack_for
from converters.tokenizer.template import Messages, Tools

# GGUF has no key for a prefix of several tokens.
LONG_PREFIXES = dict.fromkeys(("chatglm", "glm4"), ("[gMASK]", "<sop>", "sop"))
LONGEST_PIECE = 4096
# llama.cpp splits some vocabularies' text by std::regex, which takes over 300 bytes of stack for
# each character of a word or of a run of whitespace.
LONGEST_RUN = 400_000


class Llama(llama_cpp.Llama):
    """Without llama.cpp's AMX kernels: GCC optimizes their setup away, and they then crash."""

    def __setattr__(self, name: str, value: Any) -> None:
        # The bindings have no argument for this.
        if name == "model_params" and b"AMX_INT8 = 1" in llama_cpp.llama_print_system_info():
            value.use_extra_bufts = False
        super().__setattr__(name, value)


class LlamaCpp(Engine):
    takes_gpu_layers = True

    def __init__(self, path: Path, options: EngineOptions) -> None:
        self.path, self.options = path, options
        usual = "gpu" if options.gpu_layers else "cpu"
        self.device = chosen_device(options.device or usual, _devices(), "llama.cpp")
        if options.gpu_layers and self.device == "cpu":
            raise InputError("--gpu-layers needs a GPU. Leave out either it or --device cpu.")
        if options.scoring and options.max_length:
            self._load(options.max_length, all_logits=True)
            return
        # Without its weights, it warns that the model has no context.
        with redirect_stderr(io.StringIO()), closing(_header(path)) as header:
            keys = header.metadata
        most = _most_context(options, keys, keys["general.architecture"])
        self.longest = options.longest(most)
        self.cache_bytes_per_token = _cache_bytes_per_token(keys) if self.device == "cpu" else 0
        self._load(options.context(most), all_logits=False)

    def _load(self, context: int, all_logits: bool) -> None:
        self.context = self.short_context = context  # it picks RoPE's factors by the context alone
        layers = -1 if self.options.gpu_layers is None else self.options.gpu_layers
        self.llama = Llama(
            str(self.path),
            n_ctx=context,
            n_gpu_layers=0 if self.device == "cpu" else layers,
            n_threads=self.options.threads,
            n_threads_batch=self.options.threads,
            logits_all=all_logits,
            verbose=False,
        )
        self.vocabulary = llama_cpp.llama_model_get_vocab(self.llama.model)
        self.rows = self.llama.n_vocab()
        # A recurrent block's state cannot be wound back.
        self.continues = not llama_cpp.llama_model_is_hybrid(self.llama.model)

    @staticmethod
    def text_alone(folder: Path) -> EngineText:
        return LlamaCppText(_header(next(folder.glob("*.gguf"))))

    def text(self) -> "LlamaCppText":
        return LlamaCppText(self.llama)

    def codec(self) -> TextCodec:
        llama, text, ids = self.llama, self.text(), range(self.rows)
        hidden = llama_cpp.LLAMA_TOKEN_ATTR_CONTROL | llama_cpp.LLAMA_TOKEN_ATTR_UNKNOWN
        strips = (llama_cpp.LLAMA_TOKEN_ATTR_LSTRIP, llama_cpp.LLAMA_TOKEN_ATTR_RSTRIP)
        ordinary = self._ordinary_ids()
        # llama.cpp does not look for control tokens in plain text, so we look for these.
        added = {
            text.spelling(token): token
            for token in ordinary
            if self._attributes(token) & llama_cpp.LLAMA_TOKEN_ATTR_USER_DEFINED
        }
        specials = {
            text.spelling(token): Special(token, *(bool(marks & strip) for strip in strips))
            for token in ids
            if (marks := self._attributes(token)) & hidden and token not in ordinary
        }
        long_prefix = LONG_PREFIXES.get(llama.metadata["general.architecture"], ())
        splitter = any_of(added)

        def encode_plain(plain: str) -> list[int]:
            # Not by `llama`, which `reserve` closes.
            return [
                token
                for part in filter(None, splitter.split(plain))
                for token in ([added[part]] if part in added else _tokenize(self.llama, part))
            ]

        return TextCodec(
            encode_plain=encode_plain,
            pieces=[text.piece(token, special=token in ordinary) for token in ids],
            specials=specials,
            prefix=[specials[each].id for each in long_prefix if each in specials] or text.prefix(),
            stops=set(filter(self.stops_on, ids)) - ordinary,
            template=llama.metadata.get("tokenizer.chat_template"),
            bos=text.spelling(llama.token_bos()),
            eos=text.spelling(llama.token_eos()),
            tool_template=llama.metadata.get("tokenizer.chat_template.tool_use"),
        )

    def _attributes(self, token: int) -> int:
        assert self.vocabulary
        return int(llama_cpp.llama_vocab_get_attr(self.vocabulary, token))

    def _ordinary_ids(self) -> set[int]:
        """Return the text tokens that llama.cpp takes for control tokens by their spelling alone,
        such as Gemma's `</s>`. Some files mistype a real stop token, which a key or the chat
        template then names."""
        keys, text = self.llama.metadata, self.text()
        named = {keys.get(f"tokenizer.ggml.{role}_token_id") for role in ("eos", *STOP_KEYS)}
        as_text = llama_cpp.LLAMA_TOKEN_ATTR_NORMAL | llama_cpp.LLAMA_TOKEN_ATTR_USER_DEFINED
        return {
            token
            for token in range(self.rows)
            if (attributes := self._attributes(token)) & llama_cpp.LLAMA_TOKEN_ATTR_CONTROL
            and attributes & as_text
            and str(token) not in named
            and text.spelling(token) not in keys.get("tokenizer.chat_template", "")
        }

    def about(self) -> dict[str, Any]:
        return {
            "name": "llama-cpp-python",
            "version": version("llama-cpp-python"),
            "device": self.device,
            "settings": {"threads": self.options.threads, "context": self.llama.n_ctx()},
        }

    def reserve(self, context: int) -> None:
        """The bindings size a context only as they load."""
        self.llama.close()
        self._load(context, all_logits=False)

    def rewind(self, length: int) -> None:
        self.llama.n_tokens = length  # `eval` drops the cache beyond it

    def read(self, ids: Sequence[int]) -> Logits:
        self.llama.eval(ids)
        logits = llama_cpp.llama_get_logits_ith(self.llama.ctx, -1)
        return np.ctypeslib.as_array(logits, (self.rows,))

    def start(self, ids: Sequence[int]) -> Logits:
        self.llama.reset()
        self.llama.eval(ids)
        return self.llama.scores[: len(ids)].copy()

    def stops_on(self, token: int) -> bool:
        return bool(llama_cpp.llama_vocab_is_eog(self.vocabulary, token))

    def decode_speed(self, ids: Sequence[int], count: int) -> float:
        self.llama.reset()
        return tokens_per_second(islice(self.llama.generate(ids, temp=0), count))


class LlamaCppText:
    def __init__(self, llama: llama_cpp.Llama) -> None:
        self.llama = llama
        self.vocabulary = llama_cpp.llama_model_get_vocab(llama.model)
        self.room = ctypes.create_string_buffer(LONGEST_PIECE)

    def encode(self, text: str) -> list[int]:
        return _tokenize(self.llama, text, special=True)

    def encode_chat(self, messages: Messages, tools: Tools | None = None) -> list[int]:
        bos, eos = map(self.spelling, (self.llama.token_bos(), self.llama.token_eos()))
        formatter = Jinja2ChatFormatter(self.llama.metadata["tokenizer.chat_template"], eos, bos)
        chat = formatter(messages=messages, tools=tools)  # type: ignore[arg-type]
        return _tokenize(self.llama, chat.prompt, add_bos=not chat.added_special, special=True)

    def prefix(self) -> list[int]:
        return self.llama.tokenize(b"")

    def decode(self, ids: Sequence[int]) -> str:
        return b"".join(map(self.piece, ids)).decode(errors="replace")

    def spelling(self, token: int) -> str:
        return self.piece(token, special=True).decode(errors="replace") if token >= 0 else ""

    def piece(self, token: int, special: bool = False) -> bytes:
        """`Llama.detokenize` garbles a piece of over 32 bytes."""
        room = self.room
        size = llama_cpp.llama_token_to_piece(self.vocabulary, token, room, len(room), 0, special)
        return ctypes.string_at(room, max(size, 0))


def _tokenize(
    llama: llama_cpp.Llama, text: str, add_bos: bool = False, special: bool = False
) -> list[int]:
    runs = (len(run) for pattern in (r"\s+", "[^ ]+") for run in re.findall(pattern, text))
    if (longest := max(runs, default=0)) > LONGEST_RUN:
        raise InputError(
            f"The text has a word or a run of whitespace of over {LONGEST_RUN:,} characters, "
            "which llama.cpp cannot tokenize. Shorten it."
        )
    return with_stack_for(longest, lambda: llama.tokenize(text.encode(), add_bos, special))


def _cache_bytes_per_token(keys: Mapping[str, str]) -> int:
    """Return the size of a token's keys and values in float16, or 0 if the file does not say."""

    def count(name: str, default: int = 0) -> int:
        return int(keys.get(f"{keys['general.architecture']}.{name}", default))

    usual_size = count("embedding_length") // (count("attention.head_count") or 1)
    sizes = count("attention.key_length", usual_size) + count("attention.value_length", usual_size)
    blocks = count("block_count") // (count("full_attention_interval") or 1)
    return 2 * blocks * count("attention.head_count_kv") * sizes


def _header(path: Path) -> llama_cpp.Llama:
    return llama_cpp.Llama(str(path), vocab_only=True, verbose=False)


def _most_context(options: EngineOptions, keys: Mapping[str, str], architecture: str) -> int:
    """Within what llama.cpp computes rightly, whatever the file declares."""
    most = int(keys[f"{architecture}.context_length"])
    if architecture != "phi3":
        return most
    most = min(most, int(keys.get("phi3.attention.sliding_window", 0)) or most)
    short = int(keys.get("phi3.rope.scaling.original_context_length", most))
    return most if options.max_length else min(most, short)


def _devices() -> list[str]:
    if not llama_cpp.llama_supports_gpu_offload():
        return ["cpu"]
    return ["cpu", "gpu"] + ["cuda"] * (b"CUDA" in llama_cpp.llama_print_system_info())
