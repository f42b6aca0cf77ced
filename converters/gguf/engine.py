"""This engine runs a GGUF file on llama.cpp, through llama-cpp-python."""

import ctypes
import io
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, redirect_stderr
from importlib.metadata import version
from itertools import islice
from pathlib import Path
from typing import Any

import llama_cpp
import numpy as np
from llama_cpp.llama_chat_format import Jinja2ChatFormatter

from converters.errors import InputError
from converters.gguf import mtmd
from converters.gguf.vocabulary import STOP_KEYS
from converters.runtime.codec import Special, TextCodec, alternation
from converters.runtime.engine import (
    Embeddings,
    Engine,
    EngineOptions,
    EngineTokenizer,
    Image,
    Logits,
    chosen_device,
)
from converters.runtime.stack import call_with_large_stack
from converters.tokenizer.template import Messages, Tools

# GGUF has no key for a prefix of several tokens.
MULTI_TOKEN_PREFIXES = dict.fromkeys(("chatglm", "glm4"), ("[gMASK]", "<sop>", "sop"))
MAX_TOKEN_BYTES = 4096
# llama.cpp splits some vocabularies' text by std::regex, which takes over 300 bytes of stack for
# each character of a word or of a run of whitespace.
MAX_RUN_LENGTH = 400_000


class Llama(llama_cpp.Llama):
    """This disables llama.cpp's AMX kernels. GCC optimizes their setup away, and they crash."""

    def __setattr__(self, name: str, value: Any) -> None:
        # The bindings have no argument for this.
        if name == "model_params" and b"AMX_INT8 = 1" in llama_cpp.llama_print_system_info():
            value.use_extra_bufts = False
        super().__setattr__(name, value)


class LlamaCpp(Engine):
    takes_gpu_layers = True

    def __init__(self, path: Path, options: EngineOptions) -> None:
        self.path, self.options = path, options
        default = "gpu" if options.gpu_layers else "cpu"
        self.device = chosen_device(options.device or default, _devices(), "llama.cpp")
        if options.gpu_layers and self.device == "cpu":
            raise InputError("--gpu-layers needs a GPU. Leave out either it or --device cpu.")
        if options.scoring and options.max_length:
            self._load(options.max_length, all_logits=True)
            return
        # Loaded without weights, llama.cpp warns that the model has no context.
        with redirect_stderr(io.StringIO()), closing(_load_vocab_only(path)) as llama:
            metadata = llama.metadata
        usable = _usable_context(options, metadata)
        self.max_context = options.max_context(usable)
        self.cache_bytes_per_token = _cache_bytes_per_token(metadata) if self.device == "cpu" else 0
        self._load(options.context(usable), all_logits=False)

    def _load(self, context: int, all_logits: bool) -> None:
        # llama.cpp picks longrope's factors by the context length, so they never switch mid-way.
        self.context = self.short_context = context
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
        self.vocab = llama_cpp.llama_model_get_vocab(self.llama.model)
        self.vocab_size = self.llama.n_vocab()
        # A recurrent layer's state cannot be rewound.
        self.continues = not llama_cpp.llama_model_is_hybrid(self.llama.model)

    @staticmethod
    def load_tokenizer(folder: Path) -> EngineTokenizer:
        return LlamaCppTokenizer(_load_vocab_only(next(folder.glob("*.gguf"))))

    def native_tokenizer(self) -> "LlamaCppTokenizer":
        return LlamaCppTokenizer(self.llama)

    def codec(self) -> TextCodec:
        metadata, tokenizer = self.llama.metadata, self.native_tokenizer()
        special_flags = llama_cpp.LLAMA_TOKEN_ATTR_CONTROL | llama_cpp.LLAMA_TOKEN_ATTR_UNKNOWN
        strips = (llama_cpp.LLAMA_TOKEN_ATTR_LSTRIP, llama_cpp.LLAMA_TOKEN_ATTR_RSTRIP)
        ids = range(self.vocab_size)
        text_tokens = self._text_tokens_marked_as_control()
        # llama.cpp does not match control tokens in plain text, so `encode_plain` matches these.
        added = {
            tokenizer.token_string(token): token
            for token in text_tokens
            if self._attributes(token) & llama_cpp.LLAMA_TOKEN_ATTR_USER_DEFINED
        }
        specials = {
            tokenizer.token_string(token): Special(token, *(bool(flags & f) for f in strips))
            for token in ids
            if (flags := self._attributes(token)) & special_flags and token not in text_tokens
        }
        prefix_strings = MULTI_TOKEN_PREFIXES.get(metadata["general.architecture"], ())
        splitter = alternation(added)

        def encode_plain(plain: str) -> list[int]:
            # `reserve` replaces `self.llama`, so it is looked up on each call.
            return [
                token
                for part in filter(None, splitter.split(plain))
                for token in ([added[part]] if part in added else _tokenize(self.llama, part))
            ]

        return TextCodec(
            encode_plain=encode_plain,
            pieces=[tokenizer.token_bytes(token, token in text_tokens) for token in ids],
            specials=specials,
            prefix=[specials[s].id for s in prefix_strings if s in specials] or tokenizer.prefix(),
            stops=set(filter(self.stops_on, ids)) - text_tokens,
            template=metadata.get("tokenizer.chat_template"),
            bos=tokenizer.token_string(self.llama.token_bos()),
            eos=tokenizer.token_string(self.llama.token_eos()),
            tool_template=metadata.get("tokenizer.chat_template.tool_use"),
        )

    def _attributes(self, token: int) -> int:
        assert self.vocab
        return int(llama_cpp.llama_vocab_get_attr(self.vocab, token))

    def _text_tokens_marked_as_control(self) -> set[int]:
        """Return the text tokens that llama.cpp marks as control tokens by their string alone.

        Gemma's `</s>` is one. Some files give a real stop token the type of text, so a token that
        the metadata or the chat template names is left out.
        """
        metadata, tokenizer = self.llama.metadata, self.native_tokenizer()
        stops = {metadata.get(f"tokenizer.ggml.{role}_token_id") for role in ("eos", *STOP_KEYS)}
        text_flags = llama_cpp.LLAMA_TOKEN_ATTR_NORMAL | llama_cpp.LLAMA_TOKEN_ATTR_USER_DEFINED
        return {
            token
            for token in range(self.vocab_size)
            if (attributes := self._attributes(token)) & llama_cpp.LLAMA_TOKEN_ATTR_CONTROL
            and attributes & text_flags
            and str(token) not in stops
            and tokenizer.token_string(token) not in metadata.get("tokenizer.chat_template", "")
        }

    def describe(self) -> dict[str, Any]:
        return {
            "name": "llama-cpp-python",
            "version": version("llama-cpp-python"),
            "device": self.device,
            "settings": {"threads": self.options.threads, "context": self.llama.n_ctx()},
        }

    def reserve(self, context: int) -> None:
        """Load the model again, since the bindings can only set the context length on loading."""
        self.llama.close()
        self._load(context, all_logits=False)

    def rewind(self, length: int) -> None:
        self.llama.n_tokens = length  # `Llama.eval` drops the KV cache beyond this

    def eval(self, ids: Sequence[int]) -> Logits:
        self.llama.eval(ids)
        logits = llama_cpp.llama_get_logits_ith(self.llama.ctx, -1)
        return np.ctypeslib.as_array(logits, (self.vocab_size,))

    def score(self, ids: Sequence[int]) -> Logits:
        self.llama.reset()
        self.llama.eval(ids)
        return self.llama.scores[: len(ids)].copy()

    def embed_image(self, vision_file: Path, image: Image) -> Embeddings:
        return mtmd.embed_image(self.llama, vision_file, image)

    def stops_on(self, token: int) -> bool:
        return bool(llama_cpp.llama_vocab_is_eog(self.vocab, token))

    def greedy_steps(self, ids: Sequence[int], count: int) -> Iterator[object]:
        self.llama.reset()
        return islice(self.llama.generate(ids, temp=0), count)


class LlamaCppTokenizer:
    def __init__(self, llama: llama_cpp.Llama) -> None:
        self.llama = llama
        self.vocab = llama_cpp.llama_model_get_vocab(llama.model)
        self.buffer = ctypes.create_string_buffer(MAX_TOKEN_BYTES)

    def encode(self, text: str) -> list[int]:
        return _tokenize(self.llama, text, special=True)

    def encode_chat(self, messages: Messages, tools: Tools | None = None) -> list[int]:
        bos, eos = map(self.token_string, (self.llama.token_bos(), self.llama.token_eos()))
        formatter = Jinja2ChatFormatter(self.llama.metadata["tokenizer.chat_template"], eos, bos)
        chat = formatter(messages=messages, tools=tools)  # type: ignore[arg-type]
        return _tokenize(self.llama, chat.prompt, add_bos=not chat.added_special, special=True)

    def prefix(self) -> list[int]:
        return self.llama.tokenize(b"")

    def decode(self, ids: Sequence[int]) -> str:
        return b"".join(map(self.token_bytes, ids)).decode(errors="replace")

    def token_string(self, token: int) -> str:
        return self.token_bytes(token, special=True).decode(errors="replace") if token >= 0 else ""

    def token_bytes(self, token: int, special: bool = False) -> bytes:
        """Return a token's bytes. `Llama.detokenize` garbles a token of over 32 bytes."""
        buffer = self.buffer
        size = llama_cpp.llama_token_to_piece(self.vocab, token, buffer, len(buffer), 0, special)
        return ctypes.string_at(buffer, max(size, 0))


def _tokenize(
    llama: llama_cpp.Llama, text: str, add_bos: bool = False, special: bool = False
) -> list[int]:
    runs = (len(run) for pattern in (r"\s+", "[^ ]+") for run in re.findall(pattern, text))
    if (longest := max(runs, default=0)) > MAX_RUN_LENGTH:
        raise InputError(
            f"The text has a word or a run of whitespace of over {MAX_RUN_LENGTH:,} characters, "
            "which llama.cpp cannot tokenize. Shorten it."
        )
    return call_with_large_stack(longest, lambda: llama.tokenize(text.encode(), add_bos, special))


def _cache_bytes_per_token(metadata: Mapping[str, str]) -> int:
    """Return the size of a token's keys and values in float16, or 0 if the file does not say."""

    def count(name: str, default: int = 0) -> int:
        return int(metadata.get(f"{metadata['general.architecture']}.{name}", default))

    head_size = count("embedding_length") // (count("attention.head_count") or 1)
    kv_size = count("attention.key_length", head_size) + count("attention.value_length", head_size)
    blocks = count("block_count") // (count("full_attention_interval") or 1)
    return 2 * blocks * count("attention.head_count_kv") * kv_size


def _load_vocab_only(path: Path) -> llama_cpp.Llama:
    return llama_cpp.Llama(str(path), vocab_only=True, verbose=False)


def _usable_context(options: EngineOptions, metadata: Mapping[str, str]) -> int:
    """Return the declared context length, limited to what llama.cpp computes correctly."""
    length = int(metadata[f"{metadata['general.architecture']}.context_length"])
    if metadata["general.architecture"] != "phi3":
        return length
    length = min(length, int(metadata.get("phi3.attention.sliding_window", 0)) or length)
    # A longer context would apply longrope's long factors to short prompts too.
    short_context = int(metadata.get("phi3.rope.scaling.original_context_length", length))
    return length if options.max_length else min(length, short_context)


def _devices() -> list[str]:
    if not llama_cpp.llama_supports_gpu_offload():
        return ["cpu"]
    has_cuda = b"CUDA" in llama_cpp.llama_print_system_info()
    return ["cpu", "gpu", "cuda"] if has_cuda else ["cpu", "gpu"]
