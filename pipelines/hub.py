"""Downloads from the Hugging Face Hub: only the files needed, and the weights last."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import httpx
from huggingface_hub import HfApi, constants, errors, hf_hub_download, snapshot_download

from converters.checkpoint.config import read_config
from converters.checkpoint.shards import shard_names, weights_entry
from converters.checkpoint.source import describe
from converters.checkpoint.tokenizer import SETTINGS_FILES
from converters.checkpoint.vocabulary import vocabulary_files
from converters.errors import InputError

LOG_IN = "log in with `hf auth login` or set HF_TOKEN"
UNREACHABLE = (httpx.TransportError, errors.OfflineModeIsEnabled, errors.LocalEntryNotFoundError)


@contextmanager
def _explained(repo: str) -> Iterator[None]:
    """The library's own messages may quote headers and signed addresses, so none is passed on."""
    try:
        yield
    except errors.GatedRepoError:
        raise InputError(
            f"{repo} is gated. Accept its licence at https://huggingface.co/{repo}, then {LOG_IN}."
        ) from None
    except errors.RevisionNotFoundError:
        raise InputError(f"{repo} has no such revision. Name a branch, tag or commit.") from None
    except errors.RemoteEntryNotFoundError:
        raise InputError(f"{repo} lacks a file that is needed. Check the file's name.") from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise InputError(
            f"{repo} is neither a folder here nor a repository on the Hub. "
            f"Check the spelling; if it is private, {LOG_IN}."
        ) from None
    except (errors.HfHubHTTPError, *UNREACHABLE) as error:
        # A refused download arrives wrapped in the error for an unreachable one.
        causes = (error, error.__cause__)
        answers = (cause.response for cause in causes if isinstance(cause, errors.HfHubHTTPError))
        status = next((answer.status_code for answer in answers), None)
        cause = f"answered {status} for" if status else "cannot be reached to fetch"
        access = f"If it is gated, accept its licence and {LOG_IN}. " * (status in (401, 403))
        raise InputError(
            f"The Hub {cause} {repo}. {access}Check the connection, set HF_ENDPOINT to a mirror, "
            "or use a local copy."
        ) from None


def fetch_model(repo: str, revision: str | None) -> tuple[Path, str]:
    """The folder with the model's files, and its commit."""
    with _explained(repo):
        try:
            info = HfApi().model_info(
                repo, revision=revision, timeout=constants.DEFAULT_REQUEST_TIMEOUT
            )
        except UNREACHABLE:
            earlier = Path(snapshot_download(repo, revision=revision, local_files_only=True))
            return earlier, earlier.name
        files = {sibling.rfilename for sibling in info.siblings or ()}
        if "config.json" not in files:
            raise InputError(f"{repo} has no config.json. Name a model in Hugging Face's layout.")

        def fetch(name: str, at: str | None) -> Path:
            return Path(hf_hub_download(repo, name, revision=at))

        # By the revision's name, which the cache then remembers for when the Hub is out of reach.
        folder = fetch("config.json", revision).parent
        describe(read_config(folder))
        small = [*vocabulary_files(files, repo), *files.intersection(SETTINGS_FILES)]
        entry = weights_entry(files, repo)
        for name in small:
            fetch(name, folder.name)
        for name in shard_names(fetch(entry, folder.name)):
            fetch(name, folder.name)
        return folder, folder.name


def fetch_text(address: str) -> Path:
    """hf://datasets/OWNER/NAME[@REVISION]/FILE"""
    match address.removeprefix("hf://").split("/", 3):
        case ["datasets", owner, name, file] if os.path.splitext(file)[1]:
            name, _, revision = name.partition("@")
            with _explained(f"datasets/{owner}/{name}"):
                repo = f"{owner}/{name}"
                path = hf_hub_download(repo, file, repo_type="dataset", revision=revision or None)
                return Path(path)
    raise InputError(f"{address} does not name a file. Write hf://datasets/OWNER/NAME/FILE.")
