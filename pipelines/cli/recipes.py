"""This module defines `quantkiln init`, `quantkiln recipes` and `quantkiln schema`."""

import json
from pathlib import Path

import click

from pipelines.cli.process import plain_errors
from pipelines.progress import say


@click.command()
@click.argument("source")
@click.option("--output", metavar="FILE", help="The recipe's file.  [default: <model>.yaml]")
@plain_errors()
def init(source: str, output: str | None) -> None:
    """Write a commented recipe for SOURCE.

    SOURCE is the Hub id or the folder of a model or a LoRA adapter.
    """
    from pipelines.planning.starter import write_starter
    from pipelines.recipe.addresses import resolve_address
    from pipelines.recipe.reading import parse_section
    from pipelines.recipe.sections import SourceSettings

    settings = parse_section(SourceSettings, {"path": resolve_address(source, Path())}, "init", {})
    path = write_starter(settings, output)
    click.echo(path.read_bytes(), nl=False)
    say(f"Wrote {path}. Edit it, then give it to `quantkiln plan` and `quantkiln build`.")


@click.command()
def recipes() -> None:
    """List the recipes that come with Quantkiln."""
    from pipelines.recipe.reading import load_recipe, shipped_recipes

    for name, path in shipped_recipes().items():
        _, recipe = load_recipe(path, None, {})
        targets = ", ".join(f"{t.format} {t.type or 'mixed'}" for t in recipe.targets.values())
        click.echo(f"{name:<17}{recipe.source.path:<38}{targets}")


@click.command()
def schema() -> None:
    """Print the JSON Schema of recipes, for editors."""
    from pipelines.recipe.json_schema import recipe_schema

    click.echo(json.dumps(recipe_schema(), indent=2))
