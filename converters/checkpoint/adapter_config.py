"""PEFT's adapter_config.json: which adapters can be merged, and each module's rank and alpha."""

import re
from collections.abc import Collection
from pathlib import Path

from converters.config import Config
from converters.errors import InputError
from converters.files import read_json
from converters.limits import limited

ADAPTER_CONFIG = "adapter_config.json"
MERGE_IT = "Merge it with peft's merge_and_unload, and convert the result"
# With these the model computes something other than the base plus a product.
VARIANTS = (
    *("alora_invocation_tokens", "arrow_config", "kasa_config", "layer_replication"),
    *("lora_bias", "trainable_token_indices", "use_bdlora", "use_qalora"),
)
# Other ways to start an adapter, such as PiSSA, also change the base, and that is not saved.
PLAIN_STARTS = (True, False, None, "gaussian", "eva", "orthogonal")


def adapter_config(folder: Path) -> Config:
    path = folder / ADAPTER_CONFIG
    if not path.is_file():
        raise InputError(f"{folder} has no {ADAPTER_CONFIG}. Give a folder that PEFT saved.")
    config = Config(str(path), read_json(path))
    if not config.has("peft_type") and any(map(config.has, ("lora_parameters", "lora_layers"))):
        raise config.refuse(
            "this adapter was saved by MLX, and only PEFT's are read",
            "Merge it with `mlx_lm.fuse --dequantize`, and convert the result",
        )
    if (kind := config.text("peft_type", "LORA")) != "LORA":
        raise config.refuse(f"only LoRA adapters can be merged, not {kind:.40}", MERGE_IT)
    unsupported = [key for key in VARIANTS if config.values.get(key)]
    if config.values.get("init_lora_weights") not in PLAIN_STARTS:
        unsupported.append("init_lora_weights")
    if unsupported:
        value = config.values[unsupported[0]]
        raise config.refuse(f"{unsupported[0]}: {value!r:.60} is not supported", MERGE_IT)
    return config


def trained_name(config: Config, module: str) -> str:
    """Return the name that patterns see: the parameter's, if `target_parameters` selects it."""
    targets, parameter = config.values.get("target_parameters"), f"{module}.weight"
    endings = tuple(f".{each}" for each in targets) if isinstance(targets, list) else ()
    return parameter if f".{parameter}".endswith(endings) else module


def module_settings(
    config: Config, modules: Collection[str], key: str, patterns_key: str
) -> dict[str, float]:
    """Return each module's value of `key`, or that of the first pattern that matches its name."""
    if not (patterns := config.section(patterns_key)):
        return {module: config.number(key) for module in modules}
    what, cure = f"{config.origin}: {patterns_key}", "Write the modules' names in it"
    matches = limited(what, cure, _first_matches, patterns, set(modules))
    return {
        module: config.number(key) if pattern is None else patterns.number(pattern)
        for module, pattern in matches.items()
    }


def _first_matches(patterns: Config, modules: set[str]) -> dict[str, str | None]:
    """As in PEFT, a pattern must match the end of the name."""
    found: dict[str, str | None] = dict.fromkeys(modules)
    for pattern in patterns.values:
        try:
            matched = set(filter(re.compile(rf"(.*\.)?({pattern})").fullmatch, modules))
        except re.error:
            raise patterns.refuse(f"{pattern!r:.60} is not a regular expression") from None
        found |= dict.fromkeys(matched, pattern)
        modules -= matched
    return found
