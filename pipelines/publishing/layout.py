"""This module decides which file goes into which repository, and under which name."""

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
from pipelines.publishing.obligations import Obligations, find_obligations, notice_file
from pipelines.recipe.sections import Publish
from pipelines.report.privacy import redact_manifest
from pipelines.store.hashes import file_hash
from pipelines.store.manifest import Manifest, Record

# This is the manifest's name in a repository, where it also lists the files that we published.
HUB_MANIFEST = "quantkiln.json"

Files = dict[str, Content]
Records = Mapping[str, Record]


@dataclass(frozen=True)
class Repository:
    """A repository is described as it should be once it is published."""

    id: str
    manifest: Manifest  # with no local paths; its targets' paths are those in the repository
    files: Files  # all except the model card and HUB_MANIFEST
    replace: bool  # whether targets that were published earlier may be deleted
    obligations: Sequence[Obligations] = ()
    kept: Records = field(default_factory=dict)  # the targets that are on the Hub already, and stay
    with_kept: Callable[[Records], "Repository"] | None = None  # lays it out again around these


def size_of(content: Content) -> int:
    return len(content) if isinstance(content, bytes) else content.stat().st_size


def model_name(manifest: Manifest) -> str:
    """Return the model's name in a form that is safe in a file name, a repository id or a shell."""
    words = re.findall(r"[A-Za-z0-9_]+(?:\.[A-Za-z0-9_]+)*", manifest.source.name)
    return "-".join(words)[:80].rstrip("-.") or "model"


def lay_out_repositories(
    folder: Path,
    manifest: Manifest,
    names: Sequence[str],
    settings: Publish,
    staging_dir: Path,
    replace: bool,
) -> list[Repository]:
    """Return the repositories that the targets in `names` go into.

    A target's path depends on all of the build's targets, so that `--only` never moves a file.
    """
    public, model = redact_manifest(manifest), model_name(manifest)
    public = public.changed(source=public.source.changed(warnings=[]))  # they concern only one run
    records_by_repo: dict[str, dict[str, Record]] = defaultdict(dict)
    for name, record in public.targets.items():
        repo_id = str(settings.repo).format(model=model, format=record.format, target=name)
        records_by_repo[repo_id][name] = record

    def lay_out(repo_id: str, kept: Records) -> Repository:
        records, targets = records_by_repo[repo_id], dict(kept)
        as_dicts = {name: record.plain() for name, record in {**kept, **records}.items()}
        files: Files = {}
        licences: dict[str, Path] = {}
        for name in (name for name in records if name in names):
            record, target_dir = records[name], folder / name
            publication = Publication(
                name, target_dir, as_dicts, model, settings.split_size, staging_dir, step
            )
            placed = FORMATS[record.format].converter.place(publication)
            known = {target_dir / file: sha256 for file, sha256 in record.files.items()}
            hashes = {file: known.get(p) or file_hash(p) for file, p in placed.files.items()}
            licences |= {file: target_dir / file for file in licence_names(record.files)}
            files |= {**placed.files, **placed.extra}
            if vision := record.vision:
                renamed = {path: file for file, path in placed.files.items()}
                vision = vision.changed(file=renamed[target_dir / vision.file])
            targets[name] = record.changed(path=placed.path, files=hashes, vision=vision)
        targets = {name: targets[name] for name in as_dicts if name in targets}
        target_settings = {name: record.settings for name, record in targets.items()}
        recipe = public.recipe.model_copy(update={"targets": target_settings})
        obligations = find_obligations(public.source.licence, licences)
        files = {**licences, **notice_file(obligations, licences), **files}
        hub_manifest = public.changed(recipe=recipe, targets=targets)
        with_kept = partial(lay_out, repo_id)
        return Repository(repo_id, hub_manifest, files, replace, obligations, kept, with_kept)

    repo_ids = [repo_id for repo_id, records in records_by_repo.items() if records.keys() & names]
    for repo_id in repo_ids:
        try:
            validate_repo_id(repo_id)
        except HFValidationError:
            raise InputError(
                f"{repo_id} cannot name a repository. Use up to 96 letters, digits, _ . and -, "
                "with no -- or .. among them."
            ) from None
    return [lay_out(repo_id, {}) for repo_id in repo_ids]
