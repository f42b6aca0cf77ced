"""This package writes, reads back and runs GGUF, the format of llama.cpp."""

from pathlib import Path
from typing import Any, Literal

from pydantic import Field, field_validator

from converters.format import Format
from converters.gguf.presets import ALIASES, PRESETS, QUANTIZED_PRESETS
from converters.target import LongContext, Target

MMPROJ = "mmproj"


class GgufTarget(Target):
    types = tuple(PRESETS)
    aliases = ALIASES
    size_presets = QUANTIZED_PRESETS

    device: Literal["cpu", "gpu"] = Field(
        default="cpu", description="The device on which a mix should run fast."
    )
    long_context: LongContext = False
    vision: Literal["f16", "Q8_0", False] | None = Field(
        default=None, description="The type of a multimodal model's mmproj file, or false for none."
    )
    draft: bool | None = Field(
        default=None, description="Whether the file includes the model's draft head, if it has one."
    )

    @field_validator("vision", mode="before")
    @classmethod
    def _known_vision(cls, value: Any) -> Any:
        if value is None or value is False:
            return value
        name = "f16" if value is True else cls._type_named(str(value))
        if name not in ("f16", "Q8_0"):
            raise ValueError(f"{value!r:.60} is not a type of mmproj; write f16, Q8_0 or false")
        return name


def is_gguf(path: Path) -> bool:
    return path.suffix.lower() == ".gguf" and path.is_file()


def is_model(path: Path) -> bool:
    """Tell a language model's file from a vision encoder's by its name, as llama.cpp does."""
    return is_gguf(path) and MMPROJ not in path.name


def mmproj_files(path: Path) -> list[Path]:
    """List the mmproj files beside a model's file, unless they might be another model's."""
    files = set(filter(is_gguf, path.parent.iterdir())).difference(split_parts(path))
    return [] if any(map(is_model, files)) else sorted(files)


def split_parts(path: Path) -> list[Path]:
    """List all the parts of a split file, given the first. Any other file is its own only part."""
    stem, is_split, _ = path.name.partition("-00001-of-")
    parts = (each for each in path.parent.iterdir() if each.name.startswith(f"{stem}-0"))
    return list(parts) if is_split else [path]


GGUF = Format(
    GgufTarget,
    "converters.gguf.converter:GgufConverter",
    "converters.gguf.engine:LlamaCpp",
    runs_on="llama.cpp and Ollama",
    key_file="a .gguf file that is no mmproj",
    recognises=is_model,
    weight_files=split_parts,
    vision_files=mmproj_files,
    extras=("gguf",),
    default_sizes=("Q2_K", "Q3_K_M", "Q4_K_M", "Q5_K_M", "Q6_K"),
    default_types=("Q8_0",),
    file_name="model-{}.gguf",
    library="gguf",
    card=Path(__file__).with_name("card.md").read_text("utf-8"),
    colours=("#c2410c", "#fb923c"),
)
