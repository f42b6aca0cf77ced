"""What a recipe may say."""

import re
from typing import Annotated, Any, Literal

import yaml
from pydantic import BeforeValidator, Field, SerializeAsAny, field_validator, model_validator

from converters.registry import FORMATS
from converters.sizes import parse_bytes
from converters.target import CASELESS_KEYS, Limit, Section, Target
from pipelines.recipe.addresses import hub_address

Count = Annotated[int, Field(strict=True, ge=1, le=1 << 20, description="How many windows.")]
Context = Annotated[int, Field(strict=True, ge=8, le=1 << 20, description="Tokens in a window.")]
Text = Annotated[
    str | None,
    Field(
        description="A text or data set (.txt, .jsonl, .json, .csv, .parquet, or packed as .gz), "
        "or hf://datasets/OWNER/NAME/FILE."
    ),
]
Words = Annotated[str, Field(min_length=1, max_length=1 << 14)]
FOLDER_NAME = r"\w[\w.+-]{0,99}"


class SourceSettings(Section):
    path: str = Field(min_length=1, description="A Hub id or a folder: a model or a PEFT adapter.")
    revision: str | None = Field(default=None, description="A branch, tag or commit on the Hub.")
    adapter: str | None = Field(default=None, description="A LoRA adapter's Hub id or folder.")
    name: str | None = Field(
        default=None,
        pattern=r"^\w[\w .+-]{0,79}$",
        description="What the files and the card call the model.",
    )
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


def _listed(value: Any) -> Any:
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
        description="With --baseline: the share by which KLD, perplexity and size may rise.",
    )
    engine_precision: Literal["default", "f32"] = Field(
        default="default", description="f32 turns off OpenVINO's reduced precision."
    )
    tasks: tuple[Words, ...] = Field(
        default=(), max_length=100, description="Of lm-evaluation-harness: names, or YAML files."
    )
    task_samples: int | None = Field(
        default=None, strict=True, ge=1, description="Questions from each task; by default all."
    )
    prompts: Annotated[tuple[Words, ...], BeforeValidator(_listed)] = Field(
        default=(), max_length=16, description="For the sample replies, in place of ours."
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


def known_format(name: str) -> str:
    if name not in FORMATS:
        raise ValueError(f"format must be one of: {', '.join(FORMATS)}")
    return name


def _as_its_format(keys: Any) -> Any:
    if not isinstance(keys, dict):
        return keys
    keys = keys | {k: keys[k].lower() for k in CASELESS_KEYS if isinstance(keys.get(k), str)}
    return FORMATS[known_format(str(keys.get("format")))].target.model_validate(keys)


FormatsTarget = Annotated[SerializeAsAny[Target], BeforeValidator(_as_its_format)]


def companion_keys() -> set[str]:
    return {key for kind in FORMATS.values() if (key := kind.target.companion_key)}


class Recipe(Section):
    source: SourceSettings
    calibration: Calibration = Calibration()
    method: str | None = Field(default=None, description="For the targets that name none.")
    targets: dict[str, FormatsTarget] = Field(min_length=1)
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
    def _method_for_all(cls, values: Any) -> Any:
        match values:
            case {"method": str(method), "targets": dict(targets)}:
                shared = {"method": method}
                each = {n: shared | t if isinstance(t, dict) else t for n, t in targets.items()}
                return values | {"targets": each}
        return values

    @field_validator("targets", mode="before")
    @classmethod
    def _numbers_as_names(cls, targets: Any) -> Any:
        """To YAML, a target called 4 is a number."""
        if not isinstance(targets, dict):
            return targets
        return {str(name) if type(name) is int else name: keys for name, keys in targets.items()}

    @field_validator("targets")
    @classmethod
    def _names_are_folders(cls, targets: dict[str, Target]) -> dict[str, Target]:
        for name in targets:
            if not re.fullmatch(FOLDER_NAME, name) or name in ("manifest.json", "report.html"):
                raise ValueError(f"{name!r} cannot name a folder; use letters, digits, _ . + and -")
        if len({name.casefold() for name in targets}) < len(targets):
            raise ValueError("two names differ only in case, which is one folder on many systems")
        return targets
