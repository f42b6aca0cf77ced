"""Encode an image with libmtmd, llama.cpp's library for multimodal input."""

import ctypes
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import llama_cpp
import numpy as np
from llama_cpp import mtmd_cpp as mtmd

from converters.runtime.engine import Embeddings, Image


@contextmanager
def image_prompt(
    llama: llama_cpp.Llama, mmproj: Path, image: Image, before: str = "", after: str = ""
) -> Iterator[tuple[Any, Any]]:
    """Yield libmtmd's context, and its chunks for an image between two texts."""
    options = mtmd.mtmd_context_params_default()
    options.use_gpu = options.warmup = options.print_timings = False
    options.n_threads = llama.n_threads
    with ExitStack() as stack:
        if not (context := mtmd.mtmd_init_from_file(os.fsencode(mmproj), llama.model, options)):
            raise RuntimeError(f"libmtmd cannot load {mmproj.name} for this model.")
        stack.callback(mtmd.mtmd_free, context)
        pixels = (ctypes.c_uint8 * image.size).from_buffer_copy(image.tobytes())
        bitmap = mtmd.mtmd_bitmap_init(image.shape[1], len(image), pixels)
        chunks = mtmd.mtmd_input_chunks_init()
        assert bitmap and chunks
        stack.callback(mtmd.mtmd_bitmap_free, bitmap)
        stack.callback(mtmd.mtmd_input_chunks_free, chunks)
        text = before.encode() + mtmd.mtmd_default_marker() + after.encode()
        prompt = ctypes.pointer(mtmd.mtmd_input_text(text, len(text), False, True))
        if mtmd.mtmd_tokenize(context, chunks, prompt, (mtmd.mtmd_bitmap_p_ctypes * 1)(bitmap), 1):
            raise RuntimeError("libmtmd cannot prepare an image.")
        yield context, chunks


def embed_image(llama: llama_cpp.Llama, mmproj: Path, image: Image) -> Embeddings:
    """Return the embeddings of an image, or of its first tile if libmtmd cuts it up."""
    with image_prompt(llama, mmproj, image) as (context, chunks):
        count = mtmd.mtmd_input_chunks_size(chunks)
        chunk = next(
            each
            for index in range(count)
            if (each := mtmd.mtmd_input_chunks_get(chunks, index))
            and mtmd.mtmd_input_chunk_get_type(each) == mtmd.MTMD_INPUT_CHUNK_TYPE_IMAGE
        )
        if mtmd.mtmd_encode_chunk(context, chunk):
            raise RuntimeError("libmtmd cannot encode an image.")
        width = llama_cpp.llama_model_n_embd_inp(llama.model)
        shape = (mtmd.mtmd_input_chunk_get_n_tokens(chunk), width)
        return np.ctypeslib.as_array(mtmd.mtmd_get_output_embd(context), shape).copy()
