"""`quantkiln plan` and `quantkiln build`."""

import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager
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
@click.option("--json", "as_json", is_flag=True, help="Print each outcome as JSON, on one line.")
@plain_errors()
def build(summary: TextIO | None, as_json: bool, **options: Any) -> None:
    """Build and validate the targets of each RECIPE, a path or a shipped recipe's name.

    With --to, each argument is a model: quantkiln build OWNER/NAME --to gguf:Q4_K_M --to onnx
    """
    with _errors_in(summary):
        plans, failed = planned_recipes(**options), False
        from pipelines.report.outcome import outcome_json, outcome_markdown, outcome_text
        from pipelines.run import run_builds

        for name, manifest in run_builds(plans, options["ray"]):
            plan = plans[name]
            records = {job.name: manifest.targets[job.name] for job in plan.jobs}
            built = manifest.changed(targets=records)
            outcome = (name, plan.output, built, plan.baseline)
            click.echo(json.dumps(outcome_json(*outcome)) if as_json else outcome_text(*outcome))
            if summary:
                print(outcome_markdown(name, built, plan.baseline), file=summary, flush=True)
            failed |= any(record.passed is False for record in records.values())
    sys.exit(FAILED if failed else 0)


@contextmanager
def _errors_in(summary: TextIO | None) -> Iterator[None]:
    """Say in the summary why a build ended before it had a scorecard."""
    try:
        yield
    except Exception as error:
        if summary:
            from pipelines.report.outcome import failure_markdown

            print(failure_markdown(error), file=summary)
        raise


def planned_recipes(
    recipes: tuple[str, ...], changes: tuple[str, ...], no_validate: bool, **options: Any
) -> dict[str, "Plan"]:
    from pipelines.planning.recipes import plans_of
    from pipelines.planning.request import Request
    from pipelines.recipe.reading import parse_override

    overrides = dict(map(parse_override, changes))
    return plans_of(recipes, Request(**options, overrides=overrides, validate=not no_validate))
