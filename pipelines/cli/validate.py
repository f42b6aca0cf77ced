"""`quantkiln validate`."""

import json
import sys
from typing import Any

import click

from pipelines.cli.options import cache_option
from pipelines.cli.process import FAILED, plain_errors


@click.command()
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
@click.option(
    "--task",
    "tasks",
    metavar="NAME_OR_FILE",
    multiple=True,
    help="Of lm-evaluation-harness; repeatable.",
)
@click.option("--task-samples", type=int, help="Questions from each task.  [default: all]")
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
    from pipelines.report.scorecard import scorecard
    from pipelines.validation.command import run_validation

    places = {"path": source, "adapter": adapter, "chat_template": chat_template}
    found = run_validation(artifacts, places, keys, cache)
    table = scorecard(found.source, found.targets)
    click.echo(json.dumps(found.plain(), indent=2) if as_json else table)
    sys.exit(0 if all(record.passed for record in found.targets.values()) else FAILED)
