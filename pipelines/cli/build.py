"""`quantkiln plan` and `quantkiln build`."""

import json
import sys
from typing import TYPE_CHECKING, Any, TextIO

import click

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
    """Build and validate the targets of each RECIPE, a path or a shipped recipe's name.

    With --to, each argument is a model: quantkiln build OWNER/NAME --to gguf:Q4_K_M --to onnx
    """
    plans, failed = planned_recipes(**options), False
    from pipelines.report.privacy import without_paths
    from pipelines.report.scorecard import as_markdown, markdown_scorecard, scorecard
    from pipelines.run import run_builds

    for name, manifest in run_builds(plans, options["ray"]):
        built = {job.name: manifest.targets[job.name] for job in plans[name].jobs}
        click.echo(f"\n{name}, in {plans[name].output}\n\n{scorecard(manifest.source, built)}")
        if summary:
            public = without_paths(manifest.changed(targets=built))
            card = markdown_scorecard(public.source, public.targets)
            print(f"## {as_markdown(name)}\n\n{card}\n", file=summary)
        failed |= any(record.passed is False for record in built.values())
    sys.exit(FAILED if failed else 0)


def planned_recipes(
    recipes: tuple[str, ...], changes: tuple[str, ...], no_validate: bool, **options: Any
) -> dict[str, "Plan"]:
    from pipelines.planning.recipes import plans_of
    from pipelines.planning.request import Request
    from pipelines.recipe.reading import parse_override

    overrides = dict(map(parse_override, changes))
    return plans_of(recipes, Request(**options, overrides=overrides, validate=not no_validate))
