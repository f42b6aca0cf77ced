"""The manifest, which is written and read through this one model. docs/usage.md has its keys."""

import json
import re
from collections.abc import Callable
from pathlib import Path, PureWindowsPath
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError

from converters.errors import InputError
from converters.files import read_json
from pipelines.recipe.sections import FOLDER_NAME, FormatsTarget, Recipe, known_format

MANIFEST = "manifest.json"


def _within_its_folder(path: str) -> str:
    if ".." in re.split(r"[\\/]", path) or PureWindowsPath(path).anchor:
        raise ValueError("it leads out of the build")
    return path


T = TypeVar("T")
OrAbsent = Annotated[T | None, Field(exclude_if=lambda value: value is None)]
AbsentIfEmpty = Annotated[T, Field(exclude_if=lambda value: not value)]
# A manifest may come from elsewhere, and files are deleted and uploaded by it.
Hashes = dict[Annotated[str, AfterValidator(_within_its_folder)], str]
TaskScores = dict[str, dict[str, float]]  # by task and metric, as the harness names them
FolderName = Annotated[str, Field(pattern=re.compile(rf"^{FOLDER_NAME}\Z"))]


class Entry(BaseModel):
    """Keys that it does not know, such as a format's own, are kept."""

    model_config = ConfigDict(extra="allow", frozen=True, allow_inf_nan=False)

    def changed(self, **values: Any) -> Self:
        return self.model_copy(update=values)

    def plain(self, **options: Any) -> dict[str, Any]:
        return self.model_dump(mode="json", by_alias=True, **options)


class Check(Entry):
    name: str
    passed: bool
    detail: str


class TextUsed(Entry):
    text: str
    samples: int
    context: int
    ids_sha256: str
    device: OrAbsent[str] = None
    source_perplexity: OrAbsent[float] = None


class EngineUsed(Entry):
    name: str
    version: str
    device: str
    settings: dict[str, Any]
    note: OrAbsent[str] = None
    ran: OrAbsent[bool] = None  # False where our own pass stood in


class Scores(Entry):
    """All that validating a target decides."""

    perplexity: float | None = None
    perplexity_stderr: float | None = None
    kld: float | None = None
    kld_stderr: float | None = None
    top1: float | None = None
    top1_stderr: float | None = None
    kld_by_window: OrAbsent[list[float]] = None
    kld_by_kind: AbsentIfEmpty[dict[str, float]] = {}
    sparsity: AbsentIfEmpty[list[dict[str, float]]] = []
    sparse_pass_perplexity: OrAbsent[float] = None
    tokens_per_second: float | None = None
    passed: bool | None = None
    checks: list[Check] = []
    validation: OrAbsent[TextUsed] = None
    engine: OrAbsent[EngineUsed] = None
    replies: AbsentIfEmpty[dict[str, str]] = {}
    tasks: AbsentIfEmpty[TaskScores] = {}
    baseline_kld: OrAbsent[float] = None
    baseline_kld_stderr: OrAbsent[float] = None
    baseline_kld_by_window: OrAbsent[list[float]] = None
    baseline_perplexity: OrAbsent[float] = None
    baseline_source_perplexity: OrAbsent[float] = None
    baseline_weight_bytes: OrAbsent[int] = None
    baseline_note: OrAbsent[str] = None  # why nothing was compared, or with what
    earlier_recipe: AbsentIfEmpty[bool] = False

    @property
    def engine_ran(self) -> bool:
        return not self.engine or self.engine.ran is not False

    @property
    def engine_failed(self) -> bool:
        """It may have been killed, which says nothing of the artifact."""
        return any(check.name == "engine" for check in self.checks)


class Measured(Scores):
    """Any tool's artifact."""

    format: Annotated[str, AfterValidator(known_format)]
    path: str | None = None
    weight_bytes: int | None = None


class Trial(Entry):
    weight_bytes: int
    kld: float
    estimated_kld: float


class Search(Entry):
    text: str
    samples: int
    trials: list[Trial]
    steps: AbsentIfEmpty[list[Trial]] = []


class Tuning(Entry):
    text: str  # held out
    samples: int
    klds: list[float]  # before tuning and after each round
    kld: float  # of the rounds that were kept


class Record(Measured):
    settings: FormatsTarget
    build_seconds: OrAbsent[float] = None
    memory_bytes: OrAbsent[int] = None  # to run it; an estimate
    inputs_sha256: OrAbsent[str] = None
    content_sha256: OrAbsent[str] = None  # of the source and the texts, whatever code read them
    calibration: OrAbsent[TextUsed] = None
    warnings: list[str] = []
    files: AbsentIfEmpty[Hashes] = {}
    tensors: AbsentIfEmpty[dict[str, str]] = {}
    search: OrAbsent[Search] = None
    tuning: OrAbsent[Tuning] = None
    smoothed: AbsentIfEmpty[bool] = False


class Address(Entry):
    path: str  # a folder, or a Hub id
    revision: str | None  # the commit, on the Hub

    @property
    def pinned(self) -> str:
        return f"{self.path}@{self.revision}" if self.revision else self.path


class Origin(Address):
    adapter: Address | None
    family: str
    parameters: int
    multimodal: AbsentIfEmpty[bool] = False  # and only its language model was converted

    @property
    def described(self) -> str:
        return self.path + (f" with {self.adapter.path}" if self.adapter else "")


class ScoredOrigin(Origin):
    perplexity: float | None
    tasks: AbsentIfEmpty[TaskScores] = {}


class SourceRecord(ScoredOrigin):
    name: str
    fingerprint: str = Field(min_length=1)
    content_sha256: OrAbsent[str] = None  # of all of the source that reaches the files
    tasks_sha256: OrAbsent[str] = None  # of the tasks' definitions and data
    quantization: AbsentIfEmpty[str] = ""  # how the checkpoint was stored, unless as floats
    chats: bool
    licence: dict[str, str]
    description: AbsentIfEmpty[str] = ""
    languages: AbsentIfEmpty[list[str]] = []
    datasets: AbsentIfEmpty[list[str]] = []
    tags: AbsentIfEmpty[list[str]] = []
    prompt_format: AbsentIfEmpty[str] = ""
    replies: dict[str, str]
    warnings: list[str]

    def is_of(self, origin: Origin, fingerprint: Callable[[], str | None]) -> bool:
        """New weights at the same address are the same model, and the same weights at a new one.

        `fingerprint` reads all the weights, and so is asked last.
        """
        return self.described == origin.described or (
            self.parameters == origin.parameters and self.fingerprint == fingerprint()
        )


class Manifest(Entry):
    schema_version: Literal[1] = Field(alias="schema")
    source: SourceRecord
    recipe: Recipe
    versions: dict[str, str]
    outdated: dict[FolderName, Hashes] = {}
    targets: dict[FolderName, Record] = {}
    published: OrAbsent[dict[str, list[str]]] = None  # in a repository: our files there

    def own_files(self) -> dict[str, Hashes]:
        """For each target's folder, the files that builds wrote there."""
        return self.outdated | {name: r.files for name, r in self.targets.items() if r.files}

    def flatters(self, record: Record) -> bool:
        """Whether it was calibrated on the scored text, which a stored build may only warn of."""
        warned = any("the scores are too good" in text for text in self.source.warnings)
        return warned and record.calibration is not None

    def encoded(self, **options: Any) -> bytes:
        return json.dumps(self.plain(**options), indent=2, allow_nan=False).encode() + b"\n"


def read_manifest(path: Path, cure: str) -> Manifest:
    try:
        return Manifest.model_validate(read_json(path))
    except ValidationError as error:
        fault = f"at {'.'.join(map(str, error.errors()[0]['loc'])):.80}"
    except InputError:
        fault = "it is no JSON object"
    raise InputError(f"{path} is not a manifest of this version of Quantkiln ({fault}). {cure}.")
