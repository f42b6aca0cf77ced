"""A recipe's source, opened."""

import os
import re
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, fields, replace
from functools import cached_property
from math import prod
from pathlib import Path

import torch
from torch import Tensor

from converters.checkpoint.adapter import ADAPTER_WEIGHTS
from converters.checkpoint.adapter_config import ADAPTER_CONFIG, adapter_config
from converters.checkpoint.coded import FLOAT_TYPES
from converters.checkpoint.outline import is_outline, outlined_source
from converters.checkpoint.purpose import PIPELINE_TAGS, check_generative_files, not_generative
from converters.checkpoint.schemes import UNREAD_METHODS, quant_method
from converters.checkpoint.shards import Folder, holds_model, stored_tensors
from converters.checkpoint.source import Source, read_source
from converters.config import Config, read_config
from converters.errors import InputError, Noting
from converters.families import FAMILIES, language_model
from converters.files import read_small
from pipelines.inputs.card import read_card
from pipelines.inputs.device import check_device, chosen_device, fits_on_gpu
from pipelines.inputs.hub import fetch_files, fetch_outline
from pipelines.inputs.readme import read_readme
from pipelines.recipe.addresses import hub_address, locate
from pipelines.recipe.naming import own_name
from pipelines.recipe.sections import SourceSettings
from pipelines.store.cache import cache_folder, remembered_hash
from pipelines.store.fingerprint import network_text
from pipelines.store.hashes import digest
from pipelines.store.manifest import Address, Origin
from pipelines.store.paths import checked_spelling
from pipelines.store.scratch import scratch_tensor
from quantizers.kernels.matmul import byte_instructions, fast_dtype
from quantizers.methods.method import Method
from quantizers.methods.transforms import Transform
from quantizers.model.forward import Weights

CODECS = ("codec", "as_saved")
# What publishers add to the name of a quantized copy.
_COPY = re.compile(r"([-_.](unsloth|bnb|gptq|awq|nf4|int[48]|[48]-?bits?))+$", re.IGNORECASE)


@dataclass(frozen=True)
class Location:
    path: str  # a folder, or a Hub id
    revision: str | None  # the commit, on the Hub
    folder: Folder


@dataclass(frozen=True)
class Model:
    source: Source
    base: Location
    adapter: Location | None
    device: torch.device
    cache: Path
    template: str | None  # in place of the checkpoint's
    transforms: tuple[Transform, ...] = ()

    def as_seen_by(self, method: Method) -> "Model":
        return replace(self, transforms=method.transforms) if method.transforms else self

    @cached_property
    def weight(self) -> Weights:
        weights: Weights = self.source.weight
        for transform in self.transforms:
            weights = transform(self.source.decoder, weights)
        return weights

    def on_device(self, name: str) -> Tensor:
        return self.weight(name).to(self.device)

    def room(self, folder: Path, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """For activations: on the card while they fit, and else in memory or in `folder`."""
        if fits_on_gpu(self.device, self.source.decoder, prod(shape) * dtype.itemsize):
            return torch.empty(shape, dtype=dtype, device=self.device)
        return scratch_tensor(folder, shape, dtype)

    @property
    def dtype(self) -> torch.dtype:
        return fast_dtype(self.device)

    @property
    def folders(self) -> list[Path]:
        return [place.folder.path for place in (self.base, self.adapter) if place]

    @property
    def awaited(self) -> list[Mapping[str, Tensor] | None]:
        """The header, if it has one, of each file of weights that is still on the Hub."""
        places = filter(None, (self.base, self.adapter))
        return [header for place in places for header in place.folder.headers.values()]

    @property
    def origin(self) -> Origin:
        base, adapter = self.base, self.adapter
        return Origin(
            path=base.path,
            revision=base.revision,
            adapter=Address(path=adapter.path, revision=adapter.revision) if adapter else None,
            family=self.source.family.name,
            parameters=self.source.decoder.parameters,
            multimodal=self.source.multimodal,
        )

    @property
    def cache_key(self) -> object:
        """For results that are computed on the device."""
        return (
            self.fingerprint,
            self.transforms,
            self.device,
            self.dtype,
            byte_instructions(self.device),
        )

    @cached_property
    def fingerprint(self) -> str:
        """Of the network and its weights, wherever they lie."""
        saved = self.source.saved
        hashes = [remembered_hash(self.cache, path) for path in saved.files]
        return digest(network_text(self.source.decoder), hashes, *map(repr, saved.schemes))

    @cached_property
    def tokenizer_digest(self) -> str:
        t = self.source.tokenizer
        codecs = [codec.to_str() for key in CODECS if (codec := getattr(t, key))]
        return digest(codecs, [getattr(t, key.name) for key in fields(t) if key.name not in CODECS])


def open_model(
    wanted: SourceSettings,
    device_name: str = "cpu",
    cache: Path | None = None,
    noting: Noting = nullcontext,
    only_planned: bool = False,
) -> Model:
    """Weights on the Hub stay there, until `downloaded`. One that is `only_planned` needs none."""
    check_device(device_name)
    template = _template(wanted.chat_template)
    base = _place(wanted.path, wanted.revision)
    adapter = _place(wanted.adapter) if wanted.adapter else None
    if not adapter and _is_adapter(base):
        base, adapter = _base_of(base), base
    for place in filter(None, (base, adapter)):
        _check_generative(place)
    telling = wanted.name or own_name((adapter or base).path)
    name = telling or Path((adapter or base).path).name
    if only_planned and not adapter and is_outline(base.folder):
        source = outlined_source(base.folder, name)
    else:
        _check_readable(base, adapter)
        changes = adapter.folder if adapter else None
        source = read_source(base.folder, changes, name, template, noting)
    places = list(filter(None, (base, adapter)))
    on_hub = [place.path if place.revision else None for place in places]
    source = replace(source, card=read_card([place.folder.path for place in places], on_hub))
    source = replace(source, name=telling or _name_by_origin(source, base))
    device = chosen_device(device_name, source.decoder)
    return Model(source, base, adapter, device, cache or cache_folder(None), template)


def downloaded(model: Model) -> Model:
    """With all of its weights here."""

    def fetched(place: Location) -> Location:
        if place.folder.headers:
            fetch_files(place.path, place.folder.path.name, place.folder.headers)
        return replace(place, folder=Folder(place.folder.path))

    if not model.awaited:
        return model
    base, adapter = fetched(model.base), fetched(model.adapter) if model.adapter else None
    source = read_source(
        base.folder, adapter.folder if adapter else None, model.source.name, model.template
    )
    return replace(
        model, source=replace(source, card=model.source.card), base=base, adapter=adapter
    )


def kept_weights(model: Model, folder: Path) -> Weights:
    """Sampling reads every matrix for every token, too often to merge or upload it each time."""
    shapes = model.source.derived_matrices()
    sizes = [shape.numel() for shape in shapes.values()]
    room = scratch_tensor(folder, [sum(sizes)], torch.bfloat16).split(sizes)
    kept = {
        name: part.view(shape).copy_(model.source.weight(name))
        for (name, shape), part in zip(shapes.items(), room, strict=True)
    }
    # The smallest first, since each upload also costs a wait.
    for name in sorted(
        model.source.saved.tensors, key=lambda n: prod(model.source.saved.tensors[n].shape)
    ):
        tensor = kept[name] if name in kept else model.weight(name)
        if not fits_on_gpu(model.device, model.source.decoder, tensor.nbytes):
            break
        kept[name] = tensor.to(model.device)
    return lambda name: kept[name].to(model.device) if name in kept else model.on_device(name)


def _name_by_origin(source: Source, base: Location) -> str:
    """For a model in a folder whose name tells nothing."""
    recorded = str(source.config.values.get("_name_or_path"))
    starts = [base.path, *filter(hub_address, (*source.card.base_models, recorded))]
    if start := next(filter(None, map(own_name, starts)), None):
        return f"{start}-finetune"
    count = source.decoder.parameters
    return f"{source.family.name}-" + (
        f"{count / 1e9:.2g}B" if count >= 1e9 else f"{count / 1e6:.3g}M"
    )


def _place(address: str, revision: str | None = None) -> Location:
    if on_hub := hub_address(address):
        folder = fetch_outline(on_hub[0], revision or on_hub[1])
        return Location(on_hub[0], checked_spelling(folder.path).name, folder)
    if Path(address).name == "config.json":
        address = str(Path(address).parent)
    path = checked_spelling(Path(address))
    if not path.is_dir() or not os.access(path, os.R_OK | os.X_OK):
        raise InputError(
            f"{path} is not a folder that can be read. Give a model's folder, or a Hub id "
            "(OWNER/NAME)."
        )
    return Location(address, None, Folder(path))


def _check_generative(place: Location) -> None:
    check_generative_files(place.folder.path, place.path)
    # Qwen3-Reranker is saved just as a chat model is, and only its card says otherwise.
    for tag in read_readme(place.folder.path)[0].get("pipeline_tag", []):
        if tag in PIPELINE_TAGS:
            sign = f"its README.md says pipeline_tag: {tag}; if wrong, remove that in a local copy"
            raise not_generative(place.path, PIPELINE_TAGS[tag], sign)


def _is_adapter(place: Location) -> bool:
    names = place.folder.names()
    whole = holds_model(names)
    if whole and ADAPTER_CONFIG in names and not names.isdisjoint(ADAPTER_WEIGHTS):
        raise InputError(
            f"{place.path} holds both a model and an adapter, which may be merged into it already. "
            f"To apply it, name it in source.adapter too; if not, move {ADAPTER_CONFIG} away."
        )
    return ADAPTER_CONFIG in names and not whole


def _base_of(adapter: Location) -> Location:
    config = adapter_config(adapter.folder.path)
    named = config.text("base_model_name_or_path", "")
    # A trainer records the path as it was typed, wherever it ran.
    beside = (adapter.folder.path, adapter.folder.path.parent)
    address = locate(named, next((f for f in beside if os.path.isdir(f / named)), Path()))
    if not named or not (hub_address(address) or os.path.isdir(address)):
        raise config.refuse(
            f"its base model, {named!r:.200}, is not here",
            "Name the base in source.path, and this adapter in source.adapter",
        )
    return _place(address, config.text("revision", "") or None)


def _check_readable(base: Location, adapter: Location | None) -> None:
    """From headers. With none to show that the settings are stale, they are believed."""
    config = language_model(read_config(base.folder.path))
    if (method := quant_method(config)) not in UNREAD_METHODS:
        return
    stored = stored_tensors(base.folder)
    if stored is not None and all(tensor.dtype in FLOAT_TYPES for tensor in stored.values()):
        return
    guess = _original_of(base, config)
    raise InputError(
        f"{base.path}{', the base of this adapter,' * bool(adapter)} is already quantized by "
        f"{method}, which cannot be read. Set source.path to the float model that it was made from"
        + (f" (probably {guess})" if guess else "")
        + (f", and source.adapter to {adapter.path}." if adapter else ".")
    )


def _original_of(copy: Location, config: Config) -> str | None:
    recorded = str(config.values.get("_name_or_path"))
    names = [recorded] * bool(re.fullmatch(r"\w[\w.-]{,95}/[\w.-]{1,96}", recorded))
    names.append(copy.path if copy.revision else Path(copy.path).name)
    own = _COPY.search(names[-1]) or names[0] != names[-1]
    return _COPY.sub("", names[0]) if own else None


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
