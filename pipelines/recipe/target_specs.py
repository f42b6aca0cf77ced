"""Turn the `--to` options of `build SOURCE --to ...` into a recipe's targets."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from converters.errors import InputError
from converters.registry import FORMATS
from pipelines.recipe.reading import parse_override
from pipelines.recipe.sections import Recipe
from quantizers.methods import QUICKEST_METHOD

Keys = dict[str, Any]
EXAMPLES = "as in gguf:Q4_K_M, openvino:4GB or onnx:int4,provider=dml"


def parse_targets(specs: Sequence[str]) -> dict[str, Keys]:
    """Parse specs of the form FORMAT[:ITEM,...]. An item is a type, a size or KEY=VALUE."""
    return {_target_name(keys): keys for spec in specs for keys, _ in _parse_spec(spec)}


def with_rtn_presets(recipe: Recipe, specs: Sequence[str]) -> Recipe:
    """Turn each mix of a default ladder into its preset, if its method is `rtn`.

    A mix reads the calibration text, which `rtn` is chosen to avoid. The method may come from a
    spec, from `--set` or from the output folder, so this takes the finished recipe.
    """
    targets = dict(recipe.targets)
    presets = {_target_name(keys): preset for spec in specs for keys, preset in _parse_spec(spec)}
    for name, target in recipe.targets.items():
        preset = presets.get(name)
        if preset and target.size == preset and target.method == QUICKEST_METHOD:
            targets[name] = target.model_copy(update={"type": preset, "size": None})
    return recipe.model_copy(update={"targets": targets})


def _parse_spec(spec: str) -> Iterator[tuple[Keys, str | None]]:
    """Yield each target's keys, with its preset if it is a mix of the default ladder."""
    name, _, rest = (word.strip() for word in spec.partition(":"))
    if (name := name.lower()) not in FORMATS:
        raise InputError(f"--to {spec:.80}: start with one of {', '.join(FORMATS)}, {EXAMPLES}.")
    # The comma in 4,5GB is not a separator, so that the size is rejected and not read as 5GB.
    items = [item.strip() for item in re.findall(r"\s*\d+,\d[^,]*|[^,]+", rest) if item.strip()]
    shared = dict(parse_override(item, "--to") for item in items if "=" in item)
    if nested := [key for key in shared if "." in key]:
        raise InputError(
            f"--to {spec:.80}: a nested key needs --set, as in --set targets.NAME.{nested[0]:.40}="
            "VALUE. `quantkiln plan` prints each target's name."
        )
    goals = [{"size" if re.match(r"[\d.]", i) else "type": i} for i in items if "=" not in i]
    if not goals and shared.keys().isdisjoint(("type", "size", "max_kld")):
        for preset in FORMATS[name].default_sizes:
            yield {"format": name, "size": preset} | shared, preset
        goals = [{"type": default} for default in FORMATS[name].default_types]
    for goal in goals or [{}]:
        yield {"format": name} | goal | shared, None


def _target_name(keys: Keys) -> str:
    """Return a name such as gguf-q4_k_m or onnx-int4-provider-dml."""
    main_keys = ("format", "type", "size")
    words = [keys[key] for key in main_keys if key in keys]
    # kld_limit does not change the file, so a command that adds it means the same target.
    other_keys = sorted(keys.keys() - {*main_keys, "kld_limit"})
    words += [word for key in other_keys for word in (key, keys[key])]
    return re.sub(r"[^\w.]+", "-", "-".join(map(str, words)).lower())[:100].strip("-.")
