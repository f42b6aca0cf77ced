"""Quantkiln from Python. `build` and `InputError` are its whole public surface."""

from collections.abc import Mapping, Sequence
from os import PathLike
from typing import Any

from converters.errors import InputError

__all__ = ["InputError", "build"]


def build(
    recipe: str | PathLike[str] | Mapping[str, Any],
    output: str | PathLike[str] | None = None,
    *,
    source: str | PathLike[str] | None = None,
    only: Sequence[str] = (),
    overrides: Mapping[str, Any] | None = None,
    validate: bool = True,
    cache: str | PathLike[str] | None = None,
    device: str = "auto",
    baseline: str | PathLike[str] | None = None,
    ray: str | None = None,
) -> dict[str, Any]:
    """Build a recipe and return its manifest, in which a target that failed has `passed: False`.

    `recipe` is a path, the name of a shipped recipe, or a recipe's content. `overrides` maps
    dotted keys, such as `calibration.samples`, to values. Raises `InputError` on refused input.
    """
    # Imported here so that importing this package, as `--help` does, costs nothing.
    from pipelines.recipe.reading import load_recipe

    name, loaded = load_recipe(recipe, source, overrides or {})
    from pipelines.planning.preflight import BuildRequest, preflight
    from pipelines.run import run_builds

    folder = output or f"artifacts/{name}"
    request = BuildRequest(loaded, folder, only, validate, cache, device, baseline, ray)
    return dict(run_builds({name: preflight(request)}, ray))[name].plain()
