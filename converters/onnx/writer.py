"""Writing the folder that onnxruntime-genai loads."""

from pathlib import Path
from typing import Any

import torch

from converters.checkpoint.sampling import generation_keys
from converters.checkpoint.source import Source
from converters.export.model_config import model_config
from converters.export.tokenizer_files import special_ids, write_json
from converters.onnx import GENAI_CONFIG, OnnxTarget
from converters.onnx.builder import DATA_FILE, Builder
from converters.onnx.graph import decoder_model
from converters.onnx.plan import model_type, rotates_apart
from quantizers.model.layers.attention import Attention
from quantizers.qtypes.qtype import Tensors

MODEL_FILE = "model.onnx"
# The engine allocates its cache for this many tokens unless the caller asks otherwise.
DEFAULT_MAX_LENGTH = 4096
# As the engine's own builder sets them.
PROVIDER_OPTIONS = {"cuda": {"enable_cuda_graph": "0"}, "dml": {"enable_graph_capture": "1"}}


def write(folder: Path, source: Source, target: OnnxTarget, tensors: Tensors) -> None:
    storage = torch.float32 if target.type == "fp32" else torch.float16
    with (folder / DATA_FILE).open("wb") as data:
        model = decoder_model(Builder(data, target.provider, storage), source.decoder, tensors)
    (folder / MODEL_FILE).write_bytes(model.SerializeToString())
    write_json(folder / "config.json", model_config(source))
    write_json(folder / GENAI_CONFIG, _genai_config(source, target.provider))


def _genai_config(source: Source, provider: str) -> dict[str, Any]:
    decoder = source.decoder
    inputs = ["input_ids", "attention_mask"] + ["position_ids"] * rotates_apart(decoder, provider)
    options = [] if provider == "cpu" else [{provider: PROVIDER_OPTIONS[provider]}]
    return {
        "model": {
            "type": model_type(source),
            "vocab_size": decoder.vocab,
            "context_length": decoder.context,
            **special_ids(source),
            "decoder": {
                "filename": MODEL_FILE,
                "session_options": {"provider_options": options},
                "hidden_size": decoder.hidden,
                "head_size": decoder.common(Attention, "head_size"),
                "num_attention_heads": decoder.common(Attention, "heads"),
                "num_key_value_heads": decoder.common(Attention, "kv_heads"),
                "num_hidden_layers": len(decoder.blocks),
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
            # The engine has no min_p.
            **{k: v for k, v in generation_keys(source.sampling).items() if k != "min_p"},
            "max_length": min(decoder.context, DEFAULT_MAX_LENGTH),
            "past_present_share_buffer": True,
        },
    }
