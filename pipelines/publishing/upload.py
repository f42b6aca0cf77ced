"""Talking to the Hub. Nothing shows in a repository until its one commit."""

import sys
from collections.abc import Sequence
from functools import partial

import click
import huggingface_hub as hub
from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError, RevisionNotFoundError
from huggingface_hub.utils import build_hf_headers, disable_progress_bars, hf_raise_for_status

from converters.checkpoint.licence import CARD
from converters.converter import Content
from converters.errors import InputError
from converters.sizes import spelled
from pipelines.inputs.hub_client import retried
from pipelines.progress import say
from pipelines.publishing.changes import SECOND_CARD, changes
from pipelines.publishing.earlier import RemoteState, beside_earlier
from pipelines.publishing.layout import RECORD, Repository, size_of
from pipelines.publishing.refusals import explained

# The library would wait for ever.
LONGEST_SILENCE = 600
EMPTY = RemoteState(None, {}, None)

# An operation remembers that its file was uploaded.
Additions = dict[tuple[str, Content], hub.CommitOperationAdd]


def upload(repositories: Sequence[Repository], private: bool) -> list[Repository]:
    """Each step is done for all of them before the next, so that one fault stops the most."""
    api, repositories = _client(), list(repositories)
    absent, sent = [], {}
    for index, repository in enumerate(repositories):
        with explained(repository.id):
            if not retried(partial(_exists, api, repository.id)):
                absent.append(repository.id)
                remote = EMPTY
            else:
                remote = retried(partial(_read, api, repository.id, private))
            repositories[index] = beside_earlier(repository, remote)
            if isinstance(card := changes(repositories[index], remote).added.get(CARD), bytes):
                retried(partial(_validate_card, api, card.decode()))
    for repo in absent:
        with explained(repo):
            retried(partial(api.create_repo, repo, private=private or None, exist_ok=True))
            retried(partial(api.auth_check, repo, write=True))
    for repository in repositories:
        with explained(repository.id):
            sent[repository.id] = _send_files(api, repository, private)
    for repository in repositories:
        with explained(repository.id):
            additions = sent[repository.id]
            deleted = retried(partial(_commit, api, repository, private, additions))
        state = "Published" if additions else "Up to date:"
        gone = f"; deleted {', '.join(deleted)}" if deleted else ""
        click.echo(f"{state} {api.endpoint}/{repository.id}{gone}")
    return repositories


def _client() -> hub.HfApi:
    token = hub.get_token()
    if not token or not (token.isascii() and token.isprintable()):
        raise InputError("Publishing needs a token. Log in with `hf auth login`, or set HF_TOKEN.")
    hub.logging.set_verbosity_error()  # its warnings quote signed addresses
    if not sys.stderr.isatty():
        disable_progress_bars()
    hub.get_session().timeout = LONGEST_SILENCE
    return hub.HfApi(token=token)


def _exists(api: hub.HfApi, repo: str) -> bool:
    """Raises if it may not be written."""
    try:
        api.auth_check(repo, write=True)
    except GatedRepoError:
        raise
    except RepositoryNotFoundError:
        return False  # or the token is bad, which creating it will show
    return True


def _validate_card(api: hub.HfApi, card: str) -> None:
    """Ask the Hub now, since the library asks only at the commit, after the uploads.

    `ModelCard.validate` would ignore HF_ENDPOINT, and send no token.
    """
    answer = hub.get_session().post(
        f"{api.endpoint}/api/validate-yaml",
        json={"content": card, "repoType": "model"},
        headers=build_hf_headers(token=api.token),
    )
    hf_raise_for_status(answer)


def _read(api: hub.HfApi, repo: str, private: bool) -> RemoteState:
    """Read the main branch. Every upload and commit follows this check of the visibility."""
    # Asked without a revision, since a repository may have no main branch yet.
    if private and not api.model_info(repo).private:
        raise InputError(f"{repo} is public already. Make it private, or choose another --repo.")
    try:
        info = api.model_info(repo, revision="main", files_metadata=True)
    except RevisionNotFoundError:
        return EMPTY
    ids = {f.rfilename: f.lfs.sha256 if f.lfs else f.blob_id for f in info.siblings or ()}
    if RECORD not in ids:
        return RemoteState(info.sha, ids, None)
    address = hub.hf_hub_url(repo, RECORD, revision=info.sha)
    answer = hub.get_session().get(address, headers=build_hf_headers(token=api.token))
    hf_raise_for_status(answer)
    return RemoteState(info.sha, ids, answer.content)


def _send_files(api: hub.HfApi, repository: Repository, private: bool) -> Additions:
    repo = repository.id
    added = changes(repository, retried(partial(_read, api, repo, private))).added
    additions = {file: hub.CommitOperationAdd(*file) for file in added.items()}
    if SECOND_CARD in added:
        say(f"Warning: we did not write the README.md of {repo}, so the card is {SECOND_CARD}.")
    if added:
        say(f"Uploading {len(added)} files to {repo}, {spelled(sum(map(size_of, added.values())))}")
        # The repository's own .gitignore would drop files without a word.
        api.preupload_lfs_files(repo, additions.values(), free_memory=False, gitignore_content="")
    return additions


def _commit(
    api: hub.HfApi, repository: Repository, private: bool, additions: Additions
) -> list[str]:
    """Looks first, since a commit that got no answer may have landed. Returns what it deleted."""
    remote = _read(api, repository.id, private)
    wanted = changes(repository, remote)
    operations: list[hub.CommitOperation] = [
        *(additions.get(file) or hub.CommitOperationAdd(*file) for file in wanted.added.items()),
        *map(hub.CommitOperationDelete, wanted.deleted),
    ]
    if operations:
        names = (name for name in repository.manifest.targets if name not in repository.kept)
        message = f"Publish {', '.join(names)}"
        api.create_commit(
            repository.id, operations, commit_message=message, parent_commit=remote.commit
        )
    return wanted.deleted
