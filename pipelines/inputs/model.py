"""Open the model and adapter that a recipe's `source` names, in a folder or on the Hub."""

import os
import re
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass, fields, replace
from functools import cached_property
from math import prod
from pathlib import Path

import torch
from torch import Tensor

from converters.checkpoint import non_generative
from converters.checkpoint.adapter import ADAPTER_WEIGHTS
from converters.checkpoint.adapter_config import ADAPTER_CONFIG, adapter_config
from converters.checkpoint.config_only import config_only_source, is_config_only
from converters.checkpoint.prequantized import FLOAT_TYPES
from converters.checkpoint.quantization_config import UNSUPPORTED_METHODS, quant_method
from converters.checkpoint.shards import Folder, holds_model, stored_tensors
from converters.checkpoint.source import Source, read_source
from converters.config import Config, read_config
from converters.errors import DeferError, InputError
from converters.families import FAMILIES
from converters.families.multimodal import language_model
from converters.files import read_bounded
from pipelines.inputs.device import check_device, fits_on_gpu, select_device, working_device
from pipelines.inputs.hub import fetch_files, fetch_metadata
from pipelines.inputs.model_card import read_card
from pipelines.inputs.readme import read_readme
from pipelines.recipe.addresses import hub_address, resolve_address
from pipelines.recipe.naming import infer_model_name
from pipelines.recipe.sections import SourceSettings
from pipelines.store.cache import cache_folder, remembered_hash
from pipelines.store.fingerprint import network_text
from pipelines.store.hashes import digest
from pipelines.store.manifest import Address, Origin
from pipelines.store.paths import check_path_encoding
from pipelines.store.scratch import scratch_tensor
from quantizers.kernels.matmul import fast_dtype
from quantizers.model.forward import Weights

# A tokenizer's backends are hashed as text, and the last field follows from the family.
UNHASHED_FIELDS = ("backend", "original_backend", "chat_only")
# Publishers append these suffixes to the name of a quantized copy of a model.
_QUANT_SUFFIX = re.compile(r"([-_.](unsloth|bnb|gptq|awq|nf4|int[48]|[48]-?bits?))+$", re.I)


@dataclass(frozen=True)
class Location:
    """This is where a model or an adapter comes from, and its local folder."""

    path: str  # a folder, or a Hub id
    revision: str | None  # the commit, on the Hub
    folder: Folder


@dataclass(frozen=True)
class Model:
    """This is a source, with where it came from and the device and cache that work on it uses."""

    source: Source
    base: Location
    adapter: Location | None
    device: torch.device
    cache: Path
    template: str | None  # the recipe's chat template, which replaces the checkpoint's

    def on_device(self, name: str) -> Tensor:
        """Return a weight on the compute device."""
        return self.source.weight(name).to(self.device)

    @property
    def dtype(self) -> torch.dtype:
        return fast_dtype(self.device)

    @property
    def locations(self) -> list[Location]:
        return [self.base, self.adapter] if self.adapter else [self.base]

    @property
    def folders(self) -> list[Path]:
        return [location.folder.path for location in self.locations]

    @property
    def pending_headers(self) -> list[Mapping[str, Tensor] | None]:
        """Return the header of each weight file that is not downloaded; None if it is pickled."""
        return [header for each in self.locations for header in each.folder.headers.values()]

    @property
    def origin(self) -> Origin:
        base, adapter = self.base, self.adapter
        return Origin(
            path=base.path,
            revision=base.revision,
            adapter=Address(path=adapter.path, revision=adapter.revision) if adapter else None,
            family=self.source.family.name,
            parameters=self.source.decoder.parameters,
            multimodal=bool(self.source.vision),
        )

    @cached_property
    def fingerprint(self) -> str:
        """Return a hash of the architecture and the weights, which does not depend on their path.

        Manifests store it, so what it hashes must not change.
        """
        saved = self.source.saved
        hashes = [remembered_hash(self.cache, path) for path in saved.files]
        return digest(network_text(self.source.decoder), hashes, *map(repr, saved.schemes))

    @cached_property
    def vision_digest(self) -> str | None:
        """Return a hash of the vision encoder and its weights, if it can be converted."""
        if not (vision := self.source.vision) or vision.problem:
            return None
        return digest(vision.encoder, [remembered_hash(self.cache, path) for path in vision.files])

    @cached_property
    def draft_hashes(self) -> list[str]:
        """Return the hashes of the files that hold a draft head, which the fingerprint may lack."""
        files = self.source.draft.saved.files if self.source.draft else ()
        return [remembered_hash(self.cache, path) for path in files]

    @cached_property
    def tokenizer_digest(self) -> str:
        """Return a hash of everything in the tokenizer, including its chat templates."""
        tokenizer = self.source.tokenizer
        backends = [t.to_str() for t in (tokenizer.backend, tokenizer.original_backend) if t]
        others = (field.name for field in fields(tokenizer) if field.name not in UNHASHED_FIELDS)
        return digest(backends, [getattr(tokenizer, name) for name in others])


def open_model(
    settings: SourceSettings,
    device_name: str = "cpu",
    cache: Path | None = None,
    defer_error: DeferError = nullcontext,
    plan_only: bool = False,
) -> Model:
    """Open and validate a model. Weights on the Hub stay there until `download_weights` is called.

    With `plan_only`, a folder that has only config.json is enough.
    """
    check_device(device_name)
    template = _resolve_template(settings.chat_template)
    base = _open_location(settings.path, settings.revision)
    adapter = _open_location(settings.adapter) if settings.adapter else None
    if not adapter and _is_adapter(base):
        base, adapter = _open_base(base), base
    locations = [base, adapter] if adapter else [base]
    for location in locations:
        _check_generative(location)
    known_name = settings.name or infer_model_name(locations[-1].path)
    name = known_name or Path(locations[-1].path).name
    if plan_only and not adapter and is_config_only(base.folder):
        source = config_only_source(base.folder, name)
    else:
        _check_quant_method(base, adapter)
        adapter_folder = adapter.folder if adapter else None
        source = read_source(base.folder, adapter_folder, name, template, defer_error)
    hub_ids = [location.path if location.revision else None for location in locations]
    source = replace(source, card=read_card([each.folder.path for each in locations], hub_ids))
    source = replace(source, name=known_name or _fallback_name(source, base))
    device = (select_device if plan_only else working_device)(device_name, source.decoder)
    return Model(source, base, adapter, device, cache or cache_folder(None), template)


def download_weights(model: Model) -> Model:
    """Download the weights that are still on the Hub, and return the model reopened with them."""

    def fetch(location: Location) -> Location:
        if location.folder.headers:
            fetch_files(location.path, location.folder.path.name, location.folder.headers)
        return replace(location, folder=Folder(location.folder.path))

    if not model.pending_headers:
        return model
    base = fetch(model.base)
    adapter = fetch(model.adapter) if model.adapter else None
    adapter_folder = adapter.folder if adapter else None
    source = read_source(base.folder, adapter_folder, model.source.name, model.template)
    source = replace(source, card=model.source.card)
    return replace(model, source=source, base=base, adapter=adapter)


def preload_weights(model: Model, folder: Path) -> Weights:
    """Return a weight loader for generation, which reads every matrix for every token.

    Matrices that must be dequantized or merged are computed once, into memory or a file in
    `folder`. As many weights as fit are then kept on the GPU.
    """
    shapes = model.source.derived_matrices()
    sizes = [shape.numel() for shape in shapes.values()]
    buffers = scratch_tensor(folder, [sum(sizes)], torch.bfloat16).split(sizes)
    ready = {
        name: buffer.view(shape).copy_(model.source.weight(name))
        for (name, shape), buffer in zip(shapes.items(), buffers, strict=True)
    }
    # The smallest go first, since each upload to the GPU also has a fixed latency.
    saved = model.source.saved.tensors
    for name in sorted(saved, key=lambda name: prod(saved[name].shape)):
        tensor = ready[name] if name in ready else model.source.weight(name)
        if not fits_on_gpu(model.device, model.source.decoder, tensor.nbytes):
            break
        ready[name] = tensor.to(model.device)
    return lambda name: ready[name].to(model.device) if name in ready else model.on_device(name)


def _fallback_name(source: Source, base: Location) -> str:
    """Name a model whose folder has a generic name, after its base or its family and size."""
    recorded = str(source.config.values.get("_name_or_path"))
    bases = [base.path, *filter(hub_address, (*source.card.base_models, recorded))]
    if base_name := next(filter(None, map(infer_model_name, bases)), None):
        return f"{base_name}-finetune"
    count = source.decoder.parameters
    size = f"{count / 1e9:.2g}B" if count >= 1e9 else f"{count / 1e6:.3g}M"
    return f"{source.family.name}-{size}"


def _open_location(address: str, revision: str | None = None) -> Location:
    if on_hub := hub_address(address):
        folder = fetch_metadata(on_hub[0], revision or on_hub[1])
        return Location(on_hub[0], check_path_encoding(folder.path).name, folder)
    if Path(address).name == "config.json":
        address = str(Path(address).parent)
    path = check_path_encoding(Path(address))
    if not path.is_dir() or not os.access(path, os.R_OK | os.X_OK):
        raise InputError(
            f"{path} is not a folder that can be read. Give a model's folder, or a Hub id "
            "(OWNER/NAME)."
        )
    return Location(address, None, Folder(path))


def _check_generative(location: Location) -> None:
    non_generative.check_generative_files(location.folder.path, location.path)
    # Qwen3-Reranker is saved just as a chat model is, and only its model card says otherwise.
    for tag in read_readme(location.folder.path)[0].get("pipeline_tag", []):
        if kind := non_generative.PIPELINE_TAGS.get(tag):
            hint = f"its README.md says pipeline_tag: {tag}; if wrong, remove that in a local copy"
            raise non_generative.not_generative(location.path, kind, hint)


def _is_adapter(location: Location) -> bool:
    names = location.folder.names()
    has_model = holds_model(names)
    if has_model and ADAPTER_CONFIG in names and not names.isdisjoint(ADAPTER_WEIGHTS):
        raise InputError(
            f"{location.path} holds both a model and an adapter, which may already be merged. "
            f"To apply it, name it in source.adapter too; if not, move {ADAPTER_CONFIG} away."
        )
    return ADAPTER_CONFIG in names and not has_model


def _open_base(adapter: Location) -> Location:
    """Open the base model that an adapter's config names."""
    config = adapter_config(adapter.folder.path)
    name = config.text("base_model_name_or_path", "")
    # A trainer records the path as typed, relative to wherever it ran.
    nearby = (adapter.folder.path, adapter.folder.path.parent)
    address = resolve_address(name, next((f for f in nearby if os.path.isdir(f / name)), Path()))
    if not name or not (hub_address(address) or os.path.isdir(address)):
        raise config.error(
            f"its base model, {name!r:.200}, is not here",
            "Name the base in source.path, and this adapter in source.adapter",
        )
    return _open_location(address, config.text("revision", "") or None)


def _check_quant_method(base: Location, adapter: Location | None) -> None:
    """Reject a base that was quantized by a method that cannot be read, and suggest the fix.

    The config is believed unless the headers show that all the weights are floats.
    """
    config = language_model(read_config(base.folder.path))
    if (method := quant_method(config)) not in UNSUPPORTED_METHODS:
        return
    stored = stored_tensors(base.folder)
    if stored is not None and all(tensor.dtype in FLOAT_TYPES for tensor in stored.values()):
        return
    guess = _guess_float_model(base, config)
    subject = f"{base.path}, the base of this adapter," if adapter else base.path
    fix = "Set source.path to the float model that it was made from"
    fix += f" (probably {guess})" if guess else ""
    fix += f", and source.adapter to {adapter.path}" if adapter else ""
    raise InputError(f"{subject} is already quantized by {method}, which cannot be read. {fix}.")


def _guess_float_model(copy: Location, config: Config) -> str | None:
    """Guess the model that a quantized copy was made from, by `_name_or_path` or its own name."""
    name = copy.path if copy.revision else Path(copy.path).name
    recorded = str(config.values.get("_name_or_path"))
    guess = recorded if re.fullmatch(r"\w[\w.-]{,95}/[\w.-]{1,96}", recorded) else name
    return _QUANT_SUFFIX.sub("", guess) if guess != name or _QUANT_SUFFIX.search(name) else None


def _resolve_template(value: str | None) -> str | None:
    """Return the text of `source.chat_template`: a built-in name, a file, or a template itself."""
    named = {name: text for family in FAMILIES.values() for name, text in family.templates.items()}
    if value is None or "{{" in value:
        return value
    if value in named:
        return named[value]
    if os.path.isfile(value):
        return read_bounded(Path(value))
    raise InputError(
        f"source.chat_template: {value} is not a file, a Jinja template, or one of: "
        f"{', '.join(named)}."
    )
