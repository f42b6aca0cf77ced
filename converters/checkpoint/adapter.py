"""Read a PEFT LoRA adapter (Hu et al., arXiv 2106.09685), and merge it one matrix at a time."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from converters.checkpoint.adapter_config import ADAPTER_CONFIG, module_settings, trained_name
from converters.checkpoint.fused_lora import split_fused_factors
from converters.checkpoint.layout import (
    GATHER_ZERO3,
    WRAPPER,
    HfLayout,
    check_floats,
    hf_layout,
    hf_names,
    text_tensors,
)
from converters.checkpoint.prequantized import Matrices
from converters.config import Config
from converters.errors import InputError
from converters.families.family import Family
from quantizers.model.decoder import Decoder

ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
# A saved key is a module's name, then perhaps PEFT's wrapper, the adapter's name and a parameter.
_KEY = re.compile(
    r"(?P<module>.+?)(?:\.(?P<wrapper>lora_\w+|base_layer|original_module|modules_to_save))?"
    r"(?:\.default)?(?:\.(?P<parameter>weight|bias))?",
    re.DOTALL,
)


@dataclass(frozen=True)
class LoraUpdate:
    """This is one matrix's LoRA update: W + scale · B · A.

    With DoRA, each row of the sum is then rescaled to the norm in `magnitude`.
    """

    up: Tensor  # B
    down: Tensor  # A
    scale: float
    magnitude: Tensor | None = None

    def rows(self, index: slice) -> "LoraUpdate":
        magnitude = None if self.magnitude is None else self.magnitude[index]
        return LoraUpdate(self.up[index], self.down, self.scale, magnitude)

    def columns(self, index: slice) -> "LoraUpdate":
        """Select a table's columns. A table has no magnitudes, which would depend on the others."""
        return replace(self, down=self.down[:, index])

    def merge(self, weight: Tensor) -> Tensor:
        """Return the updated weight in float32, since a small update would be lost in 16 bits."""
        merged = weight.to(torch.float32, copy=True)
        merged.addmm_(self.up.to(merged), self.down.to(merged), alpha=self.scale)
        if self.magnitude is not None:
            merged *= (self.magnitude.to(merged) / merged.norm(dim=1).clamp_(min=1e-30))[:, None]
        return merged


@dataclass(frozen=True)
class Adapter:
    """This holds an adapter's tensors, under the base model's Hugging Face names."""

    base_tensors: dict[str, Tensor]  # copies of base tensors, which PEFT saves if they are resized
    replacements: dict[str, Tensor]  # fully trained tensors, as from modules_to_save
    updates: dict[str, LoraUpdate]

    def check_updates(self, tensors: Matrices, origin: Path) -> None:
        """Check the updates' shapes against the base's, after any embedding was resized."""
        for name, update in self.updates.items():
            shape = [len(update.up), update.down.shape[1]]
            magnitude_fits = update.magnitude is None or update.magnitude.shape == (shape[0],)
            if shape != list(tensors[name].shape) or not magnitude_fits:
                raise InputError(
                    f"{origin} updates {name} as {shape}, but the base has "
                    f"{list(tensors[name].shape)}. Use the base that it was trained on."
                )


def read_adapter(
    config: Config, saved: Mapping[str, Tensor], family: Family, decoder: Decoder, origin: Path
) -> Adapter:
    """Read what an adapter changes in the language model. A value head is ignored."""
    if not saved:
        raise InputError(f"{origin} holds no tensors. Save the adapter again. {GATHER_ZERO3}.")
    stored = text_tensors(saved, family, decoder, origin)
    check_floats(stored, origin)
    stored, trained_as = split_fused_factors(stored, config, decoder, origin)
    layout = hf_layout(family, decoder)
    return sort_adapter(config, stored, layout, origin, family.aliases, trained_as)


def sort_adapter(
    config: Config,
    stored: Mapping[str, Tensor],
    layout: HfLayout,
    origin: Path,
    aliases: Mapping[str, str] = {},
    trained_as: Mapping[str, str] = {},
) -> Adapter:
    """Sort an adapter's tensors by what they do. Reject it unless every one can be used."""
    unused, adapter = dict(stored), Adapter({}, {}, {})
    use_dora = config.flag("use_dora", False)
    modules, factors = {}, {}
    for name, keys in _group_keys(stored, layout, aliases).items():
        for wrapper in filter(keys.__contains__, ("base_layer", "original_module")):
            adapter.base_tensors[name] = unused.pop(keys[wrapper])
        for wrapper in filter(keys.__contains__, ("modules_to_save", "")):
            adapter.replacements[name] = unused.pop(keys[wrapper])
        is_embedding = layout[name][0].endswith("embedding")
        needed = ["lora_embedding_A", "lora_embedding_B"] if is_embedding else ["lora_A", "lora_B"]
        needed += ["lora_magnitude_vector"] if use_dora else []
        if keys.keys() >= set(needed) and not (is_embedding and use_dora):
            factors[name] = [unused.pop(keys[wrapper]) for wrapper in needed]
            # Rank and alpha patterns match the name that the module had in training.
            module = keys[needed[0]].partition(".lora_")[0]
            module = WRAPPER.sub("", trained_as.get(module, module))
            modules[name] = trained_name(config, module.split("base_model.model.", 1)[-1])
    ranks = module_settings(config, modules.values(), "r", "rank_pattern")
    alphas = module_settings(config, modules.values(), "lora_alpha", "alpha_pattern")
    for name, module in modules.items():
        update = _lora_update(config, module, ranks[module], alphas[module], *factors[name])
        if layout[name][0].endswith("embedding"):  # its factors are those of the transpose
            update = replace(update, up=update.down.T, down=update.up.T)
        adapter.updates[name] = update
    if unused:
        raise InputError(
            f"{origin} has {len(unused)} tensor(s) that cannot be merged into this base, such as "
            f"{next(iter(unused)):.200}. Use the whole adapter, and its own base."
        )
    return adapter


def _group_keys(
    keys: Collection[str], layout: HfLayout, aliases: Mapping[str, str]
) -> dict[str, dict[str, str]]:
    """Group keys by the base tensor that they belong to, and then by PEFT's wrapper, if any."""
    matches = {key: match for key in keys if (match := _KEY.fullmatch(key))}
    targets = {key: f"{m['module']}.{m['parameter'] or 'weight'}" for key, m in matches.items()}
    names = hf_names(targets.values(), layout, aliases)
    groups: dict[str, dict[str, str]] = defaultdict(dict)
    for key, match in matches.items():
        if (name := names[targets[key]]) in layout:
            groups[name].setdefault(match["wrapper"] or "", key)
    return groups


def _lora_update(config: Config, name: str, rank: float, alpha: float, *lora: Tensor) -> LoraUpdate:
    """Check and combine a module's A, its B and, with DoRA, its magnitude vector."""
    a, b, *magnitude = lora
    if not (a.ndim == b.ndim == 2 and len(a) == b.shape[1] == rank):
        raise config.error(
            f"it gives {name:.200} a rank of {rank:g}, but its factors have shapes "
            f"{list(a.shape)} and {list(b.shape)}",
            f"Use the {ADAPTER_CONFIG} that was saved with them",
        )
    scale = alpha / (rank**0.5 if config.flag("use_rslora", False) else rank)
    return LoraUpdate(b, a, scale, *magnitude)
