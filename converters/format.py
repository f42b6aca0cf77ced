"""This module defines `Format`, the registry's entry for a file format.

A format's `Converter` and `Engine` are imported on first use. A recipe is thus read without torch,
and an engine's library is loaded only in the process that runs it.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, NamedTuple

from converters.extras import require
from converters.target import Target

if TYPE_CHECKING:
    from converters.converter import Converter
    from converters.runtime.engine import Engine


class FormatStage(NamedTuple):
    """This names the results of a format's `Converter.run_stage`, in the cache and for the user."""

    cache_kind: str
    description: str


def no_files(artifact: Path) -> list[Path]:
    return []


@dataclass(frozen=True)
class Format:
    target: type[Target]
    converter_path: str  # module:class
    engine_path: str
    runs_on: str  # the engine's name, for messages
    key_file: str  # the file by which users recognise an artifact, for messages
    recognises: Callable[[Path], bool]
    weight_files: Callable[[Path], Iterable[Path]]
    # It lists the files beside an artifact that hold its vision encoder.
    vision_files: Callable[[Path], Iterable[Path]] = no_files
    extras: tuple[str, ...] = ()  # the pip extras that it needs
    # `--to FORMAT` alone builds a mix in the size of each of these presets, and then these types.
    default_sizes: tuple[str, ...] = ()
    default_types: tuple[str, ...] = ()
    file_name: str = ""  # with {} for the type; empty if an artifact is a folder
    library: str | None = None  # the model card's `library_name`
    card: str = ""  # the model card's section on how to run it, in Jinja
    colours: tuple[str, str] = ("#645e59", "#a8a29e")  # in a light report, and a dark one
    starter: Mapping[str, str] = field(default_factory=dict)  # `init`'s target keys, if not a size
    starter_name: str = ""  # `init`'s name for the target, if not the format's
    stage: FormatStage | None = None

    @property
    def converter(self) -> "Converter[Any]":
        converter: Converter[Any] = resolve_name(self.converter_path)()
        return converter

    @property
    def engine(self) -> "type[Engine]":
        require(f"A model for {self.runs_on}", *self.extras)
        engine: type[Engine] = resolve_name(self.engine_path)
        return engine


def has_file(name: str, folder: Path) -> bool:
    return (folder / name).is_file()
