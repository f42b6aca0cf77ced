"""OpenVINO on the CPU: the runtime for logits, openvino-genai for text and speed."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import openvino as ov
import openvino_genai as genai

from converters.engine import EngineSettings, Logits
from converters.openvino.reader import MODEL_FILE
from converters.openvino.text import OpenVinoText

FLOAT32_HINTS = {
    "INFERENCE_PRECISION_HINT": "f32",
    "DYNAMIC_QUANTIZATION_GROUP_SIZE": "0",
    "KV_CACHE_PRECISION": "f32",
}


def model_inputs(ids: Sequence[int], past: int) -> dict[str, np.ndarray]:
    return {
        "input_ids": np.array([ids], np.int64),
        "attention_mask": np.ones((1, past + len(ids)), np.int64),
        "position_ids": np.arange(past, past + len(ids), dtype=np.int64)[None],
        "beam_idx": np.zeros(1, np.int32),
    }


class OpenVINO:
    def __init__(self, folder: Path, settings: EngineSettings) -> None:
        self.folder = folder
        self.hints = FLOAT32_HINTS if settings.float32 else {}
        self.past = 0

    @cached_property
    def request(self) -> ov.InferRequest:
        compiled = ov.Core().compile_model(self.folder / MODEL_FILE, "CPU", self.hints)
        return compiled.create_infer_request()

    @cached_property
    def pipeline(self) -> Any:
        self.__dict__.pop("request", None)  # one copy of the model in memory at a time
        return genai.LLMPipeline(self.folder, "CPU", **self.hints)

    @cached_property
    def text(self) -> OpenVinoText:
        return OpenVinoText(self.folder)

    def about(self) -> dict[str, Any]:
        compiled = self.request.get_compiled_model()
        values = {hint: compiled.get_property(hint) for hint in FLOAT32_HINTS}
        return {
            "name": "openvino",
            "version": ov.get_version().split("-")[0],
            "device": "cpu",
            "settings": {
                hint: value.get_type_name() if isinstance(value, ov.Type) else value
                for hint, value in values.items()
            },
        }

    def _infer(self, ids: Sequence[int]) -> Logits:
        wanted = {name for port in self.request.model_inputs for name in port.get_names()}
        inputs = model_inputs(ids, self.past)
        outputs = self.request.infer({name: inputs[name] for name in wanted & inputs.keys()})
        self.past += len(ids)
        return np.asarray(outputs["logits"][0], np.float32)

    def start(self, ids: Sequence[int]) -> Logits:
        self.request.reset_state()
        self.past = 0
        return self._infer(ids)

    def step(self, token: int) -> Logits:
        return np.asarray(self._infer([token])[0])

    def stops_on(self, token: int) -> bool:
        config = genai.GenerationConfig(self.folder / "generation_config.json")
        return token in config.stop_token_ids or token == config.eos_token_id

    def decode_speed(self, ids: Sequence[int], count: int) -> float:
        prompt = ov.Tensor(np.array([ids], np.int64))
        result = self.pipeline.generate(
            prompt, max_new_tokens=count, ignore_eos=True, do_sample=False
        )
        microseconds = np.median(result.perf_metrics.raw_metrics.m_durations[1:])
        return 1e6 / float(microseconds)
