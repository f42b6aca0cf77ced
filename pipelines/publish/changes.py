"""What a commit must add and delete, leaving alone all that we did not publish."""

import hashlib
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass

from pydantic import ValidationError

from converters.checkpoint.licence import CARD
from converters.converter import Content
from converters.errors import InputError
from pipelines.publish.card import model_card
from pipelines.publish.layout import RECORD, Files, Repository, size_of
from pipelines.store.manifest import Manifest

# Where the repository has a README.md of its owner's.
SECOND_CARD = "README.quantkiln.md"
# The Hub names a file in Git LFS by its SHA-256, and any other as Git does. Those are small.
LARGEST_IN_GIT = 64 << 20
OF_THE_FOLDER = {"outdated": True, "recipe": {"publish"}}


@dataclass(frozen=True)
class RemoteState:
    commit: str | None
    ids: Mapping[str, str | None]  # of each file's content
    record: bytes | None


@dataclass(frozen=True)
class Changes:
    added: Files
    deleted: list[str]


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
            f"{repository.id} also holds {', '.join(dropped)}, which would be deleted. Publish "
            "all together, choose another --repo, or give --replace."
        )
    ours = {path for path, ids in published.items() if remote.ids.get(path) in ids}
    theirs = remote.ids.keys() - ours - {RECORD}
    card = SECOND_CARD if CARD in theirs else CARD
    files = repository.files | {card: model_card(repository).encode()}
    records = repository.manifest.targets.values()
    hashes = {path: sha256 for record in records for path, sha256 in record.files.items()}
    local = {path: _content_ids(content, hashes.get(path)) for path, content in files.items()}
    differing = [path for path in files if remote.ids.get(path) not in local[path]]
    if in_the_way := theirs.intersection(differing):
        raise InputError(
            f"{repository.id} has {', '.join(sorted(in_the_way))}, which we did not publish as it "
            "is now. Delete or rename that there, or choose another --repo."
        )
    listed = {path: list(ids) for path, ids in local.items() if path not in theirs}
    record = repository.manifest.changed(published=listed).encoded(exclude=OF_THE_FOLDER)
    added = {path: files[path] for path in differing}
    added |= {RECORD: record} if record != remote.record else {}
    return Changes(added, sorted(ours - files.keys()))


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
