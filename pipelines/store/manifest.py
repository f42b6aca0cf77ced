"""These pydantic models read and write manifest.json. docs/usage.md describes its keys.

A field's name is its key in the stored JSON, so fields are never renamed. In those keys, a "window"
is one sequence of the validation text, and "tuning" is distillation.
"""

import json
import re
from collections.abc import Callable
from pathlib import Path, PureWindowsPath
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError

from converters.errors import InputError
from converters.files import read_json
from pipelines.recipe.sections import FOLDER_NAME, AnyTarget, Recipe, check_format_name

MANIFEST = "manifest.json"


def _check_inside_folder(path: str) -> str:
    if ".." in re.split(r"[\\/]", path) or PureWindowsPath(path).anchor:
        raise ValueError("the path leads out of the build's folder")
    return path


T = TypeVar("T")
# These fields are left out of the JSON when they are None, or empty.
OrAbsent = Annotated[T | None, Field(exclude_if=lambda value: value is None)]
AbsentIfEmpty = Annotated[T, Field(exclude_if=lambda value: not value)]
# These paths are checked, because a manifest may be untrusted and decides what is deleted or sent.
Hashes = dict[Annotated[str, AfterValidator(_check_inside_folder)], str]
TaskScores = dict[str, dict[str, float]]  # by task and metric, as the harness names them
FolderName = Annotated[str, Field(pattern=re.compile(rf"^{FOLDER_NAME}\Z"))]


class Entry(BaseModel):
    """This is the immutable base of every model here. It keeps unknown keys, such as a format's."""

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
    ran: OrAbsent[bool] = None  # False if Quantkiln simulated the engine


class Scores(Entry):
    """These are the results of validating an artifact."""

    perplexity: float | None = None
    perplexity_stderr: float | None = None
    kld: float | None = None
    kld_stderr: float | None = None
    top1: float | None = None
    top1_stderr: float | None = None
    kld_by_window: OrAbsent[list[float]] = None
    kld_by_kind: AbsentIfEmpty[dict[str, float]] = {}  # by kind of text, such as prose or code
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
    baseline_note: OrAbsent[str] = None  # why nothing was compared, or which target was
    earlier_recipe: AbsentIfEmpty[bool] = False  # the recipe or its inputs have changed since

    @property
    def engine_ran(self) -> bool:
        return not self.engine or self.engine.ran is not False

    @property
    def engine_failed(self) -> bool:
        """Return whether the engine crashed or was killed, perhaps by no fault of the artifact."""
        return any(check.name == "engine" for check in self.checks)


class Measured(Scores):
    """These are the scores of an artifact that any tool may have made."""

    format: Annotated[str, AfterValidator(check_format_name)]
    path: str | None = None
    weight_bytes: int | None = None


class Trial(Entry):
    weight_bytes: int
    kld: float
    estimated_kld: float


class Search(Entry):
    """This records the search for the smallest mix of types that meets `max_kld`."""

    text: str
    samples: int
    trials: list[Trial]
    steps: AbsentIfEmpty[list[Trial]] = []


class Tuning(Entry):
    """This records how distillation changed the KLD on held-out text."""

    text: str
    samples: int
    tokens: OrAbsent[int] = None  # that it trained on
    klds: list[float]  # the first is before distillation, and the last after it
    kld: float  # of the version that was kept


class VisionFile(Entry):
    """This is the file with a target's vision encoder. `weight_bytes` does not count it."""

    file: str  # one of the target's `files`
    type: str
    size: int


class Record(Measured):
    """This records a target that Quantkiln built: its settings, its files and its scores."""

    settings: AnyTarget
    build_seconds: OrAbsent[float] = None
    memory_bytes: OrAbsent[int] = None  # an estimate of what running it takes
    inputs_sha256: OrAbsent[str] = None  # of everything that decides the bytes, code included
    content_sha256: OrAbsent[str] = None  # of the source and the texts alone
    calibration: OrAbsent[TextUsed] = None
    warnings: list[str] = []
    files: AbsentIfEmpty[Hashes] = {}
    tensors: AbsentIfEmpty[dict[str, str]] = {}
    vision: OrAbsent[VisionFile] = None
    search: OrAbsent[Search] = None
    tuning: OrAbsent[Tuning] = None
    smoothed: AbsentIfEmpty[bool] = False
    calibration_overlaps: bool = Field(default=False, exclude=True)  # set by a migration only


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
    multimodal: AbsentIfEmpty[bool] = False  # if so, a target may have a `vision` file

    @property
    def described(self) -> str:
        return self.path + (f" with {self.adapter.path}" if self.adapter else "")


class ScoredOrigin(Origin):
    perplexity: float | None
    tasks: AbsentIfEmpty[TaskScores] = {}


class SourceRecord(ScoredOrigin):
    name: str
    fingerprint: str = Field(min_length=1)
    content_sha256: OrAbsent[str] = None  # of everything in the source that affects the files
    vision_sha256: OrAbsent[str] = None  # of the vision encoder, which the other two leave out
    tasks_sha256: OrAbsent[str] = None  # of the tasks' definitions and data
    quantization: AbsentIfEmpty[str] = ""  # how the checkpoint was quantized, if it was
    chats: bool  # whether it has a chat template
    licence: dict[str, str]
    description: AbsentIfEmpty[str] = ""
    languages: AbsentIfEmpty[list[str]] = []
    datasets: AbsentIfEmpty[list[str]] = []
    tags: AbsentIfEmpty[list[str]] = []
    prompt_format: AbsentIfEmpty[str] = ""
    replies: dict[str, str]
    warnings: list[str]

    def is_of(self, origin: Origin, fingerprint: Callable[[], str | None]) -> bool:
        """Return whether `origin` is this model: it has the same path or id, or the same weights.

        `fingerprint` reads all the weights, so it is called only if nothing else decides.
        """
        return self.described == origin.described or (
            self.parameters == origin.parameters and self.fingerprint == fingerprint()
        )


class Manifest(Entry):
    schema_version: Literal[1] = Field(alias="schema")
    source: SourceRecord
    recipe: Recipe
    versions: dict[str, str]
    outdated: dict[FolderName, Hashes] = {}  # earlier targets that the recipe no longer describes
    targets: dict[FolderName, Record] = {}
    published: OrAbsent[dict[str, list[str]]] = None  # on the Hub: our files' content ids

    def own_files(self) -> dict[str, Hashes]:
        """Return the files that builds wrote, by the name of their target's folder."""
        return self.outdated | {name: r.files for name, r in self.targets.items() if r.files}

    def encoded(self, **options: Any) -> bytes:
        return json.dumps(self.plain(**options), indent=2, allow_nan=False).encode() + b"\n"


def read_manifest(path: Path, cure: str) -> Manifest:
    """Read a manifest. If it is invalid, the error ends with the sentence `cure`."""
    try:
        return Manifest.model_validate(read_json(path))
    except ValidationError as error:
        reason = f"at {'.'.join(map(str, error.errors()[0]['loc'])):.80}"
    except InputError:
        reason = "it is not a JSON object"
    raise InputError(f"{path} is not a manifest of this version of Quantkiln ({reason}). {cure}.")
