"""From what the command or Python is given, to a plan for each recipe."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from converters.errors import InputError, gathering
from pipelines.planning.later_line import continued
from pipelines.planning.request import Place, Request
from pipelines.recipe.addresses import locate
from pipelines.recipe.naming import file_stem, own_name
from pipelines.recipe.one_line import targets_of
from pipelines.recipe.reading import load_recipe
from pipelines.recipe.sections import Recipe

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
                    recipe = continued(recipe, Path(os.path.expanduser(output)))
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
