"""Which file goes into which repository, and under which name."""

import json
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub.errors import HFValidationError
from huggingface_hub.utils import validate_repo_id

from converters.checkpoint.licence import licence_names
from converters.errors import InputError
from converters.gguf.modelfile import MODELFILE, hub_settings, with_file
from converters.gguf.split import split
from pipelines.hashes import file_hash
from pipelines.output import Manifest
from pipelines.progress import step
from pipelines.publish.terms import Duties, duties_of, notice_file
from pipelines.recipe import Publish
from pipelines.report.privacy import public_manifest

RECORD = "quantkiln.json"

Content = Path | bytes
Files = dict[str, Content]


@dataclass(frozen=True)
class Repository:
    id: str
    manifest: Manifest  # public; its targets' paths are those in the repository
    files: Files  # all but CARD and RECORD
    replaces: bool  # targets that were published earlier, and are not among these, may go
    duties: Sequence[Duties] = ()


def size_of(content: Content) -> int:
    return len(content) if isinstance(content, bytes) else content.stat().st_size


def model_name(manifest: Manifest) -> str:
    """Fit for a file, a repository and a command line."""
    words = re.findall(r"[A-Za-z0-9_]+(?:\.[A-Za-z0-9_]+)*", manifest["source"]["name"])
    return "-".join(words)[:80].rstrip("-.") or "model"


def repositories(
    folder: Path,
    manifest: Manifest,
    names: Sequence[str],
    wanted: Publish,
    staging: Path,
    replace: bool,
) -> list[Repository]:
    """A target's place goes by all of the build's targets, so that `--only` moves no file."""
    public, model = public_manifest(manifest), model_name(manifest)
    neighbours: dict[str, dict[str, Manifest]] = defaultdict(dict)
    for name, record in public["targets"].items():
        repo = str(wanted.repo).format(model=model, format=record["format"], target=name)
        neighbours[repo][name] = record
    found = []
    for repo, records in neighbours.items():
        files: Files = {}
        licences: dict[str, Path] = {}
        targets = {}
        for name in filter(names.__contains__, records):
            _check_id(repo)
            own = {file: folder / name / file for file in records[name]["files"]}
            if records[name]["format"] == "gguf":
                placed, moved = _gguf(name, records, own, model, wanted.split_size, staging)
            else:
                placed, moved = _folder(name, records, own)
            licences |= {file: own[file] for file in licence_names(own)}
            files |= placed
            targets[name] = records[name] | moved
        if targets:
            asked = {name: record["settings"] for name, record in targets.items()}
            shown = public | {"recipe": public["recipe"] | {"targets": asked}, "targets": targets}
            duties = duties_of(public["source"]["licence"], licences)
            files = {**licences, **notice_file(duties, licences), **files}
            found.append(Repository(repo, shown, files, replace, duties))
    return found


def _check_id(repo: str) -> None:
    try:
        validate_repo_id(repo)
    except HFValidationError:
        raise InputError(
            f"{repo} cannot name a repository. Use up to 96 letters, digits, _ . and -, with no "
            "-- or .. among them."
        ) from None


def _folder(
    name: str, records: Mapping[str, Manifest], own: Mapping[str, Path]
) -> tuple[Files, Manifest]:
    """Alone in its repository, it is the repository."""
    start = "" if len(records) == 1 else f"{name}/"
    hashes = {start + file: written for file, written in records[name]["files"].items()}
    file = records[name]["path"].partition("/")[2]
    moved = {"path": (start + file).rstrip("/") or ".", "files": hashes}
    return {start + file: path for file, path in own.items()}, moved


def _gguf(
    name: str,
    records: Mapping[str, Manifest],
    own: Mapping[str, Path],
    model: str,
    split_size: int,
    staging: Path,
) -> tuple[Files, Manifest]:
    """Ollama and llama.cpp find a file by the type at the end of its name. That of a mix is the
    nearest one."""
    record, presets = records[name], [r["preset"] for r in records.values() if r.get("preset")]
    plain = record["settings"]["type"] and presets.count(record["preset"]) == 1
    stem = "-".join([model, *([] if plain else [name]), record["preset"].upper()])
    (path,) = (path for path in own.values() if path.suffix == ".gguf")
    if size_of(path) > split_size:
        with step(f"Splitting {name}"):
            parts = split(path, staging / f"{stem}.gguf", split_size)
            hashes = {part.name: file_hash(part) for part in parts}
        # Ollama takes no split file.
        return {part.name: part for part in parts}, {"path": parts[0].name, "files": hashes}

    file, text = f"{stem}.gguf", own[MODELFILE].read_bytes().decode()
    template, parameters = hub_settings(text)
    files: Files = {
        file: path,
        MODELFILE if len(presets) == 1 else f"{stem}.{MODELFILE}": with_file(text, file).encode(),
        **({"template": template.encode()} if template else {}),
        "params": json.dumps(parameters, indent=2).encode(),
    }
    return files, {"path": file, "files": {file: record["files"][path.name]}}
