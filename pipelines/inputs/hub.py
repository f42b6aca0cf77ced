"""Download from the Hugging Face Hub. Only the needed files are fetched, and the weights last."""

import struct
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from importlib import import_module
from pathlib import Path

import torch
from huggingface_hub import (
    HfApi,
    constants,
    errors,
    hf_hub_download,
    snapshot_download,
    try_to_load_from_cache,
)

from converters.checkpoint import shards
from converters.checkpoint.adapter import ADAPTER_WEIGHTS
from converters.checkpoint.adapter_config import ADAPTER_CONFIG
from converters.checkpoint.licence import README, licence_names
from converters.checkpoint.non_generative import MODULES, check_generative_files
from converters.checkpoint.source import describe
from converters.checkpoint.vision import PROCESSOR_FILES
from converters.config import read_config
from converters.errors import InputError
from converters.families.multimodal import wrapper_of
from converters.tokenizer.settings import settings_files
from converters.tokenizer.vocabulary import vocabulary_files
from pipelines.inputs import hub_client
from pipelines.inputs.hub_client import asked_to_retry, hub_reason, retry
from pipelines.recipe.addresses import hub_uri

LOG_IN = "log in with `hf auth login` or set HF_TOKEN"
# huggingface_hub raises httpx's errors and, from its version 2, httpx2's.
TransportError: type[Exception] = import_module(errors.HTTPError.__module__).TransportError
UNREACHABLE = (TransportError, errors.OfflineModeIsEnabled, errors.LocalEntryNotFoundError)


@contextmanager
def _explain_errors(repo: str) -> Iterator[None]:
    """Turn huggingface_hub's errors into `InputError`, and honour the Hub's Retry-After.

    The library's own messages are dropped, since they may quote headers and signed URLs.
    """
    try:
        with hub_client.honouring_retry_after():
            yield
    except errors.GatedRepoError as error:
        raise InputError(
            f"{repo} is gated.{hub_reason(error)} Accept its licence at "
            f"https://huggingface.co/{repo}, then {LOG_IN}."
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
        response = hub_client.find_response(error)
        status = None if response is None else response.status_code
        cause = f"answered {status} for" if status else "cannot be reached to fetch"
        gated = f"If it is gated, accept its licence and {LOG_IN}. " if status in (401, 403) else ""
        raise InputError(
            f"The Hub {cause} {repo}.{hub_reason(error)} {gated}Check the connection, set "
            "HF_ENDPOINT to a mirror, or use a local copy."
        ) from None


def _snapshot_folder(repo: str, revision: str | None, offline: bool = False) -> Path:
    """Resolve a revision to its folder in the cache, without fetching or needing any file."""
    resolve = partial(snapshot_download, repo, revision=revision, allow_patterns=[])
    return Path(retry(partial(resolve, local_files_only=offline), asked_to_retry))


def _list_or_cached(repo: str, revision: str | None) -> set[str] | Path:
    """Return the repository's file names, or its cached folder if the Hub is unavailable."""
    cached = None
    with suppress(errors.LocalEntryNotFoundError):
        cached = _snapshot_folder(repo, revision, offline=True)
    try:
        model_info = partial(HfApi().model_info, timeout=constants.DEFAULT_REQUEST_TIMEOUT)
        with hub_client.honouring_retry_after(waiting=cached is None):
            info = retry(partial(model_info, repo, revision=revision), asked_to_retry)
    except (*UNREACHABLE, errors.HfHubHTTPError) as error:
        status = error.response.status_code if isinstance(error, errors.HfHubHTTPError) else 503
        if cached and (status == 429 or status >= 500):
            return cached
        raise
    return {sibling.rfilename for sibling in info.siblings or ()}


def list_files(repo: str, revision: str | None) -> tuple[Path, set[str]]:
    """Return a repository's snapshot folder, which is named by the commit, and its file names."""
    with _explain_errors(repo):
        listed = _list_or_cached(repo, revision)
        if isinstance(listed, Path):
            return listed, {path.name for path in listed.iterdir()}
        return _snapshot_folder(repo, revision), listed


def downloaded_folder(repo: str, commit: str, name: str) -> Path | None:
    """Return the cached folder that holds this file, if any, without contacting the Hub."""
    with suppress(errors.HFValidationError):
        if isinstance(path := try_to_load_from_cache(repo, name, revision=commit), str):
            return Path(path).parent
    return None


def fetch_metadata(repo: str, revision: str | None) -> shards.Folder:
    """Fetch a model's or adapter's small files, and only the headers of its weight files.

    The result is the snapshot folder, which is named by the commit.
    """
    with _explain_errors(repo):
        files = _list_or_cached(repo, revision)
        if isinstance(files, Path):
            return shards.Folder(files)
        has_adapter = ADAPTER_CONFIG in files
        has_model = not has_adapter or shards.holds_model(files)
        config_name = "config.json" if has_model else ADAPTER_CONFIG
        if config_name not in files:
            raise InputError(f"{repo} has no config.json. Name a model in Hugging Face's layout.")

        # Fetching by the revision's name makes the cache record its commit, for later use offline.
        folder = Path(hf_hub_download(repo, config_name, revision=revision)).parent

        def fetch(name: str) -> Path:
            return Path(hf_hub_download(repo, name, revision=folder.name))

        if MODULES in files:
            fetch(MODULES)
        check_generative_files(folder, repo)
        wrapper = None
        if has_model:
            describe(config := read_config(folder))
            wrapper = wrapper_of(config)
        settings = files & {*settings_files(files), *PROCESSOR_FILES, ADAPTER_CONFIG, README}
        for name in (*vocabulary_files(files), *settings, *licence_names(files)):
            fetch(name)
        weight_files = [name for name in ADAPTER_WEIGHTS if has_adapter and name in files][:1]
        if weight_files and weight_files[0].endswith(".bin"):
            fetch(weight_files[0])  # it may add tokens, which the config does not show
        if has_model:
            entry = shards.weights_entry(files, repo)
            path = fetch(entry) if entry.endswith(".json") else folder / entry
            weight_files += shards.shard_names(path)
            if wrapper and wrapper.describe_vision:
                weight_files += shards.shard_names(path, shards.VISION_MODULES)
            weight_files = sorted({*weight_files, *shards.shard_names(path, shards.DRAFT_MODULES)})
        absent = [name for name in weight_files if name in files and not (folder / name).is_file()]
        with ThreadPoolExecutor(8) as pool:
            headers = pool.map(partial(_fetch_header, repo, folder.name), absent)
            return shards.Folder(folder, dict(zip(absent, headers, strict=True)))


def _fetch_header(repo: str, commit: str, name: str) -> dict[str, torch.Tensor] | None:
    """Return a safetensors file's tensors on the meta device, or None for a pickled file."""
    if not name.endswith(".safetensors"):
        return None
    try:
        parse = partial(HfApi().parse_safetensors_file_metadata, repo, name, revision=commit)
        header = {}
        for key, info in retry(parse, asked_to_retry).tensors.items():
            dtype = shards.STORED_TYPES.get(info.dtype, torch.uint8)
            header[key] = torch.empty(info.shape, dtype=dtype, device="meta")
        return header
    except (errors.SafetensorsParsingError, struct.error, RecursionError, RuntimeError, TypeError):
        message = f"{name} in {repo} is not a file of weights. Try another revision."
        raise InputError(message) from None


def fetch_files(repo: str, commit: str, names: Iterable[str]) -> None:
    with _explain_errors(repo):
        for name in names:
            try:
                hf_hub_download(repo, name, revision=commit)
            except (errors.HfHubHTTPError, errors.LocalEntryNotFoundError):
                raise
            except (errors.HTTPError, OSError, RuntimeError) as error:
                cause = getattr(error, "strerror", None) or type(error).__name__
                raise OSError(
                    f"The download of {name} from {repo} broke off ({cause}). Check the connection "
                    f"and the space in {constants.HF_HUB_CACHE}, and run the command again."
                ) from None


def fetch_text(address: str) -> Path:
    """Download the dataset file at an hf://datasets/ address, and return its local path."""
    uri = hub_uri(address)
    if not (uri and uri.type == "dataset" and Path(uri.path_in_repo).suffix):
        raise InputError(f"{address} does not name a file. Write hf://datasets/OWNER/NAME/FILE.")
    with _explain_errors(f"datasets/{uri.id}"):
        path = hf_hub_download(uri.id, uri.path_in_repo, repo_type=uri.type, revision=uri.revision)
    return Path(path)
