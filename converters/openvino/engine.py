"""This engine gets its logits from the OpenVINO runtime, and its tokenizer from openvino-genai."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import openvino as ov
import openvino_genai as genai

from converters.errors import InputError
from converters.files import read_json
from converters.openvino import MODEL_FILE
from converters.openvino.constants import inputs_of, matrix_constants
from converters.openvino.plan import MIN_GROUP
from converters.runtime.codec import TextCodec, load_codec
from converters.runtime.engine import (
    DEFAULT_CONTEXT,
    Engine,
    EngineOptions,
    EngineTokenizer,
    Logits,
    chosen_device,
)
from converters.tokenizer.template import Messages, Tools

FLOAT32_HINTS = {
    "INFERENCE_PRECISION_HINT": "f32",
    "DYNAMIC_QUANTIZATION_GROUP_SIZE": "0",
    "KV_CACHE_PRECISION": "f32",
}


def model_inputs(ids: Sequence[int], past: int) -> dict[str, np.ndarray]:
    """Return the model's inputs for `ids`, with `past` tokens already in the KV cache."""
    return {
        "input_ids": np.array([ids], np.int64),
        "attention_mask": np.ones((1, past + len(ids)), np.int64),
        "position_ids": np.arange(past, past + len(ids), dtype=np.int64)[None],
        "beam_idx": np.zeros(1, np.int32),
    }


class OpenVINO(Engine):
    def __init__(self, folder: Path, options: EngineOptions) -> None:
        config, core = read_json(folder / "config.json"), ov.Core()
        declared = config.get("max_position_embeddings") or config.get("seq_length")
        declared = declared or DEFAULT_CONTEXT
        self.device = chosen_device(options.device or "CPU", core.available_devices, "OpenVINO")
        self.folder = folder
        self.short_context = int(config.get("original_max_position_embeddings", declared))
        on_npu = self.device.startswith("NPU")
        if not on_npu:
            self.context = options.context(declared)
            self.max_context = options.max_context(declared)
            hints = FLOAT32_HINTS if options.float32 else {}
        else:
            # The NPU plugin prefills in chunks, and gives the first one longrope's short factors.
            self.context = self.max_context = options.context(min(declared, self.short_context))
            model = core.read_model(folder / MODEL_FILE)
            _check_for_npu(folder, model)
            hints = _static_shapes(self.context) | _attention_hints(model)
        self.compiled = core.compile_model(folder / MODEL_FILE, self.device, hints)
        self.request, self.length = self.compiled.create_infer_request(), 0
        recurrent = not on_npu and any(
            ".past.ssm." in state.name for state in self.request.query_state()
        )
        self.continues = not (on_npu or recurrent)
        self.input_names = {name for port in self.compiled.inputs for name in port.get_names()}

    @staticmethod
    def load_tokenizer(folder: Path) -> EngineTokenizer:
        return OpenVinoTokenizer(folder)

    def native_tokenizer(self) -> EngineTokenizer:
        return OpenVinoTokenizer(self.folder)

    def codec(self) -> TextCodec:
        return load_codec(self.folder)

    def describe(self) -> dict[str, Any]:
        hints = {hint: self.compiled.get_property(hint) for hint in FLOAT32_HINTS}
        type_names = {k: v.get_type_name() for k, v in hints.items() if isinstance(v, ov.Type)}
        return {
            "name": "openvino",
            "version": ov.get_version().split("-")[0],
            "device": self.device.lower(),
            "settings": hints | type_names,
        }

    def rewind(self, length: int) -> None:
        if not length:
            self.request.reset_state()
        elif length < self.length:
            for cache in self.request.query_state():  # [batch, heads, sequence, channels]
                cache.state = ov.Tensor(cache.state.data[:, :, :length].copy())
        self.length = length

    def _infer(self, ids: Sequence[int]) -> Any:
        inputs = model_inputs(ids, self.length)
        inputs = {name: inputs[name] for name in self.input_names & inputs.keys()}
        self.length += len(ids)
        return self.request.infer(inputs, share_outputs=True)["logits"][0]

    def eval(self, ids: Sequence[int]) -> Logits:
        return np.asarray(self._infer(ids)[-1], np.float32)

    def score(self, ids: Sequence[int]) -> Logits:
        self.rewind(0)
        return np.array(self._infer(ids), np.float32)

    def stops_on(self, token: int) -> bool:
        config = genai.GenerationConfig(self.folder / "generation_config.json")
        config.validate()  # as `LLMPipeline` would
        return token in config.stop_token_ids or token == config.eos_token_id


class OpenVinoTokenizer:
    def __init__(self, folder: Path) -> None:
        self.tokenizer = genai.Tokenizer(folder)

    def encode(self, text: str, add_special_tokens: bool = False) -> list[int]:
        encoded = self.tokenizer.encode(text, add_special_tokens=add_special_tokens)
        return list(encoded.input_ids.data[0].tolist())

    def encode_chat(self, messages: Messages, tools: Tools | None = None) -> list[int]:
        chat = self.tokenizer.apply_chat_template(messages, add_generation_prompt=True, tools=tools)
        return self.encode(chat)

    def prefix(self) -> list[int]:
        with_prefix = self.encode("a", add_special_tokens=True)
        return with_prefix[: len(with_prefix) - len(self.encode("a"))]

    def decode(self, ids: Sequence[int]) -> str:
        return str(self.tokenizer.decode(list(ids)))


def _check_for_npu(folder: Path, model: ov.Model) -> None:
    """Refuse a model that the NPU plugin cannot compile, or would compute wrongly."""
    constants = [constant for constant, _ in matrix_constants(model)]
    group_sizes = [c.shape[-1] for c in constants if c.get_element_type().bitwidth == 4]
    if bad := [size for size in group_sizes if size % MIN_GROUP["npu"]]:
        raise InputError(
            f"{folder} has 4-bit groups of {bad[0]}, which the NPU plugin does not compile. "
            "Build a target with device: npu, or choose another --device."
        )
    # Quantkiln gives its constants names like `3.q`. Their MatMuls get the same names, unless
    # LoRA adapters must find them by transformers' names, which contain `layers.`.
    is_ours = any(re.match(r"\d+\.", c.get_friendly_name()) for c in constants)
    has_lora_names = any("layers." in node.get_friendly_name() for node in model.get_ops())
    roles = [c.get_friendly_name().split(".")[-1] for c in constants]
    layouts = [(str(c.get_element_type()), *c.shape) for c in constants]
    if is_ours and has_lora_names and len(set(zip(roles, layouts, strict=True))) > len(set(roles)):
        raise InputError(
            f"{folder} has blocks of different types, in a form that the NPU plugin computes "
            "wrongly. Build a target with device: npu, or choose another --device."
        )


def _attention_hints(model: ov.Model) -> dict[str, str]:
    """Select static attention if the blocks' masks differ.

    The NPU plugin's default attention then computes long prompts wrongly.
    """
    nodes = (n for n in model.get_ops() if n.get_type_name() == "ScaledDotProductAttention")
    masks = {mask.get_name() for node in nodes for mask in inputs_of(node)[3:4]}
    return {"NPUW_LLM_PREFILL_ATTENTION_HINT": "STATIC"} if len(masks) > 1 else {}


def _static_shapes(context: int) -> dict[str, str]:
    """Return the properties that openvino-genai sets for an NPU."""
    return {
        "NPU_USE_NPUW": "YES",
        "NPUW_LLM": "YES",
        "NPUW_LLM_BATCH_DIM": "0",
        "NPUW_LLM_SEQ_LEN_DIM": "2",
        "NPUW_LLM_MAX_PROMPT_LEN": str(context),
        "NPUW_LLM_MIN_RESPONSE_LEN": "1",
    }
