"""This module defines `quantkiln validate`."""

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
    help="The source's chat template.  [default: the one in their build's manifest]",
)
@click.option("--samples", type=int, help="The number of sequences to score.  [default: 16]")
@click.option("--context", type=int, help="The tokens in each sequence.  [default: 512]")
@click.option("--max-kld", type=float, help="Fail above this KLD.  [default: set by the bit width]")
@click.option("--max-perplexity-ratio", type=float, help="Fail above this ratio to the source's.")
@click.option(
    "--engine-precision",
    type=click.Choice(["default", "f32"]),
    help="f32 turns off OpenVINO's reduced precision.",
)
@click.option(
    "--task", "tasks", metavar="NAME_OR_FILE", multiple=True, help="An lm-eval task; repeatable."
)
@click.option("--task-samples", type=int, help="The questions to use per task.  [default: all]")
@click.option("--json", "as_json", is_flag=True, help="Print every score and check as JSON.")
@cache_option
@plain_errors()
def validate(artifacts: tuple[str, ...], as_json: bool, cache: str | None, **options: Any) -> None:
    """Run each ARTIFACT on its engine, and compare it with its source model.

    An ARTIFACT is a target's folder or a .gguf file, and any tool may have made it.
    """
    from pipelines.report.scorecard import scorecard
    from pipelines.validation.command import run_validation

    source = {key: options.pop(key) for key in ("adapter", "chat_template")}
    source["path"] = options.pop("source")
    results = run_validation(artifacts, source, options, cache)
    table = scorecard(results.source, results.targets)
    click.echo(json.dumps(results.plain(), indent=2) if as_json else table)
    sys.exit(0 if all(record.passed for record in results.targets.values()) else FAILED)
