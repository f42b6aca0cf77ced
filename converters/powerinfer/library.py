"""PowerInfer's shared library, from the build that the user names."""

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
from converters.running.engine import Logits

SETTING = "QUANTKILN_POWERINFER"
THRESHOLD_VARIABLE = "LLAMA_SPARSE_PRED_THRESHOLD"
HOW = (
    f"Build PowerInfer with `cmake -DBUILD_SHARED_LIBS=ON`, and set {SETTING} to its build folder."
)
PLACES = ("libllama.so", "libllama.dylib", "bin/Release/llama.dll", "bin/llama.dll")
# The sparse kernels lose rows when a batch has more tokens than a layer has neurons.
BATCH = 512
LONGEST_PIECE = 4096


def _fields(*groups: tuple[type, str]) -> list[tuple[str, type]]:
    return [(name, kind) for kind, names in groups for name in names.split()]


class ModelParameters(ctypes.Structure):
    _fields_ = _fields(
        (c_int32, "gpu_layers main_gpu"),
        (c_float, "vram_budget"),
        (c_void_p, "tensor_split progress progress_data"),
        (c_bool, "vocabulary_only mmap mlock reset_gpu_index disable_gpu_index"),
    )


class ContextParameters(ctypes.Structure):
    _fields_ = _fields(
        (c_int32, "seed context batch threads batch_threads"),
        (c_int8, "rope_scaling"),
        (c_float, "rope_base rope_scale yarn_mix yarn_amplitude yarn_fast yarn_slow"),
        (c_int32, "yarn_context"),
        (c_bool, "quantized_kernels half_cache all_logits embedding"),
    )


# After `llama_`: each function's result, and its arguments.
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
    """The engine's own variable."""
    text = os.environ.get(THRESHOLD_VARIABLE)
    if text is None:
        return None
    with suppress(ValueError):
        if math.isfinite(value := float(text)):
            return value
    raise InputError(f"{THRESHOLD_VARIABLE} is {text!r:.40}. Set a number such as -1e30, or none.")


def library_path() -> Path | None:
    """None where the setting is empty."""
    if not (named := os.environ.get(SETTING, "").strip()):
        return None
    folder = Path(os.path.expanduser(named)).absolute()
    # People also name the clone, or the folder of its programs.
    for root in (folder, folder / "build", *[folder.parent] * (folder.name == "bin")):
        for place in PLACES:
            if (root / place).is_file():
                _library(root / place)
                return root / place
    raise InputError(f"{SETTING}: {folder} has no {PLACES[0]}. {HOW}")


@cache
def _library(path: Path) -> ctypes.CDLL:
    try:
        library = ctypes.CDLL(str(path))
        library.llama_use_sparse_inference  # noqa: B018  (llama.cpp's has the same name)
        for name, (result, *arguments) in SIGNATURES.items():
            function = getattr(library, f"llama_{name}")
            function.restype, function.argtypes = result, arguments
    except (AttributeError, OSError) as error:
        raise InputError(f"{SETTING}: not PowerInfer's library ({error}). {HOW}") from None
    return library


class Loaded:
    """A model with one sequence."""

    def __init__(self, path: Path, context: int, threads: int, all_logits: bool) -> None:
        if not (found := library_path()):
            raise InputError(f"{path} runs only on PowerInfer. {HOW}")
        threshold_override()  # the engine would take a mistyped one for 0
        self.library = library = _library(found)
        self.device = "cuda" if hasattr(library, "ggml_cublas_loaded") else "cpu"
        library.llama_log_set(_SILENCE, None)
        library.llama_backend_init(False)
        wanted = library.llama_context_default_params()
        wanted.context, wanted.batch, wanted.all_logits = context, min(context, BATCH), all_logits
        self.model = library.llama_load_model_from_file_with_context(
            os.fsencode(path), library.llama_model_default_params(), ctypes.byref(wanted)
        )
        self.context = self.model and library.llama_new_context_with_model(self.model, wanted)
        if not self.context:
            raise RuntimeError("PowerInfer cannot load it")
        self.all_logits, self.length = all_logits, 0
        self.vocabulary: int = library.llama_n_vocab(self.model)
        self.eos: int = library.llama_token_eos(self.model)
        self.use_threads(threads)

    def use_threads(self, threads: int) -> None:
        self.threads = max(threads, 1 if self.device == "cpu" else 2)  # one drives the GPU
        self.library.llama_set_n_threads(self.context, self.threads, self.threads)

    def read(self, ids: Sequence[int]) -> Logits:
        """Add ids after the first `length`. Logits for each, or only for the last of a batch."""
        parts = []
        for start in range(0, len(ids), BATCH):
            batch = np.array(ids[start : start + BATCH], np.int32)
            if self.library.llama_eval(self.context, batch.ctypes.data, len(batch), self.length):
                raise RuntimeError("PowerInfer's context is full")
            self.length += len(batch)
            shape = (len(batch) if self.all_logits else 1, self.vocabulary)
            logits = self.library.llama_get_logits(self.context)
            parts.append(np.ctypeslib.as_array(logits, shape).copy())
        return np.concatenate(parts)

    def encode_plain(self, text: str) -> list[int]:
        data = text.encode()
        ids = np.empty(3 * len(data) + 4, np.int32)
        tokenize = self.library.llama_tokenize
        count = tokenize(self.model, data, len(data), ids.ctypes.data, len(ids), False, False)
        return list(ids[:count].tolist())

    def piece(self, token: int) -> bytes:
        room = ctypes.create_string_buffer(LONGEST_PIECE)
        size = self.library.llama_token_to_piece(self.model, token, room, len(room))
        return ctypes.string_at(room, max(size, 0))
