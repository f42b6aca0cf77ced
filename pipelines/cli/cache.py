"""This module defines `quantkiln cache`."""

import click

from converters.errors import InputError
from converters.sizes import format_size, parse_bytes
from pipelines.cli.options import cache_option
from pipelines.cli.process import plain_errors
from pipelines.progress import table


@click.command("cache")
@click.option("--prune", is_flag=True, help="Delete every entry that no running build is using.")
@click.option(
    "--keep", metavar="SIZE", help="Prune the oldest entries down to a size, such as 2GB."
)
@cache_option
@plain_errors()
def show_cache(prune: bool, keep: str | None, cache: str | None) -> None:
    """Show what the cache holds, or prune it."""
    from pipelines.store import cache as store

    try:
        max_bytes = 0 if keep is None else parse_bytes(keep)
    except ValueError as error:
        raise InputError(f"--keep: {error}.") from None
    root = store.cache_folder(cache)
    if prune or keep:
        store.prune(root, max_bytes)
    entries = store.entries(root)
    rows = [("kind", "entries", "size", "")]
    for kind, description in (store.KINDS | {"total": str(root)}).items():
        sizes = [entry.size for entry in entries if kind in (entry.folder.parent.name, "total")]
        rows.append((kind, str(len(sizes)), format_size(sum(sizes)), description))
    click.echo(table(rows, "<>><"))
