"""What a commit must add and delete, leaving alone all that we did not publish."""

import hashlib
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from operator import attrgetter
from posixpath import splitext

from pydantic import ValidationError

from converters.checkpoint.licence import CARD, licence_names
from converters.converter import Content
from converters.errors import InputError
from pipelines.publishing.card import model_card
from pipelines.publishing.eligible import has_plain_paths
from pipelines.publishing.layout import RECORD, Files, Repository, size_of
from pipelines.store.manifest import Manifest, Record

# Where the repository has a README.md of its owner's.
SECOND_CARD = "README.quantkiln.md"
# The Hub names a file in Git LFS by its SHA-256, and any other as Git does. Those are small.
LARGEST_IN_GIT = 64 << 20
OF_THE_FOLDER = {"outdated": True, "recipe": {"publish"}}
# Of a recipe.
_MAKING = attrgetter("calibration", "source.chat_template")
_TASKS = attrgetter("validation.tasks", "validation.task_samples")


@dataclass(frozen=True)
class RemoteState:
    commit: str | None
    ids: Mapping[str, str | None]  # of each file's content
    record: bytes | None


@dataclass(frozen=True)
class Changes:
    added: Files
    deleted: list[str]


def beside_earlier(repository: Repository, remote: RemoteState) -> Repository:
    """With the other targets that we published there, if they are of the same weights and whole."""
    earlier, new = _read_record(repository.id, remote.record), repository.manifest
    if not earlier or repository.replaces or earlier.source.fingerprint != new.source.fingerprint:
        return repository
    before, now, ours = earlier.recipe, new.recipe, _ours(earlier, remote)
    remade = _MAKING(before) != _MAKING(now)
    same_tasks = _TASKS(before) == _TASKS(now)
    kept = {
        name: record.changed(
            earlier_recipe=record.earlier_recipe or remade, tasks=record.tasks if same_tasks else {}
        )
        for name, record in earlier.targets.items()
        if name not in new.targets and record.passed and record.files
        if ours >= record.files.keys() and has_plain_paths(record)
    }
    records = (*kept.values(), *new.targets.values())
    if len({record.validation and record.validation.ids_sha256 for record in records}) > 1 and kept:
        raise InputError(
            f"{repository.id} holds {', '.join(kept)}, scored on other text, so one card cannot "
            "compare them with these. Build with the validation keys of its card's recipe, choose "
            "another --repo, or give --replace."
        )
    return repository.beside(kept) if kept and repository.beside else repository


def _ours(earlier: Manifest | None, remote: RemoteState) -> set[str]:
    published = earlier.published if earlier else None
    return {path for path, ids in (published or {}).items() if remote.ids.get(path) in ids}


def _staying(earlier: Mapping[str, Record], kept: Collection[str], ours: set[str]) -> set[str]:
    """Beside kept targets stays all that is not named after a replaced one, such as Modelfiles."""
    gone = (path for name in earlier.keys() - kept for path in earlier[name].files)
    stems = {splitext(path)[0] for path in gone}
    return {path for path in ours - {CARD, SECOND_CARD} if kept and splitext(path)[0] not in stems}


def changes(repository: Repository, remote: RemoteState) -> Changes:
    earlier = _read_record(repository.id, remote.record)
    published, earlier_targets = (earlier.published or {}, earlier.targets) if earlier else ({}, {})
    source = repository.manifest.source
    other = earlier and not earlier.source.is_of(source, lambda: source.fingerprint)
    if earlier and other and not repository.replaces:
        raise InputError(
            f"{repository.id} holds another model, {earlier.source.described}, which would be "
            "deleted. Choose another --repo, or give --replace."
        )
    dropped = [name for name in earlier_targets if name not in repository.manifest.targets]
    if dropped and not repository.replaces:
        raise InputError(
            f"{repository.id} also holds {', '.join(dropped)}, which would be deleted: it is of "
            "other weights, or was changed there. Choose another --repo, or give --replace."
        )
    ours = _ours(earlier, remote)
    theirs = remote.ids.keys() - ours - {RECORD}
    card = SECOND_CARD if CARD in theirs else CARD
    files = repository.files | {card: model_card(repository).encode()}
    records = repository.manifest.targets.values()
    hashes = {path: sha256 for record in records for path, sha256 in record.files.items()}
    local = {path: _content_ids(content, hashes.get(path)) for path, content in files.items()}
    differing = [path for path in files if remote.ids.get(path) not in local[path]]
    of_kept = {path for name in repository.kept for path in earlier_targets[name].files}
    if in_the_way := (theirs | of_kept - set(licence_names(of_kept))).intersection(differing):
        raise InputError(
            f"{repository.id} has {', '.join(sorted(in_the_way))}, which we did not publish as it "
            "is now. Delete or rename that there, or choose another --repo."
        )
    listed = {path: list(ids) for path, ids in local.items() if path not in theirs}
    staying = of_kept | _staying(earlier_targets, repository.kept, ours)
    listed = dict(sorted(({path: published[path] for path in staying} | listed).items()))
    record = repository.manifest.changed(published=listed).encoded(exclude=OF_THE_FOLDER)
    added = {path: files[path] for path in differing}
    added |= {RECORD: record} if record != remote.record else {}
    return Changes(added, sorted(ours - files.keys() - staying))


def _content_ids(content: Content, sha256: str | None) -> tuple[str, ...]:
    if sha256 and size_of(content) > LARGEST_IN_GIT:
        return (sha256,)
    data = content if isinstance(content, bytes) else content.read_bytes()
    in_git = hashlib.sha1(b"blob %d\0" % len(data) + data, usedforsecurity=False)
    return hashlib.sha256(data).hexdigest(), in_git.hexdigest()


def _read_record(repo: str, record: bytes | None) -> Manifest | None:
    if record is None:
        return None
    with suppress(ValidationError):
        if (manifest := Manifest.model_validate_json(record)).published is not None:
            return manifest
    raise InputError(
        f"{repo} has a {RECORD} that we did not write. Delete it, or choose another --repo."
    )
