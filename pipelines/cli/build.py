"""`quantkiln plan` and `quantkiln build`."""

import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO

import click

from converters.errors import InputError, gathering
from pipelines.cli.options import BUILD_OPTIONS, with_options
from pipelines.cli.process import FAILED, plain_errors

if TYPE_CHECKING:
    from pipelines.planning.plan import Plan


@click.command()
@with_options(BUILD_OPTIONS)
@click.option("--json", "as_json", is_flag=True, help="Print each plan as JSON, on one line.")
@plain_errors()
def plan(as_json: bool, **options: Any) -> None:
    """Check each RECIPE, and show what it would make and take. Downloads no weights."""
    plans = planned_recipes(**options, only_planned=True).values()
    from pipelines.planning.summary import plan_json, plan_text

    lines = (json.dumps(plan_json(each)) for each in plans)
    click.echo("\n".join(lines) if as_json else "\n\n".join(map(plan_text, plans)))


@click.command()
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
    plans, failed = planned_recipes(**options), False
    from pipelines.report.privacy import without_paths
    from pipelines.report.scorecard import as_markdown, markdown_scorecard, scorecard
    from pipelines.run import run_builds

    for name, manifest in run_builds(plans, options["ray"]):
        built = {job.name: manifest.targets[job.name] for job in plans[name].jobs}
        perplexity = manifest.source.perplexity
        click.echo(f"\n{name}, in {plans[name].output}\n\n{scorecard(perplexity, built)}")
        if summary:
            public = without_paths(manifest.changed(targets=built)).targets
            card = markdown_scorecard(perplexity, public)
            print(f"## {as_markdown(name)}\n\n{card}\n", file=summary)
        failed |= any(record.passed is False for record in built.values())
    sys.exit(FAILED if failed else 0)


def planned_recipes(
    recipes: tuple[str, ...],
    output: str | None,
    source: str | None,
    changes: tuple[str, ...],
    no_validate: bool,
    baseline: str | None,
    **request_fields: Any,
) -> dict[str, "Plan"]:
    """All of them before any work, so that the last one's mistake does not wait for the first."""
    from pipelines.recipe.reading import load_recipe, parse_override

    overrides, found = dict(map(parse_override, changes)), {}
    with gathering() as noting:
        for given in recipes:
            with noting():
                name, recipe = load_recipe(given, source, overrides)
                if name in found:
                    raise InputError(
                        f"Two recipes are called {name}, one folder. Build them apart."
                    )
                from pipelines.planning.preflight import BuildRequest, preflight

                alone = output and len(recipes) == 1
                folder = Path(output or "artifacts", "" if alone else name)
                earlier = baseline and Path(baseline, "" if len(recipes) == 1 else name)
                request = BuildRequest(
                    recipe, folder, validate=not no_validate, baseline=earlier, **request_fields
                )
                found[name] = preflight(request)
    return found
