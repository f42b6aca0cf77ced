"""This module binds PowerInfer's shared library, from the build that the user names."""

import ctypes
import math
import os
from collections.abc import Sequence
from contextlib import suppress
from ctypes import POINTER, c_bool, c_char_p, c_float, c_int8, c_int32, c_void_p
from functools import cache
from pathlib import Path

import numpy as np

from converters.errors import InputError
from converters.runtime.engine import Logits

SETTING = "QUANTKILN_POWERINFER"
THRESHOLD_VARIABLE = "LLAMA_SPARSE_PRED_THRESHOLD"
BUILD_HINT = (
    f"Build PowerInfer with `cmake -DBUILD_SHARED_LIBS=ON`, and set {SETTING} to its build folder."
)
LIBRARY_FILES = ("libllama.so", "libllama.dylib", "bin/Release/llama.dll", "bin/llama.dll")
# The sparse kernels lose rows when a batch has more tokens than a layer has neurons.
BATCH_TOKENS = 512
MAX_TOKEN_BYTES = 4096


def _fields(*groups: tuple[type, str]) -> list[tuple[str, type]]:
    return [(name, ctype) for ctype, names in groups for name in names.split()]


class ModelParameters(ctypes.Structure):
    """This mirrors the engine's `llama_model_params`."""

    _fields_ = _fields(
        (c_int32, "gpu_layers main_gpu"),
        (c_float, "vram_budget"),
        (c_void_p, "tensor_split progress progress_data"),
        (c_bool, "vocabulary_only mmap mlock reset_gpu_index disable_gpu_index"),
    )


class ContextParameters(ctypes.Structure):
    """This mirrors the engine's `llama_context_params`."""

    _fields_ = _fields(
        (c_int32, "seed context batch threads batch_threads"),
        (c_int8, "rope_scaling"),
        (c_float, "rope_base rope_scale yarn_mix yarn_amplitude yarn_fast yarn_slow"),
        (c_int32, "yarn_context"),
        (c_bool, "quantized_kernels half_cache all_logits embedding"),
    )


# This maps each function, without its prefix `llama_`, to the types of its result and arguments.
SIGNATURES = {
    "backend_init": (None, c_bool),
    "log_set": (None, c_void_p, c_void_p),
    "model_default_params": (ModelParameters,),
    "context_default_params": (ContextParameters,),
    "load_model_from_file_with_context": (c_void_p, c_char_p, ModelParameters, c_void_p),
    "new_context_with_model": (c_void_p, c_void_p, ContextParameters),
    "set_n_threads": (None, c_void_p, c_int32, c_int32),
    "eval": (c_int32, c_void_p, c_void_p, c_int32, c_int32),
    "get_logits": (POINTER(c_float), c_void_p),
    "n_vocab": (c_int32, c_void_p),
    "token_eos": (c_int32, c_void_p),
    "tokenize": (c_int32, c_void_p, c_char_p, c_int32, c_void_p, c_int32, c_bool, c_bool),
    "token_to_piece": (c_int32, c_void_p, c_int32, c_char_p, c_int32),
}
_SILENCE = ctypes.CFUNCTYPE(None, c_int32, c_char_p, c_void_p)(lambda *_: None)


def threshold_override() -> float | None:
    """Return the threshold that the engine's environment variable puts in name of the file's."""
    text = os.environ.get(THRESHOLD_VARIABLE)
    if text is None:
        return None
    with suppress(ValueError):
        if math.isfinite(value := float(text)):
            return value
    raise InputError(f"{THRESHOLD_VARIABLE} is {text!r:.40}. Set a number such as -1e30, or none.")


def library_path() -> Path | None:
    """Find and check the library of the user's build. Return None if the user names no build."""
    if not (setting := os.environ.get(SETTING, "").strip()):
        return None
    folder = Path(os.path.expanduser(setting)).absolute()
    # People also name the clone, or the folder of its programs.
    for root in (folder, folder / "build", folder.parent if folder.name == "bin" else folder):
        for name in LIBRARY_FILES:
            if (root / name).is_file():
                _load_library(root / name)
                return root / name
    raise InputError(f"{SETTING}: {folder} has no {LIBRARY_FILES[0]}. {BUILD_HINT}")


@cache
def _load_library(path: Path) -> ctypes.CDLL:
    try:
        library = ctypes.CDLL(str(path))
        library.llama_use_sparse_inference  # noqa: B018  (llama.cpp's libllama lacks it)
        for name, (result, *arguments) in SIGNATURES.items():
            function = getattr(library, f"llama_{name}")
            function.restype, function.argtypes = result, arguments
    except (AttributeError, OSError) as error:
        raise InputError(f"{SETTING}: not PowerInfer's library ({error}). {BUILD_HINT}") from None
    return library


class PowerInferModel:
    """This is a loaded model with one sequence."""

    def __init__(self, path: Path, context: int, threads: int, all_logits: bool) -> None:
        if not (library_file := library_path()):
            raise InputError(f"{path} runs only on PowerInfer. {BUILD_HINT}")
        threshold_override()  # refuses a mistyped value, which the engine would read as 0
        self.library = library = _load_library(library_file)
        self.device = "cuda" if hasattr(library, "ggml_cublas_loaded") else "cpu"
        library.llama_log_set(_SILENCE, None)
        library.llama_backend_init(False)
        params = library.llama_context_default_params()
        params.context, params.batch = context, min(context, BATCH_TOKENS)
        params.all_logits = self.all_logits = all_logits
        self.model = library.llama_load_model_from_file_with_context(
            os.fsencode(path), library.llama_model_default_params(), ctypes.byref(params)
        )
        self.context = self.model and library.llama_new_context_with_model(self.model, params)
        if not self.context:
            raise RuntimeError("PowerInfer cannot load it")
        self.length = 0  # of the sequence so far
        self.vocab_size: int = library.llama_n_vocab(self.model)
        self.eos: int = library.llama_token_eos(self.model)
        self.set_threads(threads)

    def set_threads(self, threads: int) -> None:
        self.threads = max(threads, 1 if self.device == "cpu" else 2)  # one drives the GPU
        self.library.llama_set_n_threads(self.context, self.threads, self.threads)

    def eval(self, ids: Sequence[int]) -> Logits:
        """Append tokens. Return logits for each, or without `all_logits` for each batch's last."""
        parts = []
        for start in range(0, len(ids), BATCH_TOKENS):
            batch = np.array(ids[start : start + BATCH_TOKENS], np.int32)
            if self.library.llama_eval(self.context, batch.ctypes.data, len(batch), self.length):
                raise RuntimeError("PowerInfer's context is full")
            self.length += len(batch)
            shape = (len(batch) if self.all_logits else 1, self.vocab_size)
            logits = self.library.llama_get_logits(self.context)
            parts.append(np.ctypeslib.as_array(logits, shape).copy())
        return np.concatenate(parts)

    def encode_plain(self, text: str) -> list[int]:
        data = text.encode()
        ids = np.empty(3 * len(data) + 4, np.int32)
        tokenize = self.library.llama_tokenize
        count = tokenize(self.model, data, len(data), ids.ctypes.data, len(ids), False, False)
        return list(ids[:count].tolist())

    def token_to_piece(self, token: int) -> bytes:
        buffer = ctypes.create_string_buffer(MAX_TOKEN_BYTES)
        size = self.library.llama_token_to_piece(self.model, token, buffer, len(buffer))
        return ctypes.string_at(buffer, max(size, 0))
