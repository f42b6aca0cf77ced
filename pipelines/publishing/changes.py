"""This module works out what a commit adds and deletes. Other people's files are left alone."""

import hashlib
from dataclasses import dataclass

from converters.checkpoint.licence import README, licence_names
from converters.converter import Content
from converters.errors import InputError
from converters.registry import FORMATS
from pipelines.publishing.card import model_card
from pipelines.publishing.layout import HUB_MANIFEST, Files, Repository, size_of
from pipelines.publishing.remote import OTHER_SOURCE, RemoteState, cannot_keep_error, kept_targets

# The model card takes this name if the repository's owner wrote the README.md.
FALLBACK_CARD = "README.quantkiln.md"
# The Hub identifies a file in Git LFS by its SHA-256, and any other file by its Git blob id.
# A file over this size is always in Git LFS.
MAX_BYTES_IN_GIT = 64 << 20
# These manifest keys describe only the local build folder, and are not published.
LOCAL_KEYS = {"outdated": True, "recipe": {"publish"}}


@dataclass(frozen=True)
class Changes:
    added: Files
    deleted: list[str]


def compute_changes(repo: Repository, remote: RemoteState) -> Changes:
    """Return the changes that turn `remote` into `repo`, or raise if they would destroy a file."""
    kept = kept_targets(repo, remote)
    if [r.plain() for r in kept.values()] != [r.plain() for r in repo.kept.values()]:
        raise InputError(
            f"Other targets were published to {repo.id} in the meantime. Run the command again; "
            "it sends only what is missing."
        )
    old, published, ours = remote.manifest, remote.published, remote.our_files
    theirs = remote.content_ids.keys() - ours - {HUB_MANIFEST}
    files = repo.files | {FALLBACK_CARD if README in theirs else README: model_card(repo).encode()}
    hashes = {path: sha for r in repo.manifest.targets.values() for path, sha in r.files.items()}
    local_ids = {path: _content_ids(content, hashes.get(path)) for path, content in files.items()}
    differing = [path for path in files if remote.content_ids.get(path) not in local_ids[path]]

    kept_files = {path for record in kept.values() for path in record.files}
    protected = theirs | kept_files.difference(licence_names(kept_files))
    if conflicts := protected.intersection(differing):
        raise InputError(
            f"{repo.id} has {', '.join(sorted(conflicts))}, which Quantkiln did not publish in its "
            "present form. Delete or rename it there, or choose another --repo."
        )
    for record in kept.values():  # what accompanies a kept target, such as a Modelfile, stays too
        converter = FORMATS[record.format].converter
        kept_files |= published.keys() & converter.extra_files(record.plain(), published)
    # If either manifest has no hash of its source, the files that targets share show a change.
    hashed = old and old.source.content_sha256 and repo.manifest.source.content_sha256
    shared = ours & kept_files.union(licence_names(ours))
    if kept and not hashed and shared.intersection(differing):
        raise cannot_keep_error(repo.id, kept, OTHER_SOURCE)

    listed = {path: published[path] for path in kept_files}
    listed |= {path: ids for path, ids in local_ids.items() if path not in theirs}
    manifest = repo.manifest.changed(published=dict(sorted(listed.items())))
    added = {path: files[path] for path in differing}
    if (manifest_json := manifest.encoded(exclude=LOCAL_KEYS)) != remote.manifest_json:
        added[HUB_MANIFEST] = manifest_json
    return Changes(added, sorted(ours - files.keys() - kept_files))


def _content_ids(content: Content, sha256: str | None) -> list[str]:
    """Return the ids that the Hub may give this content. A large file is not read again."""
    if sha256 and size_of(content) > MAX_BYTES_IN_GIT:
        return [sha256]
    data = content if isinstance(content, bytes) else content.read_bytes()
    blob_id = hashlib.sha1(b"blob %d\0" % len(data) + data, usedforsecurity=False)
    return [hashlib.sha256(data).hexdigest(), blob_id.hexdigest()]
