"""What a commit must add and delete, leaving alone all that we did not publish."""

import hashlib
from collections.abc import Collection
from dataclasses import dataclass

from converters.checkpoint.licence import CARD, licence_names
from converters.converter import Content
from converters.errors import InputError
from converters.registry import FORMATS
from pipelines.publishing.card import model_card
from pipelines.publishing.earlier import (
    OTHER_SOURCE_FILES,
    RemoteState,
    cannot_stay,
    kept_targets,
    our_files,
    read_record,
)
from pipelines.publishing.layout import RECORD, Files, Repository, size_of
from pipelines.store.manifest import Record

# Where the repository has a README.md of its owner's.
SECOND_CARD = "README.quantkiln.md"
# The Hub names a file in Git LFS by its SHA-256, and any other as Git does. Those are small.
LARGEST_IN_GIT = 64 << 20
OF_THE_FOLDER = {"outdated": True, "recipe": {"publish"}}


@dataclass(frozen=True)
class Changes:
    added: Files
    deleted: list[str]


def changes(repository: Repository, remote: RemoteState) -> Changes:
    earlier, kept = read_record(repository.id, remote), kept_targets(repository, remote)
    if [r.plain() for r in kept.values()] != [r.plain() for r in repository.kept.values()]:
        raise InputError(
            f"Other targets were published to {repository.id} in the meantime. Run the command "
            "again; it sends only what is missing."
        )
    published = earlier.published or {} if earlier else {}
    ours = our_files(earlier, remote)
    theirs = remote.ids.keys() - ours - {RECORD}
    card = SECOND_CARD if CARD in theirs else CARD
    files = repository.files | {card: model_card(repository).encode()}
    records = repository.manifest.targets.values()
    hashes = {path: sha256 for record in records for path, sha256 in record.files.items()}
    local = {path: _content_ids(content, hashes.get(path)) for path, content in files.items()}
    differing = [path for path in files if remote.ids.get(path) not in local[path]]
    of_kept = {path for record in kept.values() for path in record.files}
    if in_the_way := (theirs | of_kept - set(licence_names(of_kept))).intersection(differing):
        raise InputError(
            f"{repository.id} has {', '.join(sorted(in_the_way))}, which we did not publish as it "
            "is now. Delete or rename that there, or choose another --repo."
        )
    staying = of_kept.union(*(_files_beside(record, published) for record in kept.values()))
    # Where a hash of the source is lacking, the files that the targets share must tell instead.
    hashed = earlier and earlier.source.content_sha256 and repository.manifest.source.content_sha256
    shared = ours & (staying | set(licence_names(ours)))
    if kept and not hashed and shared.intersection(differing):
        raise cannot_stay(repository.id, kept, OTHER_SOURCE_FILES)
    listed = {path: list(ids) for path, ids in local.items() if path not in theirs}
    listed = dict(sorted(({path: published[path] for path in staying} | listed).items()))
    record = repository.manifest.changed(published=listed).encoded(exclude=OF_THE_FOLDER)
    added = {path: files[path] for path in differing}
    added |= {RECORD: record} if record != remote.record else {}
    return Changes(added, sorted(ours - files.keys() - staying))


def _files_beside(record: Record, published: Collection[str]) -> set[str]:
    converter = FORMATS[record.format].converter
    return set(converter.files_beside(record.plain(), published)).intersection(published)


def _content_ids(content: Content, sha256: str | None) -> tuple[str, ...]:
    if sha256 and size_of(content) > LARGEST_IN_GIT:
        return (sha256,)
    data = content if isinstance(content, bytes) else content.read_bytes()
    in_git = hashlib.sha1(b"blob %d\0" % len(data) + data, usedforsecurity=False)
    return hashlib.sha256(data).hexdigest(), in_git.hexdigest()
