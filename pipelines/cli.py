"""The `quantkiln` command. Heavy imports wait inside the commands, so `--help` is instant."""

import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import click

from converters.errors import InputError
from pipelines.allocator import reuse_pages
from pipelines.scorecard import scorecard

FAILED, REFUSED = 1, 2

cache_option = click.option(
    "--cache",
    metavar="DIR",
    help="Where to keep intermediate results.  [default: ~/.cache/quantkiln]",
)


@contextmanager
def _plain_errors() -> Iterator[None]:
    try:
        yield
    except (InputError, OSError, MemoryError, RuntimeError) as error:
        # torch and OpenVINO report a lack of memory or disk as a RuntimeError.
        click.echo(f"Error: {str(error) or 'out of memory.'}", err=True)
        sys.exit(REFUSED if isinstance(error, InputError) else FAILED)


def _any_failed(targets: dict[str, Any]) -> bool:
    return any(record["passed"] is False for record in targets.values())


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="quantkiln")
def main() -> None:
    """Turn a Hugging Face model into GGUF, ONNX and OpenVINO files, each measured on its engine.

    Exit status: 0 done, 1 a target or a step failed, 2 the input was refused.
    """
    reuse_pages()


@main.command()
@click.argument("recipes", metavar="RECIPE...", nargs=-1, required=True)
@click.option("--output", metavar="DIR", help="Where to build.  [default: artifacts/<recipe>]")
@click.option("--source", metavar="ID_OR_DIR", help="Use this model in place of the recipe's.")
@click.option("--only", metavar="TARGET", multiple=True, help="Build just this target; repeatable.")
@click.option(
    "--set",
    "changes",
    metavar="KEY=VALUE",
    multiple=True,
    help="Change a key of the recipe, such as calibration.samples=32; repeatable.",
)
@click.option("--no-validate", is_flag=True, help="Do not run the artifacts on their engines.")
@click.option(
    "--device",
    type=click.Choice(["cpu", "cuda"], case_sensitive=False),
    default="cpu",
    show_default=True,
    help="Where statistics, sampling and calibrated rounding run.",
)
@cache_option
@_plain_errors()
def build(
    recipes: tuple[str, ...],
    output: str | None,
    source: str | None,
    only: tuple[str, ...],
    changes: tuple[str, ...],
    no_validate: bool,
    device: str,
    cache: str | None,
) -> None:
    """Build and validate the targets of each RECIPE, a path or a shipped recipe's name."""
    from pipelines.recipe_file import load_recipe, parse_override

    overrides = dict(map(parse_override, changes))
    loaded = dict(load_recipe(recipe, source, overrides) for recipe in recipes)
    if len(loaded) < len(recipes):
        raise InputError("Two of the recipes have one name, and so one folder. Build them apart.")
    from pipelines.builder import check_request, run_build

    def folder_of(name: str) -> str | Path:
        return output if output and len(loaded) == 1 else Path(output or "artifacts", name)

    for name, recipe in loaded.items():
        check_request(recipe, folder_of(name), only)
    failed = False
    for name, recipe in loaded.items():
        manifest = run_build(recipe, folder_of(name), only, not no_validate, cache, device)
        built = {
            key: record for key, record in manifest["targets"].items() if key in only or not only
        }
        click.echo(f"\n{name}, in {folder_of(name)}\n\n{scorecard(manifest['source'], built)}")
        failed |= _any_failed(built)
    sys.exit(FAILED if failed else 0)


@main.command()
@click.argument("artifacts", metavar="ARTIFACT...", nargs=-1, required=True)
@click.option("--source", metavar="ID_OR_DIR", required=True, help="The model they were made from.")
@click.option("--text", metavar="FILE", help="The text to score on.  [default: the built-in one]")
@click.option(
    "--chat-template",
    metavar="FILE_OR_NAME",
    help="As a recipe's source.chat_template.  [default: the one in their build's manifest]",
)
@click.option("--samples", type=int, help="How many windows to score.  [default: 16]")
@click.option("--context", type=int, help="Tokens in a window.  [default: 512]")
@click.option("--max-kld", type=float, help="Fail above this KLD.  [default: by the file's bits]")
@click.option(
    "--max-perplexity-ratio", type=float, help="Fail above this multiple of the source's."
)
@click.option(
    "--engine-precision",
    type=click.Choice(["default", "f32"]),
    help="f32 turns off OpenVINO's reduced precision.",
)
@click.option("--json", "as_json", is_flag=True, help="Print every figure and check as JSON.")
@cache_option
@_plain_errors()
def validate(
    artifacts: tuple[str, ...],
    source: str,
    chat_template: str | None,
    as_json: bool,
    cache: str | None,
    **keys: Any,
) -> None:
    """Score each ARTIFACT, a target's folder or a .gguf file made by any tool, on its engine."""
    from pipelines.recipe import Source, Validation
    from pipelines.recipe_file import checked, locate

    given = {key: value for key, value in keys.items() if value is not None}
    if "text" in given:
        given["text"] = os.path.expanduser(given["text"])
    wanted = checked(Validation, given, "validate", {})
    from pipelines.validation.command import run_validation

    results = run_validation(
        artifacts, Source(path=locate(source, Path()), chat_template=chat_template), wanted, cache
    )
    click.echo(
        json.dumps(results, indent=2)
        if as_json
        else scorecard(results["source"], results["targets"])
    )
    sys.exit(FAILED if _any_failed(results["targets"]) else 0)


@main.command()
def recipes() -> None:
    """List the shipped recipes."""
    from pipelines.recipe_file import load_recipe, shipped_recipes

    for name, path in shipped_recipes().items():
        _, recipe = load_recipe(path, None, {})
        targets = ", ".join(f"{t.format} {t.type or 'mixed'}" for t in recipe.targets.values())
        click.echo(f"{name:<16}{recipe.source.path:<38}{targets}")
