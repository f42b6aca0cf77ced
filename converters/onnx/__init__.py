"""This package writes, reads back and runs ONNX models for onnxruntime-genai."""

from functools import partial
from pathlib import Path
from typing import Literal, Self

from pydantic import model_validator

from converters.format import Format, has_file
from converters.target import LongContext, Target

GENAI_CONFIG = "genai_config.json"


class OnnxTarget(Target):
    types = ("fp32", "fp16", "int8", "int4")

    group_size: Literal[16, 32, 64, 128, 256] | None = None
    symmetric: bool | None = None
    provider: Literal["cpu", "cuda", "dml"] = "cpu"
    long_context: LongContext = False

    @model_validator(mode="after")
    def _check_provider(self) -> Self:
        if self.type == "fp32" and self.provider != "cpu":
            raise ValueError(f"{self.provider} computes in fp16; use type: fp16 or provider: cpu")
        return self


ONNX = Format(
    OnnxTarget,
    "converters.onnx.converter:OnnxConverter",
    "converters.onnx.engine:OnnxRuntimeGenAI",
    runs_on="onnxruntime-genai",
    key_file=GENAI_CONFIG,
    recognises=partial(has_file, GENAI_CONFIG),
    weight_files=partial(Path.glob, pattern="*.onnx*"),
    extras=("onnx",),
    default_types=("int4",),
    library="onnxruntime-genai",
    card=Path(__file__).with_name("card.md").read_text("utf-8"),
    colours=("#6d28d9", "#b9a2fb"),
)
