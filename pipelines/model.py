"""A recipe's source, opened."""

import os
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor

from converters.checkpoint.config import read_text
from converters.checkpoint.source import Source, open_source
from converters.errors import InputError
from converters.families import FAMILIES
from pipelines import recipe
from pipelines.cache import digest, file_hash
from pipelines.devices import checked_device
from pipelines.hub import fetch_model
from quantizers.products import fast_dtype


@dataclass(frozen=True)
class Model:
    source: Source
    path: str
    revision: str | None  # the commit, for a model from the Hub
    device: torch.device

    def on_device(self, name: str) -> Tensor:
        return self.source.weight(name).to(self.device)

    @property
    def dtype(self) -> torch.dtype:
        return fast_dtype(self.device)

    @property
    def cache_key(self) -> object:
        """For results that are computed on the device."""
        return self.fingerprint, self.device, self.dtype

    @cached_property
    def fingerprint(self) -> str:
        """Of the network and its weights, wherever they lie."""
        weights = self.revision or [file_hash(path) for path in self.source.files]
        return digest(self.source.decoder, weights)


def open_model(wanted: recipe.Source, device_name: str = "cpu") -> Model:
    device = checked_device(device_name)
    template = _template(wanted.chat_template)
    folder, revision = Path(wanted.path), None
    if not os.path.isabs(wanted.path):
        folder, revision = fetch_model(wanted.path, wanted.revision)
    elif not folder.is_dir():
        raise InputError(
            f"{folder} is not a folder. Give a model's folder, or a Hub id (OWNER/NAME)."
        )
    source = open_source(folder, Path(wanted.path).name, template)
    return Model(source, wanted.path, revision, device)


def _template(chosen: str | None) -> str | None:
    """`source.chat_template` is a built-in template's name, a file, or a template itself."""
    named = {name: text for family in FAMILIES.values() for name, text in family.templates.items()}
    if chosen is None or "{{" in chosen:
        return chosen
    if chosen in named:
        return named[chosen]
    if os.path.isfile(chosen):
        return read_text(Path(chosen))
    raise InputError(
        f"source.chat_template: {chosen} is not a file, a Jinja template, or one of: "
        f"{', '.join(named)}."
    )
