"""A target's `predictors`: finding them in a folder or on the Hub."""

import os
from dataclasses import dataclass
from pathlib import Path

from converters.errors import InputError
from converters.powerinfer.published import CONFIG, Published, predictor_files, read_published
from pipelines.addresses import hub_address
from pipelines.hub import fetch_files, list_files
from pipelines.paths import checked_spelling
from quantizers.decoder import Decoder


@dataclass(frozen=True)
class Imported:
    path: str  # a folder, or a Hub id
    revision: str | None  # the commit, on the Hub
    published: Published | None  # None until `download_predictors` has run
    absent: tuple[str, ...] = ()


def open_predictors(address: str, decoder: Decoder) -> Imported:
    """Those on the Hub stay there. After `download_predictors`, open them again."""
    if not (on_hub := hub_address(address)):
        if not os.path.isdir(address):
            raise InputError(
                f"predictors: {address} is not a folder. Give one, or a Hub id (OWNER/NAME)."
            )
        return Imported(address, None, read_published(checked_spelling(Path(address)), decoder))
    repo, (folder, files) = on_hub[0], list_files(*on_hub)
    needed = [*predictor_files(files, decoder.blocks, repo), *files & {CONFIG}]
    absent = tuple(name for name in needed if not (folder / name).is_file())
    return Imported(repo, folder.name, None if absent else read_published(folder, decoder), absent)


def download_predictors(imported: Imported | None) -> bool:
    """Whether there were any."""
    if imported and imported.revision and imported.absent:
        fetch_files(imported.path, imported.revision, imported.absent)
        return True
    return False
