"""What a recipe may say."""

import re
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, field_validator, model_validator

from converters.gguf.presets import ALIASES, FLOAT_PRESETS, PRESETS
from pipelines.addresses import hub_address
from pipelines.sizes import Size, parse_bytes, parse_size

Method = Literal["gptq", "awq", "rtn"]
Count = Annotated[int, Field(strict=True, ge=1, le=1 << 20, description="How many windows.")]
Context = Annotated[int, Field(strict=True, ge=8, le=1 << 20, description="Tokens in a window.")]
Text = Annotated[
    str | None,
    Field(
        description="A text or data set (.txt, .jsonl, .json, .csv, .parquet, or packed as .gz), "
        "or hf://datasets/OWNER/NAME/FILE."
    ),
]
Limit = Annotated[float, Field(gt=0, allow_inf_nan=False)]
LongContext = Annotated[
    bool, Field(description="Declare all of a longrope model's context, past its factors' switch.")
]
DEFAULT_GROUP = 32
NPU_GROUP = 128
USUAL_RECALL = 0.98
CASELESS_KEYS = ("format", "method", "provider", "device")
FOLDER_NAME = r"\w[\w.+-]{0,99}"


def _plain_type(name: Any) -> Any:
    return re.sub(r"^f(?=\d)", "fp", name.lower()) if isinstance(name, str) else name


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


AnySection = TypeVar("AnySection", bound=Section)


class Source(Section):
    path: str = Field(min_length=1, description="A Hub id or a folder: a model or a PEFT adapter.")
    revision: str | None = Field(default=None, description="A branch, tag or commit on the Hub.")
    adapter: str | None = Field(default=None, description="A LoRA adapter's Hub id or folder.")
    chat_template: str | None = Field(
        default=None, description="Replaces the model's: a file, Jinja text or a built-in name."
    )

    @model_validator(mode="before")
    @classmethod
    def _revision_in_address(cls, values: Any) -> Any:
        match values:
            case {"path": str(path)} if (found := hub_address(path)) and found[1]:
                if values.get("revision") not in (None, found[1]):
                    raise ValueError(f"the path names the revision {found[1]}; remove one of them")
                return values | {"path": found[0], "revision": found[1]}
        return values


class Calibration(Section):
    text: Text = None
    samples: Count = 64
    context: Context = 512


class Validation(Section):
    text: Text = None
    samples: Count = 16
    context: Context = 512
    max_kld: Limit | None = Field(default=None, description="A target fails above this KLD.")
    max_perplexity_ratio: Limit | None = Field(
        default=None, description="A target fails above this multiple of the source's perplexity."
    )
    engine_precision: Literal["default", "f32"] = Field(
        default="default", description="f32 turns off OpenVINO's reduced precision."
    )


class Publish(Section):
    repo: str | None = Field(
        default=None, description="OWNER/NAME, which may have {model}, {format} and {target} in it."
    )
    private: bool = False
    split_size: Annotated[int, BeforeValidator(parse_bytes)] = Field(
        default=48 * 10**9, description="A larger GGUF file is published in parts of this size."
    )

    @field_validator("repo")
    @classmethod
    def _names_a_repository(cls, repo: str | None) -> str | None:
        if repo is None:
            return None
        # Stand-ins that are valid in a name, so that an address from a browser is read as well.
        found = hub_address(re.sub(r"\{(model|format|target)\}", r"_0\1_0", repo.strip()))
        if not found or found[1]:
            raise ValueError(
                f"{repo!r:.100} is not a repository; write OWNER/NAME, which may have {{model}}, "
                "{format} and {target} in it"
            )
        return re.sub(r"_0(model|format|target)_0", r"{\1}", found[0])


class _Target(Section):
    format: str
    type: str | None = None
    size: Annotated[Size | None, BeforeValidator(parse_size)] = Field(
        default=None, description="The best mix of types that fits: 92MB, 4.5GB, 4GiB or 4.5bpw."
    )
    max_kld: Limit | None = Field(
        default=None, description="The smallest mix of types with at most this KLD."
    )

    @model_validator(mode="after")
    def _one_goal(self) -> Self:
        given = [key for key in ("type", "size", "max_kld") if getattr(self, key) is not None]
        if len(given) != 1:
            found = f", not {' and '.join(given)}" if given else ""
            raise ValueError(f"give one of type, size and max_kld{found}")
        return self

    @property
    def quantized(self) -> bool:
        return self.type not in (*FLOAT_PRESETS, "fp32", "fp16")


class GgufTarget(_Target):
    format: Literal["gguf"]
    method: Method = "gptq"
    long_context: LongContext = False

    @field_validator("type")
    @classmethod
    def _known_preset(cls, name: str | None) -> str | None:
        if name is None:
            return None
        known = {key.lower(): ALIASES.get(key, key) for key in (*PRESETS, *ALIASES)}
        if name.lower() not in known:
            raise ValueError(f"{name!r} is not a GGUF type; choose from {', '.join(PRESETS)}")
        return known[name.lower()]


class OnnxTarget(_Target):
    format: Literal["onnx"]
    type: Annotated[
        Literal["fp32", "fp16", "int8", "int4"] | None, BeforeValidator(_plain_type)
    ] = None
    method: Method = "gptq"
    group_size: Literal[16, 32, 64, 128, 256] | None = None
    symmetric: bool | None = None
    provider: Literal["cpu", "cuda", "dml"] = "cpu"
    long_context: LongContext = False

    @model_validator(mode="after")
    def _runs_on_provider(self) -> Self:
        if self.type == "fp32" and self.provider != "cpu":
            raise ValueError(f"{self.provider} computes in fp16; use type: fp16 or provider: cpu")
        return self


class OpenVinoTarget(_Target):
    format: Literal["openvino"]
    type: Annotated[Literal["fp16", "int8", "int4"] | None, BeforeValidator(_plain_type)] = None
    method: Literal["gptq", "awq", "rtn", "nncf"] = "gptq"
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
    def _options_apply(self) -> Self:
        searching = self.awq or self.scale_estimation
        if searching and self.method != "nncf":
            raise ValueError("awq and scale_estimation are NNCF's options; set method: nncf")
        if self.type is None and self.method == "nncf":
            raise ValueError("NNCF needs a type; give one, or remove method")
        if self.type != "int4" and (self.ratio < 1 or self.all_layers or searching):
            raise ValueError("ratio, all_layers, awq and scale_estimation need type: int4")
        if self.type == "int8" and self.group_size not in (None, -1):
            raise ValueError("OpenVINO's int8 has one scale for each row; remove group_size")
        if self.device == "npu" and self.group_size in (16, 32):
            raise ValueError("the NPU plugin compiles no groups under 64; remove group_size")
        if self.device == "npu" and self.long_context:
            raise ValueError(
                "the NPU plugin goes wrong past longrope's switch; remove long_context"
            )
        return self

    @property
    def group(self) -> int | None:
        """None: one scale for each row."""
        if self.group_size == -1 or self.type != "int4":
            return None
        return self.group_size or (NPU_GROUP if self.device == "npu" else DEFAULT_GROUP)


def _sparse_type(name: Any) -> Any:
    return {"f16": "f16", "fp16": "f16", "q4_0": "Q4_0"}.get(str(name).lower(), name)


class PowerInferTarget(_Target):
    format: Literal["powerinfer"]
    type: Annotated[Literal["f16", "Q4_0"], BeforeValidator(_sparse_type)]
    method: Method = "gptq"
    predictors: str | None = Field(
        default=None, min_length=1, description="A Hub id or folder. Without it they are trained."
    )
    recall: float = Field(
        default=USUAL_RECALL, ge=0.5, lt=1, description="The share of firing neurons to predict."
    )
    predictor_rank: int | None = Field(
        default=None, strict=True, gt=0, multiple_of=32, description="By default, for each block."
    )

    @model_validator(mode="before")
    @classmethod
    def _has_no_mixes(cls, values: Any) -> Any:
        if isinstance(values, dict) and (values.get("size") or values.get("max_kld")):
            raise ValueError("PowerInfer has no mixes of types; give type: f16 or Q4_0")
        return values

    @model_validator(mode="after")
    def _trains(self) -> Self:
        if self.predictors and (self.predictor_rank or self.recall != USUAL_RECALL):
            raise ValueError(
                "recall and predictor_rank are for training; remove them or predictors"
            )
        return self


Target = GgufTarget | OnnxTarget | OpenVinoTarget | PowerInferTarget
TARGETS: dict[str, type[Section]] = {
    "gguf": GgufTarget,
    "onnx": OnnxTarget,
    "openvino": OpenVinoTarget,
    "powerinfer": PowerInferTarget,
}


class Recipe(Section):
    source: Source
    calibration: Calibration = Calibration()
    targets: dict[str, Annotated[Target, Field(discriminator="format")]] = Field(min_length=1)
    validation: Validation = Validation()
    publish: Publish = Publish()

    @field_validator("targets", mode="before")
    @classmethod
    def _any_case(cls, targets: Any) -> Any:
        """People write GGUF and AWQ."""

        def lowered(target: Any) -> Any:
            if not isinstance(target, dict):
                return target
            words = (key for key in CASELESS_KEYS if isinstance(target.get(key), str))
            return target | {key: target[key].lower() for key in words}

        if not isinstance(targets, dict):
            return targets
        # To YAML, a target called 4 is a number.
        return {str(n) if type(n) is int else n: lowered(t) for n, t in targets.items()}

    @field_validator("targets")
    @classmethod
    def _names_are_folders(cls, targets: dict[str, Target]) -> dict[str, Target]:
        for name in targets:
            if not re.fullmatch(FOLDER_NAME, name) or name in ("manifest.json", "report.html"):
                raise ValueError(f"{name!r} cannot name a folder; use letters, digits, _ . + and -")
        if len({name.casefold() for name in targets}) < len(targets):
            raise ValueError("two names differ only in case, which is one folder on many systems")
        return targets
