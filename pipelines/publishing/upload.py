"""This module makes the requests to the Hub. A repository changes only with one final commit."""

import sys
from collections.abc import Sequence
from functools import partial

import click
import huggingface_hub as hub
from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError, RevisionNotFoundError
from huggingface_hub.utils import build_hf_headers, disable_progress_bars, hf_raise_for_status

from converters.checkpoint.licence import README
from converters.converter import Content
from converters.errors import InputError
from converters.sizes import format_size
from pipelines.inputs.hub_client import retry
from pipelines.progress import say
from pipelines.publishing.changes import FALLBACK_CARD, compute_changes
from pipelines.publishing.hub_errors import explain_hub_errors
from pipelines.publishing.layout import HUB_MANIFEST, Repository, size_of
from pipelines.publishing.remote import RemoteState, kept_targets, parse_hub_manifest

# By default huggingface_hub waits for a response for ever.
TIMEOUT_SECONDS = 600
EMPTY_REMOTE = RemoteState(None, {})

# An operation remembers that its file was uploaded, so the commit must reuse it.
Additions = dict[tuple[str, Content], hub.CommitOperationAdd]


def upload(repositories: Sequence[Repository], private: bool) -> list[Repository]:
    """Publish the repositories, and return them laid out around the targets that they kept.

    Each step is done for all of them before the next, so that an error shows before any commit.
    """
    api = _connect()
    ready, absent, additions = [], [], {}
    for repo in repositories:
        with explain_hub_errors(repo.id):
            if retry(partial(_exists, api, repo.id)):
                remote = retry(partial(_read_remote, api, repo.id, private))
            else:
                absent.append(repo.id)
                remote = EMPTY_REMOTE
            kept = kept_targets(repo, remote)
            ready.append(repo.with_kept(kept) if kept and repo.with_kept else repo)
            if isinstance(card := compute_changes(ready[-1], remote).added.get(README), bytes):
                retry(partial(_validate_card, api, card.decode()))
    for repo_id in absent:
        with explain_hub_errors(repo_id):
            retry(partial(api.create_repo, repo_id, private=private or None, exist_ok=True))
            retry(partial(api.auth_check, repo_id, write=True))
    for repo in ready:
        with explain_hub_errors(repo.id):
            additions[repo.id] = _upload_files(api, repo, private)
    for repo in ready:
        with explain_hub_errors(repo.id):
            deleted = retry(partial(_commit, api, repo, private, additions[repo.id]))
        status = "Published" if additions[repo.id] else "Up to date:"
        suffix = f"; deleted {', '.join(deleted)}" if deleted else ""
        click.echo(f"{status} {api.endpoint}/{repo.id}{suffix}")
    return ready


def _connect() -> hub.HfApi:
    token = hub.get_token()
    if not token or not (token.isascii() and token.isprintable()):
        raise InputError("Publishing needs a token. Log in with `hf auth login`, or set HF_TOKEN.")
    hub.logging.set_verbosity_error()  # its warnings quote signed URLs
    if not sys.stderr.isatty():
        disable_progress_bars()
    hub.get_session().timeout = TIMEOUT_SECONDS
    return hub.HfApi(token=token)


def _exists(api: hub.HfApi, repo_id: str) -> bool:
    """Return whether the repository exists. Raise an error if the token cannot write to it."""
    try:
        api.auth_check(repo_id, write=True)
    except GatedRepoError:
        raise
    except RepositoryNotFoundError:
        return False  # or the token is invalid, which creating the repository will show
    return True


def _validate_card(api: hub.HfApi, card: str) -> None:
    """Have the Hub check the card's metadata now; huggingface_hub does so only after the uploads.

    `ModelCard.validate` would ignore HF_ENDPOINT, and send no token.
    """
    url, body = f"{api.endpoint}/api/validate-yaml", {"content": card, "repoType": "model"}
    response = hub.get_session().post(url, json=body, headers=build_hf_headers(token=api.token))
    hf_raise_for_status(response)


def _read_remote(api: hub.HfApi, repo_id: str, private: bool) -> RemoteState:
    """Read the main branch. This also checks the visibility, before every upload and commit."""
    # This request names no revision, because the repository may have no main branch yet.
    if private and not api.model_info(repo_id).private:
        raise InputError(f"{repo_id} is public already. Make it private, or choose another --repo.")
    try:
        info = api.model_info(repo_id, revision="main", files_metadata=True)
    except RevisionNotFoundError:
        return EMPTY_REMOTE
    content_ids = {f.rfilename: f.lfs.sha256 if f.lfs else f.blob_id for f in info.siblings or ()}
    if HUB_MANIFEST not in content_ids:
        return RemoteState(info.sha, content_ids)
    url = hub.hf_hub_url(repo_id, HUB_MANIFEST, revision=info.sha)
    response = hub.get_session().get(url, headers=build_hf_headers(token=api.token))
    hf_raise_for_status(response)
    manifest = parse_hub_manifest(repo_id, response.content)
    return RemoteState(info.sha, content_ids, response.content, manifest)


def _upload_files(api: hub.HfApi, repo: Repository, private: bool) -> Additions:
    added = compute_changes(repo, retry(partial(_read_remote, api, repo.id, private))).added
    additions = {file: hub.CommitOperationAdd(*file) for file in added.items()}
    if FALLBACK_CARD in added:
        say(f"Warning: {repo.id} has its owner's README.md, so the model card is {FALLBACK_CARD}.")
    if added:
        size = sum(map(size_of, added.values()))
        say(f"Uploading {len(added)} files to {repo.id}, {format_size(size)}")
        # The repository's own .gitignore would drop files silently.
        operations = additions.values()
        api.preupload_lfs_files(repo.id, operations, free_memory=False, gitignore_content="")
    return additions


def _commit(api: hub.HfApi, repo: Repository, private: bool, additions: Additions) -> list[str]:
    """Commit the changes, and return the paths that were deleted."""
    # Read the repository again: an earlier attempt may have succeeded without a response.
    remote = _read_remote(api, repo.id, private)
    changes = compute_changes(repo, remote)
    operations: list[hub.CommitOperation] = [
        *(additions.get(file) or hub.CommitOperationAdd(*file) for file in changes.added.items()),
        *map(hub.CommitOperationDelete, changes.deleted),
    ]
    if operations:
        message = "Publish " + ", ".join(n for n in repo.manifest.targets if n not in repo.kept)
        api.create_commit(repo.id, operations, commit_message=message, parent_commit=remote.commit)
    return changes.deleted
