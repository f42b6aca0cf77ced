"""From what the command or Python is given, to a plan for each recipe."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from converters.errors import InputError, gathering
from pipelines.planning.request import Place, Request
from pipelines.progress import say
from pipelines.recipe.addresses import locate
from pipelines.recipe.naming import file_stem, own_name
from pipelines.recipe.one_line import targets_of
from pipelines.recipe.reading import checked, load_recipe
from pipelines.recipe.sections import Recipe
from pipelines.store.output import earlier_manifest, held_targets

if TYPE_CHECKING:
    from pipelines.planning.plan import Plan

Given = Place | Mapping[str, Any]


def plans_of(recipes: Sequence[Given], request: Request) -> dict[str, "Plan"]:
    """All of them before any work, so that the last one's mistake does not wait for the first."""
    found, alone = {}, len(recipes) == 1
    request = replace(request, to=_listed(request.to), only=_listed(request.only))
    named = {} if request.name is None else {"source.name": request.name}
    overrides = {**request.overrides, **named}
    with gathering() as noting:
        for given in recipes:
            with noting():
                if request.to:
                    name, recipe = _one_line(given, request, overrides)
                else:
                    name, recipe = load_recipe(given, request.source, overrides)
                if name in found:
                    raise InputError(
                        f"Two recipes are called {name}, one folder. Build them apart."
                    )
                output = Path(
                    request.output or "artifacts", "" if request.output and alone else name
                )
                baseline = request.baseline and Path(request.baseline, "" if alone else name)
                own = replace(request, output=output, baseline=baseline)
                if request.to:
                    own = replace(own, only=request.only or list(recipe.targets))
                    recipe = _continued(recipe, Path(os.path.expanduser(output)))
                # Imported late, so that a mistake in a recipe is refused at once.
                from pipelines.planning.preflight import preflight

                plan = preflight(recipe, own)
                found[name] = replace(plan, recipe_file=f"{name}.yaml") if request.to else plan
    return found


def _listed(words: Sequence[str]) -> Sequence[str]:
    return [words] if isinstance(words, str) else words


def _one_line(given: Given, request: Request, overrides: Mapping[str, Any]) -> tuple[str, Recipe]:
    if request.source or isinstance(given, Mapping) or Path(given).suffix in (".yaml", ".yml"):
        raise InputError(
            "--to takes a model in place of a recipe: quantkiln build SOURCE --to gguf."
        )
    keys = {"source": {"path": locate(os.fspath(given), Path())}, "targets": targets_of(request.to)}
    _, recipe = load_recipe(keys, None, overrides, origin="--to")
    source = recipe.source
    address = source.adapter or source.path
    return file_stem(source.name or own_name(address) or Path(address).name), recipe


def _continued(line: Recipe, output: Path) -> Recipe:
    """Add a line to its folder's recipe, whose settings hold unless the line sets them."""
    earlier = earlier_manifest(output)
    if not earlier:
        return line
    source = earlier.recipe.source
    names_adapter = line.source.path == source.adapter and not line.source.revision
    same_address = names_adapter or line.source.path == source.path
    # A model at another address is either the same one, moved, or is refused by `preflight`.
    if not same_address and not held_targets(output, earlier):
        return line

    values = line.model_dump(mode="json", exclude_unset=True)
    before = earlier.recipe.model_dump(mode="json", exclude_defaults=True, exclude={"targets"})
    if names_adapter:
        values["source"] = {"adapter": source.adapter} | values["source"] | {"path": source.path}
    else:
        before["source"].pop("adapter", None)  # the base alone is another model
    if not same_address:
        before["source"].pop("revision", None)
    kept = []
    if (method := before.pop("method", None)) and "method" not in values:
        values["method"] = method
        kept.append("method")
    for section, keys in before.items():
        own = values.get(section, {})
        values[section] = keys | own
        kept += [f"{section}.{key}" for key in keys if key not in own]
    if kept:
        say(f"From the recipe of {output}, this line keeps {', '.join(kept)}. --set changes them.")
    recipe = checked(Recipe, values, "--to", {})
    built = {
        name: earlier.recipe.targets.get(name, record.settings)
        for name, record in earlier.targets.items()
        if record.files
    }
    return recipe.model_copy(update={"targets": built | recipe.targets})
