"""Adding a `--to` line to the recipe of its folder, whose settings hold unless it sets them."""

from pathlib import Path
from typing import Any

from converters.target import Target
from pipelines.progress import say
from pipelines.recipe.reading import checked, load_recipe
from pipelines.recipe.sections import Recipe
from pipelines.store.manifest import MANIFEST, Manifest
from pipelines.store.output import earlier_manifest, held_targets, left_recipe

Keys = dict[str, Any]


def continued(line: Recipe, output: Path) -> Recipe:
    """Return the line's recipe with the folder's settings, and with the targets built there."""
    manifest = earlier_manifest(output)
    earlier = _folders_recipe(output, manifest)
    if not earlier:
        return line
    source, values = earlier.source, line.model_dump(mode="json", exclude_unset=True)
    names_adapter = line.source.path == source.adapter and not line.source.revision
    same_address = names_adapter or line.source.path == source.path
    # A model at another address is either the same one, moved, or is refused by `preflight`.
    if not same_address and not (manifest and held_targets(output, manifest)):
        return line

    before = earlier.model_dump(mode="json", exclude_defaults=True, exclude={"targets"})
    if names_adapter:
        values["source"] = {"adapter": source.adapter} | values["source"] | {"path": source.path}
    else:
        before["source"].pop("adapter", None)  # the base alone is another model
    if not same_address:
        before["source"].pop("revision", None)
    before["targets"] = {
        name: _own_keys(old, earlier.method)
        for name, new in line.targets.items()
        if (old := earlier.targets.get(name)) and _goal(old) == _goal(new)
    }
    if kept := _fill(values, before):
        say(f"From the recipe of {output}, this line keeps {', '.join(kept)}. --set changes them.")
    recipe = checked(Recipe, values, "--to", {})
    records = manifest.targets if manifest else {}
    built = {name: earlier.targets.get(name, r.settings) for name, r in records.items() if r.files}
    return recipe.model_copy(update={"targets": built | recipe.targets})


def _folders_recipe(output: Path, manifest: Manifest | None) -> Recipe | None:
    """The recipe file is later than the manifest if it was edited, or its build was stopped."""
    stored, path = manifest.recipe if manifest else None, left_recipe(output)
    if not path:
        return stored
    if (built := output / MANIFEST).exists() and path.stat().st_mtime < built.stat().st_mtime:
        return stored
    _, recipe = load_recipe(path, None, {})
    if stored and stored.publish.private:  # copying a folder may reorder its files' times
        return recipe.as_private()
    return recipe


def _goal(target: Target) -> tuple[object, ...]:
    return target.format, target.type, target.size, target.max_kld


def _own_keys(target: Target, shared_method: str | None) -> Keys:
    keys = target.model_dump(mode="json", exclude_defaults=True)
    return keys | {"method": target.method} if shared_method else keys


def _fill(values: Keys, earlier: Keys, start: str = "") -> list[str]:
    """Add the keys that `values` lacks, and return their dotted names."""
    added = []
    for key, value in earlier.items():
        if isinstance(value, dict) and key != "tensors":  # the order of pins matters
            added += _fill(values.setdefault(key, {}), value, f"{start}{key}.")
        elif key not in values:
            values[key] = value
            added.append(start + key)
    return added
