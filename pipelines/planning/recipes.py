"""This module loads the recipes that the command or the Python API is given, and plans each."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from converters.errors import InputError, collect_errors
from pipelines.planning.folder_settings import Keys, merge_with_folder
from pipelines.planning.request import Place, Request
from pipelines.recipe.addresses import resolve_address
from pipelines.recipe.naming import file_stem, infer_model_name
from pipelines.recipe.reading import load_recipe
from pipelines.recipe.sections import Recipe
from pipelines.recipe.target_specs import parse_targets, with_rtn_presets

if TYPE_CHECKING:
    from pipelines.planning.plan import Plan

RecipeArg = Place | Mapping[str, Any]


def plan_recipes(recipes: Sequence[RecipeArg], request: Request) -> dict[str, "Plan"]:
    """Plan every recipe before any is built, so that a mistake in the last is reported at once."""
    plans = {}
    single = len(recipes) == 1
    request = replace(request, to=_as_list(request.to), only=_as_list(request.only))
    named = {} if request.name is None else {"source.name": request.name}
    overrides = {**request.overrides, **named}
    with collect_errors() as defer_error:
        for given in recipes:
            with defer_error():
                if request.to:
                    name, recipe = _from_flags(given, request, overrides)
                else:
                    name, recipe = load_recipe(given, request.source, overrides)
                if name in plans:
                    raise InputError(f"Two recipes are called {name}. Build them separately.")
                subfolder = "" if single else name
                output = Path(request.output or "artifacts", subfolder if request.output else name)
                baseline = request.baseline and Path(request.baseline, subfolder)
                options = replace(request, output=output, baseline=baseline)
                if request.to:
                    options = replace(options, only=request.only or list(recipe.targets))
                    recipe = merge_with_folder(recipe, Path(os.path.expanduser(output)))
                    recipe = with_rtn_presets(recipe, request.to)
                # Imported late, so that a mistake in a recipe is refused at once.
                from pipelines.planning.preflight import preflight

                plan = preflight(recipe, options)
                plans[name] = replace(plan, recipe_file=f"{name}.yaml") if request.to else plan
    return plans


def _as_list(words: Sequence[str]) -> Sequence[str]:
    return [words] if isinstance(words, str) else words


def _from_flags(given: RecipeArg, request: Request, overrides: Keys) -> tuple[str, Recipe]:
    """Make a name and a recipe from a model and the `--to` flags."""
    if request.source or isinstance(given, Mapping) or Path(given).suffix in (".yaml", ".yml"):
        raise InputError("--to takes a model in place of a recipe, as in build SOURCE --to gguf.")
    keys = {
        "source": {"path": resolve_address(os.fspath(given), Path())},
        "targets": parse_targets(request.to),
    }
    _, recipe = load_recipe(keys, None, overrides, origin="--to")
    source = recipe.source
    address = source.adapter or source.path
    return file_stem(source.name or infer_model_name(address) or Path(address).name), recipe
