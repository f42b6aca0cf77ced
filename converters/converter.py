"""What planning, writing, validating and publishing ask of a format."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from converters.checkpoint.source import Source
from converters.export.plan import FilePlan, qtype_name
from converters.readback.contents import Contents
from converters.target import Target
from converters.tokenizer.tokenizer import Tokenizer
from quantizers.model.decoder import Decoder
from quantizers.model.features import features
from quantizers.model.forward import Allocate, Tick
from quantizers.qtypes.qtype import QuantType, Stored, Tensors

AnyTarget = TypeVar("AnyTarget", bound=Target)
Part = dict[str, Tensor]
# From room for large tensors, and the parts that an earlier run left: each further one, numbered.
Resume = Callable[[Allocate, Sequence[Part]], Iterator[tuple[int, Part]]]
Progress = Callable[[str, int | None], AbstractContextManager[Tick]]
Content = Path | bytes
ROPE_FEATURES = (
    *("rope.interleaved", "rope.divisors", "rope.yarn"),
    *("rope.long_divisors", "rope.short_context", "rope.amplitude"),
)


@dataclass(frozen=True)
class Companion:
    """The further files that a target names."""

    path: str  # a folder, or a Hub id
    revision: str | None  # the commit, on the Hub
    folder: Path
    files: tuple[str, ...]

    @property
    def absent(self) -> list[str]:
        return [name for name in self.files if not (self.folder / name).is_file()]


@dataclass(frozen=True)
class Costs:
    """In bytes, beyond those of any target."""

    engine_memory: int  # for its weights
    writing_memory: int = 0
    staging_disk: int = 0  # beside the output, while it is written
    cache_disk: int = 0
    streams: int = 0  # of the calibration text, that its exporter holds
    cache_dtype: torch.dtype = torch.float16  # of the engine's keys and values


@dataclass(frozen=True)
class Export(Generic[AnyTarget]):
    """One target to write, and what the build lends for that."""

    name: str
    target: AnyTarget
    folder: Path
    path: Path
    source: Source  # with the context that the artifact declares
    qtypes: Mapping[str, QuantType]
    tensors: Tensors
    sequences: Callable[[], Tensor] | None
    companion: Companion | None
    device: torch.device
    dtype: torch.dtype
    step: Progress
    resumed: Callable[[int, Resume], list[Part]]  # so many parts, through the cache

    @contextmanager
    def writing(self) -> Iterator[Tensors]:
        """The tensors, each of which moves the progress on."""
        with self.step(f"Writing {self.name}", len(self.source.decoder.shapes())) as tick:

            def counted(name: str) -> Stored:
                tick()
                return self.tensors(name)

            yield counted


@dataclass(frozen=True)
class TextLimits:
    """What an engine cannot do with text, however right the file is."""

    most_prefix: int = 1  # ids before a plain prompt
    most_stops: int | None = None
    swallows_before: bool = False  # the whitespace before a marker that asks for that
    swallows_after: bool = False
    hidden: re.Pattern[str] | None = None  # spellings that it takes for special tokens


@dataclass(frozen=True)
class Simulation:
    """The result of running a file in PyTorch, in the way that its engine would."""

    about: dict[str, Any]  # the manifest's `engine` entry, used where the engine is absent
    states: Tensor  # the head's inputs
    head: Tensor
    scores: dict[str, Any]  # further keys for the manifest
    perplexity_key: str  # the manifest's key for its perplexity, where the engine also ran


@dataclass(frozen=True)
class Publication:
    """One target on its way into a repository. Records are as the manifest spells them."""

    name: str
    folder: Path
    records: Mapping[str, Mapping[str, Any]]  # of all targets that belong there
    model_name: str
    split_size: int
    staging: Path
    step: Progress


@dataclass(frozen=True)
class Placed:
    path: str
    files: dict[str, Path]
    beside: dict[str, Content] = field(default_factory=dict)  # that its record does not list


class Converter(ABC, Generic[AnyTarget]):
    features: Collection[str] = ()  # of blocks; a model with any other is refused
    sparse = False
    effective_bits = 32  # the default KLD limit counts no matrix as wider than this
    engine_setting: str | None = None  # the variable that names a user's own build of the engine

    def lacks(self, source: Source) -> list[str]:
        """What it cannot hold of a model, whatever the target."""
        return sorted(features(source.decoder).difference(self.features))

    @abstractmethod
    def plan(self, source: Source, target: AnyTarget, companion: Companion | None) -> FilePlan:
        """From headers alone. Refuses what the format cannot hold."""

    @abstractmethod
    def write(self, export: Export[AnyTarget]) -> dict[str, Any]:
        """Returns what the record says of the content: `tensors`, and keys of its own."""

    @abstractmethod
    def contents(self, path: Path, source: Source) -> Contents:
        """Of any tool's artifact."""

    def type_name(self, qtype: QuantType | None) -> str:
        return qtype_name(qtype) if qtype else "fp16"

    def label(
        self, source: Source, target: AnyTarget, qtypes: Mapping[str, QuantType]
    ) -> str | None:
        """Return the type that names a file with these grids, where the format names one."""
        return target.type

    def costs(self, decoder: Decoder, target: AnyTarget, size: int, calibrated: bool) -> Costs:
        return Costs(size)

    def companion_files(self, present: Collection[str], decoder: Decoder, origin: str) -> list[str]:
        return []

    def check_companion(self, companion: Companion, decoder: Decoder) -> None:
        return

    def write_tokenizer(self, folder: Path, source: Source) -> bool:
        """Alone, for `Engine.text_alone` to try. False if the engine cannot load it so."""
        return False

    def text_limits(self, tokenizer: Tokenizer) -> TextLimits:
        return TextLimits()

    def engine_inputs(self, building: bool = False) -> tuple[Path | None, object]:
        """A user's own build of the engine, and its settings. Refuses one that is wrong."""
        return None, None

    def has_engine(self) -> bool:
        """Return whether the engine can run here. If it cannot, `simulate` takes its place."""
        return True

    def simulate(self, path: Path, sequences: Tensor) -> Simulation | None:
        """Run a file in PyTorch, if its engine computes something else than our decoder does."""
        return None

    def notes(self, record: Mapping[str, Any]) -> Iterable[str]:
        """For the scorecard."""
        return ()

    def place(self, publication: Publication) -> Placed:
        """Alone in its repository, a folder is the repository."""
        name, records = publication.name, publication.records
        start, file = f"{name}/" * (len(records) > 1), records[name]["path"].partition("/")[2]
        own = {start + each: publication.folder / each for each in records[name]["files"]}
        return Placed((start + file).rstrip("/") or ".", own)

    def files_beside(self, record: Mapping[str, Any], published: Collection[str]) -> list[str]:
        """Name what `place` put beside a target, given all that we published in its repository."""
        return []

    def card_values(self, name: str, records: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
        """For its lines in the card, as `own`."""
        return {}
