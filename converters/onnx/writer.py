"""Writing the folder that onnxruntime-genai loads."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from converters.checkpoint.export import special_ids, write_json, write_tokenizer
from converters.checkpoint.source import Source
from converters.onnx.builder import DATA_FILE, Builder
from converters.onnx.graph import decoder_model
from converters.onnx.plan import rotates_apart
from converters.onnx.sampling import search_keys
from converters.onnx.tokenizer import tokenizer_spec
from converters.onnx.weights import Precision
from converters.plan import type_names
from converters.tensors import Tensors
from quantizers.grids import Grid

MODEL_FILE = "model.onnx"
# The engine allocates its cache for this many tokens unless the caller asks otherwise.
DEFAULT_MAX_LENGTH = 4096
# As the engine's own builder sets them.
PROVIDER_OPTIONS = {"cuda": {"enable_cuda_graph": "0"}, "dml": {"enable_graph_capture": "1"}}


def write(
    folder: Path,
    source: Source,
    kind: str,
    provider: str,
    grids: Mapping[str, Grid],
    tensors: Tensors,
) -> dict[str, str]:
    """Returns the type of each matrix."""
    precision = Precision(provider, torch.float32 if kind == "fp32" else torch.float16)
    with (folder / DATA_FILE).open("wb") as data:
        model = decoder_model(Builder(data), source.decoder, tensors, precision)
    (folder / MODEL_FILE).write_bytes(model.SerializeToString())
    write_json(folder / "genai_config.json", _genai_config(source, provider))
    write_tokenizer(folder, source, tokenizer_spec(source))
    return type_names(source.decoder, kind, grids)


def _genai_config(source: Source, provider: str) -> dict[str, Any]:
    decoder = source.decoder
    inputs = ["input_ids", "attention_mask"] + ["position_ids"] * rotates_apart(decoder, provider)
    return {
        "model": {
            "type": source.family.architecture,
            "vocab_size": decoder.vocab,
            "context_length": decoder.context,
            **special_ids(source),
            "decoder": {
                "filename": MODEL_FILE,
                "session_options": {
                    "provider_options": []
                    if provider == "cpu"
                    else [{provider: PROVIDER_OPTIONS[provider]}]
                },
                "hidden_size": decoder.hidden,
                "head_size": decoder.head_size,
                "num_attention_heads": decoder.heads,
                "num_key_value_heads": decoder.kv_heads,
                "num_hidden_layers": decoder.blocks,
                "inputs": {
                    **{name: name for name in inputs},
                    "past_key_names": "past_key_values.%d.key",
                    "past_value_names": "past_key_values.%d.value",
                },
                "outputs": {
                    "logits": "logits",
                    "present_key_names": "present.%d.key",
                    "present_value_names": "present.%d.value",
                },
            },
        },
        "search": {
            **search_keys(source.sampling),
            "max_length": min(decoder.context, DEFAULT_MAX_LENGTH),
            "past_present_share_buffer": True,
        },
    }
