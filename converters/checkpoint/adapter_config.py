"""Read PEFT's adapter_config.json: whether it can be merged, and each module's rank and alpha."""

import re
from collections.abc import Collection
from pathlib import Path

from converters.config import Config
from converters.errors import InputError
from converters.files import read_json
from converters.limits import run_limited

ADAPTER_CONFIG = "adapter_config.json"
MERGE_FIRST = "Merge it with peft's merge_and_unload, and convert the result"
# With any of these set, the adapted weight is not simply W + B · A.
UNSUPPORTED_KEYS = (
    "alora_invocation_tokens", "arrow_config", "kasa_config", "layer_replication",
    "lora_bias", "trainable_token_indices", "use_bdlora", "use_qalora",
)  # fmt: skip
# Other initializations, such as PiSSA, also change the base weights, and that is not saved.
SUPPORTED_INITS = (True, False, None, "gaussian", "eva", "orthogonal")


def adapter_config(folder: Path) -> Config:
    """Read an adapter's config, and reject an adapter that cannot be merged."""
    path = folder / ADAPTER_CONFIG
    if not path.is_file():
        raise InputError(f"{folder} has no {ADAPTER_CONFIG}. Give a folder that PEFT saved.")
    config = Config(str(path), read_json(path))
    if not config.has("peft_type") and any(map(config.has, ("lora_parameters", "lora_layers"))):
        raise config.error(
            "this adapter was saved by MLX, and only PEFT's are read",
            "Merge it with `mlx_lm.fuse --dequantize`, and convert the result",
        )
    if (peft_type := config.text("peft_type", "LORA")) != "LORA":
        raise config.error(f"only LoRA adapters can be merged, not {peft_type:.40}", MERGE_FIRST)
    unsupported = [key for key in UNSUPPORTED_KEYS if config.values.get(key)]
    if config.values.get("init_lora_weights") not in SUPPORTED_INITS:
        unsupported.append("init_lora_weights")
    if unsupported:
        value = config.values[unsupported[0]]
        raise config.error(f"{unsupported[0]}: {value!r:.60} is not supported", MERGE_FIRST)
    return config


def trained_name(config: Config, module: str) -> str:
    """Return the name that `rank_pattern` and `alpha_pattern` are matched against.

    That is the parameter's name if `target_parameters` selects it, and otherwise the module's.
    """
    targets, parameter = config.values.get("target_parameters"), f"{module}.weight"
    suffixes = tuple(f".{target}" for target in targets) if isinstance(targets, list) else ()
    return parameter if f".{parameter}".endswith(suffixes) else module


def module_settings(
    config: Config, modules: Collection[str], key: str, patterns_key: str
) -> dict[str, float]:
    """Return each module's value of `key`, or that of the first pattern that matches its name."""
    if not (patterns := config.section(patterns_key)):
        return {module: config.number(key) for module in modules}
    subject, fix = f"{config.origin}: {patterns_key}", "Write the modules' names in it"
    matches = run_limited(subject, fix, _first_matches, patterns, set(modules))
    return {
        module: config.number(key) if pattern is None else patterns.number(pattern)
        for module, pattern in matches.items()
    }


def _first_matches(patterns: Config, modules: set[str]) -> dict[str, str | None]:
    """Return each module's first matching pattern. As in PEFT, it must match the name's end."""
    matches: dict[str, str | None] = dict.fromkeys(modules)
    for pattern in patterns.values:
        try:
            matched = set(filter(re.compile(rf"(.*\.)?({pattern})").fullmatch, modules))
        except re.error:
            raise patterns.error(f"{pattern!r:.60} is not a regular expression") from None
        matches |= dict.fromkeys(matched, pattern)
        modules -= matched
    return matches
