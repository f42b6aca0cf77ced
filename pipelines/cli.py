"""The `quantkiln` command. Heavy imports wait inside the commands, so `--help` is instant."""

import json
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO

import click

from converters.errors import InputError, gathering
from pipelines.allocator import reuse_pages
from pipelines.options import with_options
from pipelines.process import FAILED, plain_errors, use_utf8
from pipelines.progress import say, table
from pipelines.report.scorecard import as_markdown, markdown_scorecard, scorecard
from pipelines.sizes import parse_bytes, spelled
from pipelines.talk.commands import chat, serve

if TYPE_CHECKING:
    from pipelines.preflight import Checked, Request

cache_option = click.option(
    "--cache",
    metavar="DIR",
    help="Where to keep intermediate results.  [default: ~/.cache/quantkiln]",
)
BUILD_OPTIONS = (
    click.argument("recipes", metavar="RECIPE...", nargs=-1, required=True),
    click.option("--output", metavar="DIR", help="Where to build.  [default: artifacts/<recipe>]"),
    click.option("--source", metavar="ID_OR_DIR", help="Use this model in place of the recipe's."),
    click.option("--only", metavar="TARGET", multiple=True, help="Just this target; repeatable."),
    click.option(
        "--set",
        "changes",
        metavar="KEY=VALUE",
        multiple=True,
        help="Change a key of the recipe, such as calibration.samples=32; repeatable.",
    ),
    click.option("--no-validate", is_flag=True, help="Do not run the artifacts on their engines."),
    click.option(
        "--device",
        type=click.Choice(["cpu", "cuda"], case_sensitive=False),
        default="cpu",
        show_default=True,
        help="Where statistics, sampling and calibrated rounding run.",
    ),
    cache_option,
    click.option(
        "--baseline",
        metavar="MANIFEST",
        help="Fail a target whose KLD exceeds this earlier manifest's by more than its error.",
    ),
    click.option("--ray", metavar="ADDRESS", help="Build on this Ray cluster."),
)


def _checked_recipes(
    recipes: tuple[str, ...],
    output: str | None,
    source: str | None,
    only: tuple[str, ...],
    changes: tuple[str, ...],
    no_validate: bool,
    device: str,
    cache: str | None,
    baseline: str | None,
    ray: str | None,
) -> dict[str, tuple["Request", "Checked"]]:
    """All of them before any work, so that the last one's mistake does not wait for the first."""
    from pipelines.recipe_file import load_recipe, parse_override

    overrides, found = dict(map(parse_override, changes)), {}
    with gathering() as noting:
        for given in recipes:
            with noting():
                name, recipe = load_recipe(given, source, overrides)
                if name in found:
                    raise InputError(
                        f"Two recipes are called {name}, one folder. Build them apart."
                    )
                from pipelines.preflight import Request, preflight

                alone = output and len(recipes) == 1
                folder = Path(output or "artifacts", "" if alone else name)
                earlier = baseline and Path(baseline, "" if len(recipes) == 1 else name)
                how = (not no_validate, cache, device, earlier, ray)
                request = Request(recipe, folder, only, *how)
                found[name] = request, preflight(request)
    return found


def _any_failed(targets: dict[str, Any]) -> bool:
    return any(record["passed"] is False for record in targets.values())


def main() -> None:
    use_utf8()
    reuse_pages()
    commands(prog_name="quantkiln")


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="quantkiln")
def commands() -> None:
    """Turn a Hugging Face model into measured GGUF, ONNX, OpenVINO and PowerInfer files.

    Exit status: 0 done, 1 a target or a step failed, 2 the input was refused, 130 interrupted.
    """


commands.add_command(chat)
commands.add_command(serve)


@commands.command()
@click.argument("source")
@click.option("--output", metavar="FILE", help="Where to write it.  [default: <model>.yaml]")
@plain_errors()
def init(source: str, output: str | None) -> None:
    """Write a commented recipe for SOURCE, the Hub id or folder of a model or LoRA adapter."""
    from pipelines.addresses import locate
    from pipelines.recipe import Source
    from pipelines.recipe_file import checked
    from pipelines.starter import write_starter

    path = write_starter(checked(Source, {"path": locate(source, Path())}, "init", {}), output)
    click.echo(path.read_bytes(), nl=False)
    say(f"Wrote {path}. Edit it, then give it to `quantkiln plan` and `quantkiln build`.")


@commands.command()
@with_options(BUILD_OPTIONS)
@click.option("--json", "as_json", is_flag=True, help="Print each plan as JSON, on one line.")
@plain_errors()
def plan(as_json: bool, **options: Any) -> None:
    """Check each RECIPE, and show what it would make and take. Downloads no weights."""
    found = _checked_recipes(**options)
    from pipelines.plan import plan_text, planned

    plans = [planned(checked) for _, checked in found.values()]
    click.echo("\n".join(map(json.dumps, plans)) if as_json else "\n\n".join(map(plan_text, plans)))


@commands.command()
@with_options(BUILD_OPTIONS)
@click.option(
    "--summary",
    metavar="FILE",
    type=click.File("a", encoding="utf-8", lazy=False),
    help="Append the scorecard to this file, as Markdown.",
)
@plain_errors()
def build(summary: TextIO | None, **options: Any) -> None:
    """Build and validate the targets of each RECIPE, a path or a shipped recipe's name."""
    found, failed = _checked_recipes(**options), False
    from pipelines.builder import run_builds
    from pipelines.report.privacy import without_paths

    for name, manifest in run_builds(found):
        (request, checked), source = found[name], manifest["source"]
        built = {job.name: manifest["targets"][job.name] for job in checked.jobs}
        click.echo(f"\n{name}, in {request.output}\n\n{scorecard(source, built)}")
        if summary:
            public = without_paths(manifest | {"targets": built})["targets"]
            print(f"## {as_markdown(name)}\n\n{markdown_scorecard(source, public)}\n", file=summary)
        failed |= _any_failed(built)
    sys.exit(FAILED if failed else 0)


@commands.command()
@click.argument("artifacts", metavar="ARTIFACT...", nargs=-1, required=True)
@click.option("--source", metavar="ID_OR_DIR", required=True, help="The model they were made from.")
@click.option("--adapter", metavar="ID_OR_DIR", help="The LoRA adapter that was merged into it.")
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
@plain_errors()
def validate(
    artifacts: tuple[str, ...],
    source: str,
    adapter: str | None,
    chat_template: str | None,
    as_json: bool,
    cache: str | None,
    **keys: Any,
) -> None:
    """Score each ARTIFACT, a target's folder or a .gguf file made by any tool, on its engine."""
    from pipelines.addresses import locate
    from pipelines.recipe import Source, Validation
    from pipelines.recipe_file import checked

    given = {key: value for key, value in keys.items() if value is not None}
    if "text" in given:
        given["text"] = os.path.expanduser(given["text"])
    wanted = checked(Validation, given, "validate", {})
    from pipelines.validation.command import run_validation

    places = {"path": locate(source, Path()), "adapter": adapter and locate(adapter, Path())}
    model = checked(Source, places | {"chat_template": chat_template}, "validate", {})
    results = run_validation(artifacts, model, wanted, cache)
    click.echo(
        json.dumps(results, indent=2)
        if as_json
        else scorecard(results["source"], results["targets"])
    )
    sys.exit(FAILED if _any_failed(results["targets"]) else 0)


@commands.command()
@click.argument("build_dir")
@click.option(
    "--repo",
    metavar="OWNER/NAME",
    help="It may have {model}, {format} and {target} in it.  [default: the recipe's]",
)
@click.option("--only", metavar="TARGET", multiple=True, help="Just this target; repeatable.")
@click.option("--private", is_flag=True, help="Make a new repository private; refuse a public one.")
@click.option("--split-size", metavar="SIZE", help="Cut larger GGUF files.  [default: 48GB]")
@click.option("--replace", is_flag=True, help="Delete other targets or models of ours there.")
@click.option("--dry-run", is_flag=True, help="Show the files and the card, with no network.")
@plain_errors()
def publish(
    build_dir: str, only: tuple[str, ...], replace: bool, dry_run: bool, **keys: Any
) -> None:
    """Put the targets of BUILD_DIR on the Hugging Face Hub, if they passed and are unchanged."""
    from pipelines.publish.command import run_publish

    given = {key: value for key, value in keys.items() if value not in (None, False)}
    run_publish(Path(os.path.expanduser(build_dir)), only, given, replace, dry_run, click.echo)


@commands.command()
def recipes() -> None:
    """List the shipped recipes."""
    from pipelines.recipe_file import load_recipe, shipped_recipes

    for name, path in shipped_recipes().items():
        _, recipe = load_recipe(path, None, {})
        targets = ", ".join(f"{t.format} {t.type or 'mixed'}" for t in recipe.targets.values())
        click.echo(f"{name:<16}{recipe.source.path:<38}{targets}")


@commands.command()
def schema() -> None:
    """Print the JSON Schema of recipes, for editors."""
    from pipelines.json_schema import recipe_schema

    click.echo(json.dumps(recipe_schema(), indent=2))


@commands.command("cache")
@click.option("--prune", is_flag=True, help="Delete all entries that no build is computing.")
@click.option("--keep", metavar="SIZE", help="Prune, but keep this much of the latest, as 20GB.")
@cache_option
@plain_errors()
def show_cache(prune: bool, keep: str | None, cache: str | None) -> None:
    """Show what the cache holds, or prune it."""
    from pipelines import cache as stored

    try:
        most = 0 if keep is None else parse_bytes(keep)
    except ValueError as error:
        raise InputError(f"--keep: {error}.") from None
    root = stored.cache_folder(cache)
    if prune or keep:
        stored.prune(root, most)
    entries, rows = stored.entries(root), [("kind", "entries", "size", "")]
    for kind, about in (stored.KINDS | {"total": str(root)}).items():
        sizes = [entry.size for entry in entries if kind in (entry.folder.parent.name, "total")]
        rows.append((kind, str(len(sizes)), spelled(sum(sizes)), about))
    click.echo(table(rows, "<>><"))
