"""This module defines `quantkiln plan` and `quantkiln build`."""

import json
import sys
from collections.abc import Iterable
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
    """Check each RECIPE, and show what building it would take.

    This shows the files and the memory, disk and time that they need. It downloads no weights.
    """
    plans = _plan_recipes(**options, plan_only=True).values()
    from pipelines.planning.summary import plan_json, plan_text

    lines = map(json.dumps, map(plan_json, plans))
    click.echo("\n".join(lines) if as_json else "\n\n".join(map(plan_text, plans)))


@click.command()
@with_options(BUILD_OPTIONS)
@click.option(
    "--summary",
    metavar="FILE",
    type=click.File("a", encoding="utf-8", lazy=False),
    help="Append the scorecard to this file, as Markdown.",
)
@click.option("--json", "as_json", is_flag=True, help="Print each result as JSON, on one line.")
@plain_errors()
def build(summary: TextIO | None, as_json: bool, **options: Any) -> None:
    """Build and validate the targets of each RECIPE.

    A RECIPE is a YAML file, or a name that `quantkiln recipes` lists. With --to, give a model's
    Hub id or folder instead:

    \b
      quantkiln build OWNER/NAME --to gguf:Q4_K_M --to onnx
    """
    plans, failed = {}, False
    try:
        plans = _plan_recipes(**options)
        from pipelines.report.build_summary import summary_json, summary_markdown, summary_text
        from pipelines.run import run_builds

        for name, manifest in run_builds(plans, options["ray"]):
            records = {job.name: manifest.targets[job.name] for job in plans[name].jobs}
            built, baseline = manifest.changed(targets=records), plans[name].baseline
            result = (name, plans[name].output, built, baseline)
            click.echo(json.dumps(summary_json(*result)) if as_json else summary_text(*result))
            if summary:
                print(summary_markdown(name, built, baseline), file=summary, flush=True)
            failed |= any(record.passed is False for record in records.values())
    except Exception as error:
        if summary:
            _write_failure(summary, error, plans.values())
        raise
    sys.exit(FAILED if failed else 0)


def _write_failure(summary: TextIO, error: Exception, plans: Iterable["Plan"]) -> None:
    from pipelines.report.build_summary import failure_markdown
    from pipelines.report.privacy import local_paths

    paths: list[str] = []
    for plan in plans:
        paths += local_paths(plan.recipe.model_dump(mode="json"))
        paths += (str(folder) for folder in (plan.output, plan.model.cache) if folder.is_absolute())
    print(failure_markdown(error, paths), file=summary)


def _plan_recipes(
    recipes: tuple[str, ...], assignments: tuple[str, ...], no_validate: bool, **options: Any
) -> dict[str, "Plan"]:
    from pipelines.planning.recipes import plan_recipes
    from pipelines.planning.request import Request
    from pipelines.recipe.reading import parse_override

    overrides = dict(map(parse_override, assignments))
    return plan_recipes(recipes, Request(**options, overrides=overrides, validate=not no_validate))
