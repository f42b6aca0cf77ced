"""The further files that a target names: finding them in a folder or on the Hub."""

import os
from pathlib import Path

from converters.converter import Companion
from converters.errors import InputError
from converters.registry import FORMATS
from converters.target import Target
from pipelines.inputs.hub import fetch_files, list_files
from pipelines.recipe.addresses import hub_address
from pipelines.store.cache import remembered_hash
from pipelines.store.paths import checked_spelling
from quantizers.model.decoder import Decoder


def open_companion(target: Target, decoder: Decoder) -> Companion | None:
    """Those on the Hub stay there, until `download_companion`."""
    if not (address := target.companion):
        return None
    if on_hub := hub_address(address):
        folder, present = list_files(*on_hub)
        address, revision = on_hub[0], folder.name
    elif os.path.isdir(address):
        folder, present, revision = checked_spelling(Path(address)), set(os.listdir(address)), None
    else:
        raise InputError(
            f"{target.companion_key}: {address} is not a folder. Give one, or a Hub id "
            "(OWNER/NAME)."
        )
    files = FORMATS[target.format].converter.companion_files(present, decoder, address)
    return Companion(address, revision, folder, tuple(files))


def download_companion(companion: Companion | None) -> None:
    if companion and companion.revision:
        fetch_files(companion.path, companion.revision, companion.absent)


def companion_hashes(companion: Companion | None, cache: Path) -> list[str]:
    return (
        [remembered_hash(cache, companion.folder / f) for f in companion.files] if companion else []
    )
