"""This module defines `quantkiln publish`."""

from typing import Any

import click

import pipelines
from pipelines.cli.process import plain_errors


@click.command()
@click.argument("build_dir")
@click.option(
    "--repo",
    metavar="OWNER/NAME",
    help="The repository. {model}, {format} and {target} are filled in.  [default: the recipe's]",
)
@click.option("--only", metavar="TARGET", multiple=True, help="Only this target; repeatable.")
@click.option("--private", is_flag=True, help="Create private repositories; refuse a public one.")
@click.option("--split-size", metavar="SIZE", help="Split larger GGUF files.  [default: 48GB]")
@click.option("--replace", is_flag=True, help="Delete what Quantkiln published there before.")
@click.option("--dry-run", is_flag=True, help="Show the files and the model card; upload nothing.")
@plain_errors()
def publish(**options: Any) -> None:
    """Upload the targets in BUILD_DIR to the Hugging Face Hub.

    Each target must have passed validation, and its files must not have changed since.
    """
    pipelines.publish(**options)
