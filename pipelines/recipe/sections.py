"""Define the sections of a recipe and their keys."""

import re
from typing import Annotated, Any, Literal

import yaml
from pydantic import BeforeValidator, Field, SerializeAsAny, field_validator, model_validator

from converters.registry import FORMATS
from converters.sizes import parse_bytes
from converters.target import CASELESS_KEYS, Limit, Section, Target
from pipelines.recipe.addresses import hub_address

Count = Annotated[int, Field(strict=True, ge=1, le=1 << 20, description="How many sequences.")]
Context = Annotated[int, Field(strict=True, ge=8, le=1 << 20, description="Tokens per sample.")]
Text = Annotated[
    str | None,
    Field(
        description="A text or data set (.txt, .jsonl, .json, .csv, .parquet, or their .gz), "
        "or hf://datasets/OWNER/NAME/FILE."
    ),
]
NonEmptyText = Annotated[str, Field(min_length=1, max_length=1 << 14)]
FOLDER_NAME = r"\w[\w.+-]{0,99}"


class SourceSettings(Section):
    path: str = Field(min_length=1, description="A Hub id or a folder: a model or a PEFT adapter.")
    revision: str | None = Field(default=None, description="A branch, tag or commit on the Hub.")
    adapter: str | None = Field(default=None, description="A LoRA adapter's Hub id or folder.")
    name: str | None = Field(
        default=None,
        pattern=r"^\w[\w .+-]{0,79}$",
        description="The model's name in the files and the model card.",
    )
    chat_template: str | None = Field(
        default=None, description="A file, Jinja text or built-in name to use instead."
    )

    @model_validator(mode="before")
    @classmethod
    def _split_revision(cls, values: Any) -> Any:
        match values:
            case {"path": str(path)} if (parsed := hub_address(path)) and parsed[1]:
                if values.get("revision") not in (None, parsed[1]):
                    raise ValueError(f"the path names the revision {parsed[1]}; remove one of them")
                return values | {"path": parsed[0], "revision": parsed[1]}
        return values


class Calibration(Section):
    text: Text = None
    samples: Count = 64
    context: Context = 512
    distillation_tokens: int | None = Field(
        default=None,
        strict=True,
        ge=1,
        le=1 << 24,
        description="What effort: best trains on. By default, four times samples × context.",
    )


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


class Validation(Section):
    text: Text = None
    samples: Count = 16
    context: Context = 512
    max_kld: Limit | None = Field(default=None, description="A target fails above this KLD.")
    max_perplexity_ratio: Limit | None = Field(
        default=None, description="A target fails above this multiple of the source's perplexity."
    )
    baseline_tolerance: Annotated[float, Field(ge=0, allow_inf_nan=False)] | None = Field(
        default=None,
        description="With --baseline: the fraction by which KLD, perplexity and size may rise.",
    )
    engine_precision: Literal["default", "f32"] = Field(
        default="default", description="f32 turns off OpenVINO's reduced precision."
    )
    tasks: tuple[NonEmptyText, ...] = Field(
        default=(), max_length=100, description="lm-evaluation-harness task names or YAML files."
    )
    task_samples: int | None = Field(
        default=None, strict=True, ge=1, description="Questions from each task; by default all."
    )
    prompts: Annotated[tuple[NonEmptyText, ...], BeforeValidator(_as_list)] = Field(
        default=(), max_length=16, description="Replaces the prompts of the sample replies."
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
    def _normalize_repo(cls, repo: str | None) -> str | None:
        if repo is None:
            return None
        # The placeholders are made valid in a repository name, so that a pasted URL parses too.
        parsed = hub_address(re.sub(r"\{(model|format|target)\}", r"_0\1_0", repo.strip()))
        if not parsed or parsed[1]:
            raise ValueError(
                f"{repo!r:.100} is not a repository; write OWNER/NAME, which may have {{model}}, "
                "{format} and {target} in it"
            )
        return re.sub(r"_0(model|format|target)_0", r"{\1}", parsed[0])


def check_format_name(name: str) -> str:
    """Return the name if it is a format's, and raise `ValueError` otherwise."""
    if name not in FORMATS:
        raise ValueError(f"format must be one of: {', '.join(FORMATS)}")
    return name


def _validate_target(keys: Any) -> Any:
    """Validate a target's keys with the model of its own format."""
    if not isinstance(keys, dict):
        return keys
    keys = keys | {k: keys[k].lower() for k in CASELESS_KEYS if isinstance(keys.get(k), str)}
    return FORMATS[check_format_name(str(keys.get("format")))].target.model_validate(keys)


AnyTarget = Annotated[SerializeAsAny[Target], BeforeValidator(_validate_target)]


def companion_keys() -> set[str]:
    """Return the keys by which targets name their extra input files."""
    return {key for entry in FORMATS.values() if (key := entry.target.companion_key)}


class Recipe(Section):
    source: SourceSettings
    calibration: Calibration = Calibration()
    method: str | None = Field(default=None, description="The default for all targets.")
    targets: dict[str, AnyTarget] = Field(min_length=1)
    validation: Validation = Validation()
    publish: Publish = Publish()

    def as_private(self) -> "Recipe":
        publish = self.publish.model_copy(update={"private": True})
        return self.model_copy(update={"publish": publish})

    def as_yaml(self, exclude: set[str] | None = None) -> str:
        values = self.model_dump(mode="json", exclude_defaults=True, exclude=exclude)
        if self.method:  # a target that has the default method must then say so
            for name, target in self.targets.items():
                values["targets"][name]["method"] = target.method
        return yaml.safe_dump(values, sort_keys=False, allow_unicode=True, width=100)

    @model_validator(mode="before")
    @classmethod
    def _apply_default_method(cls, values: Any) -> Any:
        match values:
            case {"method": str(method), "targets": dict(targets)}:
                shared = {"method": method}
                merged = {n: shared | t if isinstance(t, dict) else t for n, t in targets.items()}
                return values | {"targets": merged}
        return values

    @field_validator("targets", mode="before")
    @classmethod
    def _stringify_names(cls, targets: Any) -> Any:
        """Turn numeric names into strings, since YAML reads a target called 4 as a number."""
        if not isinstance(targets, dict):
            return targets
        return {str(name) if type(name) is int else name: keys for name, keys in targets.items()}

    @field_validator("targets")
    @classmethod
    def _check_target_names(cls, targets: dict[str, Target]) -> dict[str, Target]:
        for name in targets:
            if not re.fullmatch(FOLDER_NAME, name) or name in ("manifest.json", "report.html"):
                raise ValueError(f"{name!r} cannot name a folder; use letters, digits, _ . + and -")
        if len({name.casefold() for name in targets}) < len(targets):
            raise ValueError("two names differ only in case, which is one folder on many systems")
        return targets
