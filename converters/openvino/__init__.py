"""This package writes, reads back and runs OpenVINO IR, for openvino and openvino-genai."""

from functools import partial
from pathlib import Path
from typing import Literal, Self

from pydantic import Field, model_validator

from converters.format import Format, has_file
from converters.target import DEFAULT_GROUP, LongContext, Target

MODEL_FILE = "openvino_model.xml"
NPU_GROUP = 128


class OpenVinoTarget(Target):
    types = ("fp16", "int8", "int4")
    own_methods = ("nncf",)

    group_size: Literal[-1, 16, 32, 64, 128, 256] | None = None
    symmetric: bool | None = None
    ratio: float = Field(default=1.0, gt=0, le=1)
    all_layers: bool = False
    awq: bool = False
    scale_estimation: bool = False
    device: Literal["cpu", "npu"] = Field(
        default="cpu", description="npu keeps to what the NPU plugin compiles. cpu also suits GPUs."
    )
    long_context: LongContext = False

    @model_validator(mode="after")
    def _check_options(self) -> Self:
        data_aware = self.awq or self.scale_estimation
        if data_aware and self.method != "nncf":
            raise ValueError("awq and scale_estimation are NNCF's options; set method: nncf")
        if self.method == "nncf" and self.smoothing not in (None, self.awq):
            raise ValueError("NNCF smooths only with awq: true; remove smoothing, and set awq")
        if self.type is None and self.method == "nncf":
            raise ValueError("NNCF needs a type; give one, or remove method")
        if self.type != "int4" and (self.ratio < 1 or self.all_layers or data_aware):
            raise ValueError("ratio, all_layers, awq and scale_estimation need type: int4")
        if self.tensors and self.ratio < 1:
            raise ValueError("ratio and tensors both choose types; use size in place of ratio")
        if self.type == "int8" and self.group_size not in (None, -1):
            raise ValueError("OpenVINO's int8 has one scale for each row; remove group_size")
        if self.device == "npu" and self.group_size in (16, 32):
            raise ValueError("the NPU plugin compiles no groups under 64; remove group_size")
        if self.device == "npu" and self.long_context:
            raise ValueError("the NPU plugin is wrong past longrope's switch; remove long_context")
        return self

    @property
    def group(self) -> int | None:
        """Return the group size, or None if each row has one scale."""
        if self.group_size == -1 or self.type != "int4":
            return None
        return self.group_size or (NPU_GROUP if self.device == "npu" else DEFAULT_GROUP)

    @property
    def by_nncf(self) -> bool:
        return self.method == "nncf" and self.quantized

    @property
    def extras(self) -> tuple[str, ...]:
        return ("nncf",) if self.by_nncf else ()

    def exporter_reads_text(self, text_given: bool) -> bool:
        data_aware = self.awq or self.scale_estimation or (text_given and self.ratio < 1)
        return self.by_nncf and data_aware


OPENVINO = Format(
    OpenVinoTarget,
    "converters.openvino.converter:OpenVinoConverter",
    "converters.openvino.engine:OpenVINO",
    runs_on="OpenVINO",
    key_file=MODEL_FILE,
    recognises=partial(has_file, MODEL_FILE),
    weight_files=partial(Path.glob, pattern="openvino_model.*"),
    extras=("openvino",),
    default_types=("int4",),
    library="openvino",
    card=Path(__file__).with_name("card.md").read_text("utf-8"),
    colours=("#0369a1", "#5cc4f7"),
)
