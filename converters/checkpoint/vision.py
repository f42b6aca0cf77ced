"""Read a multimodal checkpoint's vision encoder, and what an adapter changes in it.

A fault here does not stop a build, since the language model works alone. It is kept as the reason
why vision is left out.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch
from torch import Tensor

from converters.checkpoint.adapter import ADAPTER_WEIGHTS, Adapter, LoraUpdate, sort_adapter
from converters.checkpoint.adapter_config import adapter_config
from converters.checkpoint.layout import USE_OWN_CONFIG, check_floats, hf_names
from converters.checkpoint.shards import VISION_MODULES, Folder, shard_names, stored_tensors
from converters.config import Config
from converters.errors import InputError
from converters.families.multimodal import wrapper_of
from converters.families.vision import USUAL_NORMALIZATION, saved_names
from converters.files import read_json
from quantizers.model.vision import VisionEncoder

# transformers 5 saves the first file's keys as `image_processor` in the second.
PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
NO_PROCESSOR = (
    f"No {PROCESSOR_FILES[0]} gives image_mean, so images are normalized as in the published "
    "models, with a mean and a deviation of 0.5."
)
NO_AUDIO = "The audio encoder is left out, so it takes no audio."
# SigLIP's pooling head is saved with some models, but none of them runs it.
_UNUSED = re.compile(r"(vision_model|vision_tower)\.head\.|position_ids$|inv_freq$")


@dataclass(frozen=True)
class Vision:
    """This is the vision part of a multimodal source. Its weights are read on demand."""

    encoder: VisionEncoder | None = None  # None if the config describes none that we have
    problem: str = ""  # why it cannot be converted
    tensors: Mapping[str, Tensor] = field(default_factory=dict)  # mapped, by the encoder's names
    updates: Mapping[str, LoraUpdate] = field(default_factory=dict)
    files: tuple[Path, ...] = ()
    warnings: tuple[str, ...] = ()

    def weight(self, name: str) -> Tensor:
        """Return a tensor in float32, with the adapter merged."""
        tensor = self.tensors[name]
        return self.updates[name].merge(tensor) if name in self.updates else tensor.float()


def describe_vision(config: Config, folders: Sequence[Path], width: int) -> Vision | None:
    """Describe the encoder that feeds a decoder of that width, or return None for a text model."""
    if not (wrapper := wrapper_of(config)):
        return None
    if not wrapper.describe_vision:
        return Vision(problem=f"The encoder of {config.values['model_type']} is not supported.")
    try:
        processor = _image_processor(folders)
        encoder = wrapper.describe_vision(config, processor, width)
    except InputError as error:
        return Vision(problem=str(error))
    guessed = not processor.has("image_mean") and encoder.mean == USUAL_NORMALIZATION
    warnings = {NO_PROCESSOR: guessed, NO_AUDIO: config.has("audio_config")}
    return Vision(encoder, warnings=tuple(filter(warnings.get, warnings)))


def _image_processor(folders: Sequence[Path]) -> Config:
    """Return the image processor's settings. As in transformers, the newer file wins."""
    for folder in reversed(folders):
        alone, nested = (
            Config(str(p), read_json(p)) for p in map(folder.joinpath, PROCESSOR_FILES)
        )
        if (found := nested.section("image_processor") or alone).values:
            return found
    return alone


def with_weights(vision: Vision, base: Folder, adapter: Folder | None) -> Vision:
    """Map and check the encoder's weights. Pickled ones that are still on the Hub are left."""
    if not (encoder := vision.encoder):
        return vision
    try:
        if (stored := stored_tensors(base, VISION_MODULES)) is None:
            return vision
        names = saved_names(encoder)
        tensors = _base_tensors(stored, names, base.path)
        files = [base.path / name for name in shard_names(base.entry(), VISION_MODULES)]
        changes = Adapter({}, {}, {})
        if adapter:
            config, path = adapter_config(adapter.path), adapter.entry(ADAPTER_WEIGHTS)
            trained = _own_tensors(adapter.shard(path.name) or {}, path)
            changes = sort_adapter(config, trained, {n: [names[n]] for n in names}, path)
            files += [path, Path(config.origin)]
        tensors |= changes.base_tensors | changes.replacements
        _check_shapes(tensors, names, encoder, base.path)
        changes.check_updates(tensors, files[-1])
    except InputError as error:
        return replace(vision, problem=str(error))
    updates = {names[name]: update for name, update in changes.updates.items()}
    views = {names[name]: tensor for name, tensor in tensors.items()}
    return replace(vision, tensors=views, updates=updates, files=tuple(files))


def _own_tensors(stored: Mapping[str, Tensor], origin: Path) -> dict[str, Tensor]:
    """Return the vision encoder's tensors, with each convolution's kernel as a matrix."""
    tensors = {
        # Gemma 3's projection is a parameter without a module.
        name.replace("_projection_weight", "_projection.weight"): (
            t.flatten(1) if t.ndim > 2 else torch.atleast_1d(t)
        )
        for name, t in stored.items()
        if VISION_MODULES.search(name) and not _UNUSED.search(name)
    }
    check_floats(tensors, origin)
    return tensors


def _base_tensors(
    stored: Mapping[str, Tensor], names: Mapping[str, str], origin: Path
) -> dict[str, Tensor]:
    own = _own_tensors(stored, origin)
    if not own:
        raise InputError(f"{origin} has no weights for it. Save the whole model.")
    tensors = {}
    for saved, name in hf_names(own, names, {}).items():
        if name not in names or name in tensors:
            raise InputError(
                f"{origin}: config.json has no place for {saved:.200}. {USE_OWN_CONFIG}."
            )
        tensors[name] = own[saved]
    return tensors


def _check_shapes(
    tensors: Mapping[str, Tensor], names: Mapping[str, str], encoder: VisionEncoder, origin: Path
) -> None:
    shapes = encoder.shapes()
    for saved, name in names.items():
        if saved not in tensors:
            raise InputError(f"{origin} lacks the encoder's {saved}. Save the whole model.")
        if tensors[saved].shape != shapes[name]:
            raise InputError(
                f"{origin}: the encoder's {saved} has shape {list(tensors[saved].shape)}, but "
                f"config.json implies {list(shapes[name])}. {USE_OWN_CONFIG}."
            )
