"""What a format is. The costly halves, its Converter and its Engine, are imported on first use:
a recipe is read without torch, and an engine's library stays in the process that runs it."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

from converters.extras import require
from converters.target import Target

if TYPE_CHECKING:
    from converters.converter import Converter
    from converters.running.engine import Engine


@dataclass(frozen=True)
class Format:
    target: type[Target]
    converter_path: str  # module:class
    engine_path: str
    runs_on: str
    sign: str  # by which people know its artifacts
    recognises: Callable[[Path], bool]
    weight_files: Callable[[Path], Iterable[Path]]
    extras: tuple[str, ...] = ()  # of the installation, without which it is refused
    usual_types: tuple[str, ...] = ()  # that `--to FORMAT` alone makes
    file_name: str = ""  # with {} for the type; none if an artifact is a folder
    library: str | None = None  # the Hub's name for what loads it
    card: str = ""  # how to run it: Jinja, within the model card's template
    colours: tuple[str, str] = ("#645e59", "#a8a29e")  # in a light report, and a dark one
    starter: Mapping[str, str] = field(default_factory=dict)  # `init`'s keys, if not a size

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
