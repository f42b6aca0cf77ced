"""`quantkiln validate`."""

import json
import os
import sys
from pathlib import Path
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
    from pipelines.recipe.addresses import locate
    from pipelines.recipe.reading import checked
    from pipelines.recipe.sections import SourceSettings, Validation

    given = {key: value for key, value in keys.items() if value is not None}
    if "text" in given:
        given["text"] = os.path.expanduser(given["text"])
    wanted = checked(Validation, given, "validate", {})
    from pipelines.report.scorecard import scorecard
    from pipelines.validation.command import run_validation

    places = {"path": locate(source, Path()), "adapter": adapter and locate(adapter, Path())}
    model = checked(SourceSettings, places | {"chat_template": chat_template}, "validate", {})
    origin, perplexity, targets = run_validation(artifacts, model, wanted, cache)
    results = {
        "source": origin.plain() | {"perplexity": perplexity},
        "targets": {name: record.plain() for name, record in targets.items()},
    }
    click.echo(json.dumps(results, indent=2) if as_json else scorecard(perplexity, targets))
    sys.exit(0 if all(record.passed for record in targets.values()) else FAILED)
