"""A LoRA adapter as PEFT saves it (Hu et al., arXiv 2106.09685), merged a matrix at a time."""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from converters.checkpoint.adapter_config import ADAPTER_CONFIG, module_settings, trained_name
from converters.checkpoint.coded import Coded
from converters.checkpoint.fused_lora import split_fused_factors
from converters.checkpoint.layout import (
    GATHER_ZERO3,
    WRAPPER,
    check_floats,
    own_tensors,
    published_layout,
    published_names,
)
from converters.config import Config
from converters.errors import InputError
from converters.families.family import Family
from quantizers.model.decoder import Decoder

ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
_KEY = re.compile(
    r"(?P<module>.+?)(?:\.(?P<role>lora_\w+|base_layer|original_module|modules_to_save))?"
    r"(?:\.default)?(?:\.(?P<kind>weight|bias))?",
    re.DOTALL,
)


@dataclass(frozen=True)
class Update:
    """W + scale · up · down. With `lengths`, each row is then given its own (DoRA)."""

    up: Tensor
    down: Tensor
    scale: float
    lengths: Tensor | None

    def rows(self, index: slice) -> "Update":
        lengths = None if self.lengths is None else self.lengths[index]
        return Update(self.up[index], self.down, self.scale, lengths)

    def merged(self, weight: Tensor) -> Tensor:
        """In float32, since a small update would vanish in the base's 16 bits."""
        total = weight.to(torch.float32, copy=True)
        total.addmm_(self.up.to(total), self.down.to(total), alpha=self.scale)
        if self.lengths is not None:
            total *= (self.lengths.to(total) / total.norm(dim=1).clamp_(min=1e-30))[:, None]
        return total


@dataclass(frozen=True)
class Adapter:
    """Under the base's published names."""

    bases: dict[str, Tensor]  # the base's own tensors, saved along when they were resized
    trained: dict[str, Tensor]  # whole tensors that replace the base's
    updates: dict[str, Update]


def read_adapter(
    config: Config,
    saved: Mapping[str, Tensor],
    family: Family,
    decoder: Decoder,
    origin: Path,
) -> Adapter:
    """Every stored tensor of the language model is used, or the adapter is refused."""
    if not saved:
        raise InputError(f"{origin} holds no tensors. Save the adapter again. {GATHER_ZERO3}.")
    if not (stored := own_tensors(saved, family, origin)):
        raise InputError(
            f"{origin} changes only vision, which is left out. Convert its base alone."
        )
    check_floats(stored, origin)
    layout = published_layout(family, decoder)
    stored, trained_as = split_fused_factors(stored, config, decoder, origin)
    keys = {key: _KEY.fullmatch(key) for key in stored}
    owners = {
        key: f"{m['module']}.{m['kind'] or 'weight'}" if m else key for key, m in keys.items()
    }
    names = published_names(owners.values(), layout, family)
    by_name: dict[str, dict[str, str]] = defaultdict(dict)
    for key, found in keys.items():
        by_name[names[owners[key]]].setdefault((found and found["role"]) or "whole", key)

    unused, adapter = dict(stored), Adapter({}, {}, {})
    modules, factors = {}, {}
    for name in filter(layout.__contains__, by_name):
        roles = by_name[name]
        for into, kinds in (
            (adapter.bases, ("base_layer", "original_module")),
            (adapter.trained, ("modules_to_save", "whole")),
        ):
            for kind in filter(roles.__contains__, kinds):
                into[name] = unused.pop(roles[kind])
        lookup = layout[name] == ["embedding"]
        needed = ["lora_embedding_A", "lora_embedding_B"] if lookup else ["lora_A", "lora_B"]
        needed += ["lora_magnitude_vector"] * config.flag("use_dora", False)
        if all(role in roles for role in needed) and not (lookup and needed[2:]):
            factors[name] = [unused.pop(roles[role]) for role in needed]
            # Patterns go by the name that the module had in training.
            module = roles[needed[0]].partition(".lora_")[0]
            module = WRAPPER.sub("", trained_as.get(module, module))
            modules[name] = trained_name(config, module.split("base_model.model.", 1)[-1])
    ranks = module_settings(config, modules.values(), "r", "rank_pattern")
    alphas = module_settings(config, modules.values(), "lora_alpha", "alpha_pattern")
    for name, module in modules.items():
        settings = ranks[module], alphas[module], layout[name] == ["embedding"]
        adapter.updates[name] = _update(config, module, *settings, *factors[name])
    if unused:
        raise InputError(
            f"{origin} has {len(unused)} tensor(s) that cannot be merged into this base, such as "
            f"{next(iter(unused)):.200}. Use the whole adapter, and its own base."
        )
    return adapter


def _update(
    config: Config,
    module: str,
    rank: float,
    alpha: float,
    lookup: bool,
    a: Tensor,
    b: Tensor,
    lengths: Tensor | None = None,
) -> Update:
    if not (a.ndim == b.ndim == 2 and len(a) == b.shape[1] == rank):
        raise config.refuse(
            f"it gives {module:.200} a rank of {rank:g}, but its factors have shapes "
            f"{list(a.shape)} and {list(b.shape)}",
            f"Use the {ADAPTER_CONFIG} that was saved with them",
        )
    scale = alpha / (rank**0.5 if config.flag("use_rslora", False) else rank)
    return Update(a.T, b.T, scale, lengths) if lookup else Update(b, a, scale, lengths)


def check_fit(adapter: Adapter, tensors: Mapping[str, Tensor | Coded], origin: Path) -> None:
    """`tensors` are the base's, with as many rows for tokens as the adapter has."""
    for name, update in adapter.updates.items():
        shape, lengths = [len(update.up), update.down.shape[1]], update.lengths
        if shape != list(tensors[name].shape) or (
            lengths is not None and lengths.shape != (shape[0],)
        ):
            raise InputError(
                f"{origin} updates {name} as {shape}, but the base has "
                f"{list(tensors[name].shape)}. Use the base that it was trained on."
            )
