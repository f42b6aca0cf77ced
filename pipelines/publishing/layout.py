"""Which file goes into which repository, and under which name."""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from huggingface_hub.errors import HFValidationError
from huggingface_hub.utils import validate_repo_id

from converters.checkpoint.licence import licence_names
from converters.converter import Content, Publication
from converters.errors import InputError
from converters.registry import FORMATS
from pipelines.progress import step
from pipelines.publishing.terms import Duties, duties_of, notice_file
from pipelines.recipe.sections import Publish
from pipelines.report.privacy import without_paths
from pipelines.store.hashes import file_hash
from pipelines.store.manifest import Manifest, Record

RECORD = "quantkiln.json"

Files = dict[str, Content]
Records = Mapping[str, Record]


@dataclass(frozen=True)
class Repository:
    id: str
    manifest: Manifest  # public; its targets' paths are those in the repository
    files: Files  # all but CARD and RECORD
    replaces: bool  # targets that were published earlier, and are not among these, may go
    duties: Sequence[Duties] = ()
    kept: Records = field(default_factory=dict)  # the manifest's targets that are there already
    beside: Callable[[Records], "Repository"] | None = None  # laid out again, to keep these


def size_of(content: Content) -> int:
    return len(content) if isinstance(content, bytes) else content.stat().st_size


def model_name(manifest: Manifest) -> str:
    """Fit for a file, a repository and a command line."""
    words = re.findall(r"[A-Za-z0-9_]+(?:\.[A-Za-z0-9_]+)*", manifest.source.name)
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
    public, model = without_paths(manifest), model_name(manifest)
    public = public.changed(source=public.source.changed(warnings=[]))  # they concern its own run
    neighbours: dict[str, dict[str, Record]] = defaultdict(dict)
    for name, record in public.targets.items():
        repo = str(wanted.repo).format(model=model, format=record.format, target=name)
        neighbours[repo][name] = record

    def laid_out(repo: str, kept: Records) -> Repository:
        records, targets = neighbours[repo], dict(kept)
        plain = {name: record.plain() for name, record in {**kept, **records}.items()}
        files: Files = {}
        licences: dict[str, Path] = {}
        for name in filter(names.__contains__, records):
            own = {file: folder / name / file for file in records[name].files}
            publication = Publication(
                name, folder / name, plain, model, wanted.split_size, staging, step
            )
            placed = FORMATS[records[name].format].converter.place(publication)
            known = {path: records[name].files[file] for file, path in own.items()}
            hashes = {file: known.get(p) or file_hash(p) for file, p in placed.files.items()}
            licences |= {file: own[file] for file in licence_names(own)}
            files |= {**placed.files, **placed.beside}
            targets[name] = records[name].changed(path=placed.path, files=hashes)
        targets = {name: targets[name] for name in plain if name in targets}
        asked = {name: record.settings for name, record in targets.items()}
        recipe = public.recipe.model_copy(update={"targets": asked})
        duties = duties_of(public.source.licence, licences)
        files = {**licences, **notice_file(duties, licences), **files}
        shown = public.changed(recipe=recipe, targets=targets)
        return Repository(repo, shown, files, replace, duties, kept, partial(laid_out, repo))

    ids = [repo for repo, records in neighbours.items() if not records.keys().isdisjoint(names)]
    for repo in ids:
        _check_id(repo)
    return [laid_out(repo, {}) for repo in ids]


def _check_id(repo: str) -> None:
    try:
        validate_repo_id(repo)
    except HFValidationError:
        raise InputError(
            f"{repo} cannot name a repository. Use up to 96 letters, digits, _ . and -, with no "
            "-- or .. among them."
        ) from None
