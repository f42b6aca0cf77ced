"""Write the folder that onnxruntime-genai loads."""

from pathlib import Path
from typing import Any

import torch

from converters.checkpoint.generation_config import to_generation_config
from converters.checkpoint.source import Source
from converters.export.model_config import model_config, network_keys
from converters.export.tokenizer_files import special_ids, write_json
from converters.onnx import GENAI_CONFIG, OnnxTarget
from converters.onnx.builder import DATA_FILE, Builder
from converters.onnx.delta_net import STATES
from converters.onnx.graph import cache_name, decoder_model, input_names
from converters.onnx.plan import model_type
from quantizers.model.layers import GatedDeltaNet
from quantizers.qtypes.qtype import Tensors

MODEL_FILE = "model.onnx"
# The engine allocates its cache for this many tokens unless the caller asks otherwise.
DEFAULT_MAX_LENGTH = 4096
# onnxruntime-genai's model builder sets the same options.
PROVIDER_OPTIONS = {"cuda": {"enable_cuda_graph": "0"}, "dml": {"enable_graph_capture": "1"}}


def write(folder: Path, source: Source, target: OnnxTarget, tensors: Tensors) -> None:
    storage = torch.float32 if target.type == "fp32" else torch.float16
    with (folder / DATA_FILE).open("wb") as data:
        model = decoder_model(Builder(data, target.provider, storage), source.decoder, tensors)
    (folder / MODEL_FILE).write_bytes(model.SerializeToString())
    write_json(folder / "config.json", model_config(source))
    write_json(folder / GENAI_CONFIG, _genai_config(source, target.provider))


def _genai_config(source: Source, provider: str) -> dict[str, Any]:
    decoder, sizes = source.decoder, network_keys(source)
    inputs = {name: name for name in input_names(decoder, provider)}
    outputs = {"logits": "logits"}
    for part in ("key", "value", *(STATES if decoder.layers(GatedDeltaNet) else ())):
        inputs[f"past_{part}_names"] = cache_name(part, past=True)
        outputs[f"present_{part}_names"] = cache_name(part, past=False)
    options = [] if provider == "cpu" else [{provider: PROVIDER_OPTIONS[provider]}]
    model = {
        "type": model_type(source),
        "vocab_size": decoder.vocab,
        "context_length": decoder.context,
        **special_ids(source),
        "decoder": {
            "filename": MODEL_FILE,
            "session_options": {"provider_options": options},
            "hidden_size": decoder.hidden,
            "head_size": sizes["head_dim"],
            "num_attention_heads": sizes["num_attention_heads"],
            "num_key_value_heads": sizes["num_key_value_heads"],
            "num_hidden_layers": len(decoder.blocks),
            "inputs": inputs,
            "outputs": outputs,
        },
    }
    # The engine has no min_p.
    search = {k: v for k, v in to_generation_config(source.sampling).items() if k != "min_p"}
    search["max_length"] = min(decoder.context, DEFAULT_MAX_LENGTH)
    return {"model": model, "search": search | {"past_present_share_buffer": True}}
