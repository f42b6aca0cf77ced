"""This module finds the extra input files that a target names, in a folder or on the Hub."""

import os
from pathlib import Path

from converters.converter import ExtraInputs
from converters.errors import InputError
from converters.registry import FORMATS
from converters.target import Target
from pipelines.inputs.hub import fetch_files, list_files
from pipelines.recipe.addresses import hub_address
from pipelines.store.cache import remembered_hash
from pipelines.store.paths import check_path_encoding
from quantizers.model.decoder import Decoder


def open_extra_inputs(target: Target, decoder: Decoder) -> ExtraInputs | None:
    """List the target's extra input files, without downloading those on the Hub."""
    key = target.companion_key
    if not key or not (address := getattr(target, key)):
        return None
    if on_hub := hub_address(address):
        folder, present = list_files(*on_hub)
        address, revision = on_hub[0], folder.name
    elif os.path.isdir(address):
        folder, revision = check_path_encoding(Path(address)), None
        present = set(os.listdir(address))
    else:
        raise InputError(f"{key}: {address} is not a folder. Give one, or a Hub id (OWNER/NAME).")
    files = FORMATS[target.format].converter.select_extra_inputs(present, decoder, address)
    return ExtraInputs(address, revision, folder, tuple(files))


def download_extra_inputs(inputs: ExtraInputs | None) -> None:
    if inputs and inputs.revision:
        fetch_files(inputs.path, inputs.revision, inputs.missing)


def extra_input_hashes(inputs: ExtraInputs | None, cache: Path) -> list[str]:
    return [remembered_hash(cache, inputs.folder / name) for name in inputs.files] if inputs else []
