"""A recipe's source, opened."""

import os
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from converters.checkpoint.adapter import ADAPTER_CONFIG, ADAPTER_WEIGHTS, adapter_config
from converters.checkpoint.files import read_small
from converters.checkpoint.shards import WEIGHT_FILES, Folder
from converters.checkpoint.source import Source, read_source
from converters.errors import InputError, Noting
from converters.families import FAMILIES
from pipelines import recipe
from pipelines.addresses import hub_address, locate
from pipelines.cache import cache_folder, remembered_hash
from pipelines.devices import checked_device
from pipelines.hashes import digest
from pipelines.hub import fetch_files, fetch_outline
from pipelines.paths import checked_spelling
from quantizers.products import fast_dtype


@dataclass(frozen=True)
class Place:
    path: str  # a folder, or a Hub id
    revision: str | None  # the commit, on the Hub
    folder: Folder


@dataclass(frozen=True)
class Model:
    source: Source
    base: Place
    adapter: Place | None
    device: torch.device
    cache: Path

    def on_device(self, name: str) -> Tensor:
        return self.source.weight(name).to(self.device)

    @property
    def dtype(self) -> torch.dtype:
        return fast_dtype(self.device)

    @property
    def folders(self) -> list[Path]:
        return [place.folder.path for place in (self.base, self.adapter) if place]

    @property
    def origin(self) -> dict[str, Any]:
        """As the manifest has it."""
        adapter = self.adapter and {"path": self.adapter.path, "revision": self.adapter.revision}
        return {
            "path": self.base.path,
            "revision": self.base.revision,
            "adapter": adapter,
            "family": self.source.family.name,
        }

    @property
    def cache_key(self) -> object:
        """For results that are computed on the device."""
        return self.fingerprint, self.device, self.dtype

    @cached_property
    def fingerprint(self) -> str:
        """Of the network and its weights, wherever they lie."""
        hashes = [remembered_hash(self.cache, path) for path in self.source.files]
        return digest(self.source.decoder, hashes)

    @cached_property
    def tokenizer_digest(self) -> str:
        t = self.source.tokenizer
        codecs = [codec.to_str() for codec in (t.codec, t.as_saved) if codec]
        ids = (t.prefix, t.stops, t.bos, t.unknown, t.padding)
        return digest(codecs, *ids, t.template, t.saved_template, t.tidies)


def open_model(
    wanted: recipe.Source,
    device_name: str = "cpu",
    cache: Path | None = None,
    noting: Noting = nullcontext,
) -> Model:
    """Weights on the Hub stay there. After `download_weights`, open the model again."""
    device, template = checked_device(device_name), _template(wanted.chat_template)
    base = _place(wanted.path, wanted.revision)
    adapter = _place(wanted.adapter) if wanted.adapter else None
    if not adapter and _is_adapter(base):
        base, adapter = _base_of(base), base
    name = Path((adapter or base).path).name
    source = read_source(base.folder, adapter.folder if adapter else None, name, template, noting)
    return Model(source, base, adapter, device, cache or cache_folder(None))


def download_weights(model: Model) -> bool:
    """Whether there were any."""
    places = [place for place in (model.base, model.adapter) if place and place.folder.headers]
    for place in places:
        fetch_files(place.path, place.folder.path.name, place.folder.headers)
    return bool(places)


def _place(address: str, revision: str | None = None) -> Place:
    if on_hub := hub_address(address):
        folder = fetch_outline(on_hub[0], revision or on_hub[1])
        return Place(on_hub[0], checked_spelling(folder.path).name, folder)
    path = checked_spelling(Path(address))
    if not path.is_dir() or not os.access(path, os.R_OK | os.X_OK):
        raise InputError(
            f"{path} is not a folder that can be read. Give a model's folder, or a Hub id "
            "(OWNER/NAME)."
        )
    return Place(address, None, Folder(path))


def _is_adapter(place: Place) -> bool:
    names = place.folder.names()
    whole = not names.isdisjoint(WEIGHT_FILES)
    if whole and ADAPTER_CONFIG in names and not names.isdisjoint(ADAPTER_WEIGHTS):
        raise InputError(
            f"{place.path} holds both a model and an adapter, which may be merged into it already. "
            f"To apply it, name it in source.adapter too; if not, move {ADAPTER_CONFIG} away."
        )
    return ADAPTER_CONFIG in names and not whole


def _base_of(adapter: Place) -> Place:
    config = adapter_config(adapter.folder.path)
    named = config.text("base_model_name_or_path", "")
    # A trainer records the path as it was typed, wherever it ran.
    beside = (folder for folder in (adapter.folder.path, adapter.folder.path.parent))
    address = locate(named, next((f for f in beside if os.path.isdir(f / named)), Path()))
    if not named or not (hub_address(address) or os.path.isdir(address)):
        raise config.refuse(
            f"its base model, {named!r:.200}, is not here",
            "Name the base in source.path, and this adapter in source.adapter",
        )
    return _place(address, config.text("revision", "") or None)


def _template(chosen: str | None) -> str | None:
    """`source.chat_template` is a built-in template's name, a file, or a template itself."""
    named = {name: text for family in FAMILIES.values() for name, text in family.templates.items()}
    if chosen is None or "{{" in chosen:
        return chosen
    if chosen in named:
        return named[chosen]
    if os.path.isfile(chosen):
        return read_small(Path(chosen))
    raise InputError(
        f"source.chat_template: {chosen} is not a file, a Jinja template, or one of: "
        f"{', '.join(named)}."
    )
