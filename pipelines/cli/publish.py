"""`quantkiln publish`."""

from typing import Any

import click

from pipelines.cli.process import plain_errors


@click.command()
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
    from pipelines.publishing.command import run_publish

    run_publish(build_dir, only, keys, replace, dry_run)
