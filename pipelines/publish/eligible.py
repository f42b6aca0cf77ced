"""Which of a build's targets may be published: those that passed, and are still as they were."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, ValidationError

from converters.checkpoint.files import read_json
from converters.checkpoint.licence import licence_names
from converters.errors import InputError, gathering
from pipelines.hashes import file_hash
from pipelines.output import MANIFEST, Manifest, flattered
from pipelines.progress import step
from pipelines.recipe import FOLDER_NAME, Recipe, Target

# A manifest may come from elsewhere, and must not name a file outside its folder.
FileName = Annotated[str, Field(pattern=r"^\w[\w .+-]*$")]
FilePath = Annotated[str, Field(pattern=r"^(\w+/)?\w[\w .+-]*$")]


class _Check(BaseModel):
    name: str
    passed: bool
    detail: str


class _Record(BaseModel):
    format: Literal["gguf", "onnx", "openvino", "powerinfer"]
    settings: Target
    passed: bool | None
    checks: list[_Check]
    preset: FileName | None = None
    files: dict[FilePath, str] = {}


class _Place(BaseModel):
    path: str
    revision: str | None


class _Source(_Place):
    adapter: _Place | None
    name: str
    parameters: int
    fingerprint: str
    warnings: list[str]
    chats: bool
    licence: dict[str, str]
    perplexity: float | None


class _Build(BaseModel):
    version: Literal[1] = Field(alias="schema")
    source: _Source
    recipe: Recipe
    versions: dict[str, Any]
    targets: dict[Annotated[str, Field(pattern=f"^{FOLDER_NAME}$")], _Record] = Field(min_length=1)


def read_build(folder: Path) -> Manifest:
    path = folder / MANIFEST
    if not path.is_file():
        raise InputError(f"{folder} has no {MANIFEST}. Give a build's folder, as artifacts/RECIPE.")
    manifest = read_json(path)
    try:
        manifest["recipe"] = _Build.model_validate(manifest).recipe.model_dump(mode="json")
    except ValidationError as error:
        place = ".".join(map(str, error.errors()[0]["loc"]))
        raise InputError(
            f"{path} is not as this version of Quantkiln writes it (at {place:.80}). Build again."
        ) from None
    return manifest


def drop_private_files(manifest: Manifest) -> list[str]:
    """Earlier versions took any file with such a word in its name for a licence. Returns those."""
    dropped = []
    for name, record in manifest["targets"].items():
        files = record.get("files", {})
        for file in sorted(files.keys() - licence_names(files)):
            if re.search("licen[cs]e|notice|use[_ -]policy|copying", file, re.IGNORECASE):
                del files[file]
                dropped.append(f"{name}/{file}")
    return dropped


def check_targets(folder: Path, manifest: Manifest, only: Sequence[str]) -> list[str]:
    """Returns the names of those to publish. A build that was stopped lacks some of its own."""
    records = manifest["targets"]
    known = list(dict.fromkeys([*manifest["recipe"]["targets"], *records]))
    names = list(dict.fromkeys(only)) or known
    with gathering() as noting:
        for name in names:
            with noting():
                if name not in known:
                    raise InputError(f"There is no target {name}. Choose from: {', '.join(known)}.")
                _check_verdict(name, manifest)
    with gathering() as noting, step("Checking the files' hashes", len(names)) as tick:
        for name in names:
            for file, written in records[name]["files"].items():
                with noting():
                    path = folder / name / file
                    if not path.is_file() or file_hash(path) != written:
                        raise InputError(
                            f"{name}/{file} is missing, or no longer has the manifest's hash. "
                            "Build again."
                        )
            tick()
    return names


def _check_verdict(name: str, manifest: Manifest) -> None:
    record, others = manifest["targets"].get(name), "or name the other targets with --only"
    if not record:
        raise InputError(f"{name} has not been built. Build it, {others}.")
    if record.get("earlier_recipe"):
        raise InputError(f"{name} was built before the recipe changed. Build it again, {others}.")
    if flattered(manifest, record):
        raise InputError(
            f"{name} was calibrated on the text that it was scored on, so its scores are too good. "
            f"Build it with another validation.text, {others}."
        )
    if record["passed"] is None:
        raise InputError(f"{name} was not validated. Build it without --no-validate, {others}.")
    failures = [check["name"] for check in record["checks"] if not check["passed"]]
    if failures or not record["passed"] or not record.get("files"):
        which = f" ({', '.join(failures)})" if failures else ""
        raise InputError(f"{name} failed its checks{which}. Build one that passes, {others}.")
