"""This package writes, reads back and runs GGUF, the format of llama.cpp."""

from pathlib import Path
from typing import Literal

from pydantic import Field

from converters.format import Format
from converters.gguf.presets import ALIASES, PRESETS, QUANTIZED_PRESETS
from converters.target import LongContext, Target


class GgufTarget(Target):
    types = tuple(PRESETS)
    aliases = ALIASES
    size_presets = QUANTIZED_PRESETS

    device: Literal["cpu", "gpu"] = Field(
        default="cpu", description="The device on which a mix should run fast."
    )
    long_context: LongContext = False


def is_gguf(path: Path) -> bool:
    return path.suffix.lower() == ".gguf" and path.is_file()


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
    key_file="a .gguf file",
    recognises=is_gguf,
    weight_files=split_parts,
    extras=("gguf",),
    default_sizes=("Q2_K", "Q3_K_M", "Q4_K_M", "Q5_K_M", "Q6_K"),
    default_types=("Q8_0",),
    file_name="model-{}.gguf",
    library="gguf",
    card=Path(__file__).with_name("card.md").read_text("utf-8"),
    colours=("#c2410c", "#fb923c"),
)
