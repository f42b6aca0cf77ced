"""This module merges a `--to` command into the recipe that its output folder already has.

The folder's settings hold unless the command sets them.
"""

from pathlib import Path
from typing import Any

from converters.target import Target
from pipelines.progress import say
from pipelines.recipe.reading import load_recipe, parse_section
from pipelines.recipe.sections import Recipe
from pipelines.store.manifest import MANIFEST, Manifest
from pipelines.store.output import earlier_manifest, find_saved_recipe, present_targets

Keys = dict[str, Any]


def merge_with_folder(given: Recipe, output: Path) -> Recipe:
    """Return the command's recipe, with the folder's settings and the targets built there."""
    manifest = earlier_manifest(output)
    earlier = _folder_recipe(output, manifest)
    if not earlier:
        return given
    source, values = earlier.source, given.model_dump(mode="json", exclude_unset=True)
    names_adapter = given.source.path == source.adapter and not given.source.revision
    same_address = names_adapter or given.source.path == source.path
    # A model at another address is either the same one, moved, or is refused by `preflight`.
    if not same_address and not (manifest and present_targets(output, manifest)):
        return given

    before = earlier.model_dump(mode="json", exclude_defaults=True, exclude={"targets"})
    if names_adapter:
        values["source"] = {"adapter": source.adapter} | values["source"] | {"path": source.path}
    else:
        before["source"].pop("adapter", None)  # the base alone is another model
    if not same_address:
        before["source"].pop("revision", None)
    before["targets"] = {
        name: _explicit_keys(old, earlier.method)
        for name, new in given.targets.items()
        if (old := earlier.targets.get(name)) and _goal(old) == _goal(new)
    }
    if kept := _add_missing(values, before):
        say(f"From the recipe of {output}, this line keeps {', '.join(kept)}. --set changes them.")
    recipe = parse_section(Recipe, values, "--to", {})
    records = manifest.targets if manifest else {}
    built = {name: earlier.targets.get(name, r.settings) for name, r in records.items() if r.files}
    return recipe.model_copy(update={"targets": built | recipe.targets})


def _folder_recipe(output: Path, manifest: Manifest | None) -> Recipe | None:
    """Return the recipe of the manifest or of the saved recipe file, whichever is newer.

    The file is the newer if it was edited, or if its build was stopped.
    """
    stored = manifest.recipe if manifest else None
    path = find_saved_recipe(output)
    if not path:
        return stored
    if (built := output / MANIFEST).exists() and path.stat().st_mtime < built.stat().st_mtime:
        return stored
    _, recipe = load_recipe(path, None, {})
    if stored and stored.publish.private:  # copying a folder may reorder its files' times
        return recipe.as_private()
    return recipe


def _goal(target: Target) -> tuple[object, ...]:
    """Return what the target asks for. A preset and the mix of its size count as one target."""
    return target.format, target.named_type or target.size, target.max_kld


def _explicit_keys(target: Target, shared_method: str | None) -> Keys:
    """Return the keys that the target sets beside its goal. Its method overrides a shared one."""
    keys = target.model_dump(mode="json", exclude_defaults=True, exclude={"type", "size"})
    return keys | {"method": target.method} if shared_method else keys


def _add_missing(values: Keys, earlier: Keys, prefix: str = "") -> list[str]:
    """Add the keys that `values` lacks, and return their dotted names."""
    added = []
    for key, value in earlier.items():
        if isinstance(value, dict) and key != "tensors":  # the order of pins matters
            added += _add_missing(values.setdefault(key, {}), value, f"{prefix}{key}.")
        elif key not in values:
            values[key] = value
            added.append(prefix + key)
    return added
