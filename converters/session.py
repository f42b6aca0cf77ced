"""What chat and the server ask of a stock engine. Each format's `session` module has one."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import psutil

from converters.checkpoint.files import read_json
from converters.engine import Logits
from converters.errors import InputError

# Engines allocate their cache for the whole context, which some models put at 131,072.
USUAL_CONTEXT = 4096


@dataclass(frozen=True)
class Placement:
    """As the user asks. None leaves the choice to the artifact."""

    max_length: int | None = None
    device: str | None = None
    gpu_layers: int | None = None


@dataclass(frozen=True)
class Special:
    id: int
    lstrip: bool  # it swallows the whitespace before it
    rstrip: bool


@dataclass(frozen=True)
class Lexicon:
    """How an artifact turns text into ids and back."""

    encode_plain: Callable[[str], list[int]]  # takes no spelling for a special token
    pieces: Sequence[bytes]  # what each id prints
    specials: Mapping[str, Special]
    prefix: Sequence[int]
    stops: Collection[int]
    template: str | None
    bos: str
    eos: str


class Session(Protocol):
    """One sequence on one device."""

    lexicon: Lexicon
    context: int
    short_context: int  # past it, longrope turns the whole sequence by other angles
    device: str
    continues: bool  # whether it can rewind, and read more than one id after the start

    def rewind(self, length: int) -> None:
        """Forget all but the first `length` ids."""

    def read(self, ids: Sequence[int]) -> Logits:
        """Add ids to the sequence; the logits [vocabulary] after the last."""


def chosen_context(wanted: Placement, trained: int) -> int:
    if wanted.max_length and wanted.max_length > trained:
        raise InputError(f"--max-length: this model takes {trained} tokens at most.")
    return wanted.max_length or min(trained, USUAL_CONTEXT)


def usual_threads() -> int:
    return int(min(psutil.cpu_count(logical=False) or 1, psutil.cpu_count()))


def short_context(folder: Path, context: int) -> int:
    return int(read_json(folder / "config.json").get("original_max_position_embeddings", context))


def chosen_device(wanted: str, present: Sequence[str], engine: str) -> str:
    """`GPU` also names `GPU.0`."""
    for device in present:
        if wanted.lower() in (device.lower(), device.lower().partition(".")[0]):
            return device
    raise InputError(
        f"--device: {engine} has no {wanted!r:.40} here. Choose from: {', '.join(present)}."
    )
