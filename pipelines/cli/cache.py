"""`quantkiln cache`."""

import click

from converters.errors import InputError
from converters.sizes import parse_bytes, spelled
from pipelines.cli.options import cache_option
from pipelines.cli.process import plain_errors
from pipelines.progress import table


@click.command("cache")
@click.option("--prune", is_flag=True, help="Delete all entries that no build is computing.")
@click.option("--keep", metavar="SIZE", help="Prune, but keep this much of the latest, as 20GB.")
@cache_option
@plain_errors()
def show_cache(prune: bool, keep: str | None, cache: str | None) -> None:
    """Show what the cache holds, or prune it."""
    from pipelines.store import cache as stored

    try:
        most = 0 if keep is None else parse_bytes(keep)
    except ValueError as error:
        raise InputError(f"--keep: {error}.") from None
    root = stored.cache_folder(cache)
    if prune or keep:
        stored.prune(root, most)
    entries, rows = stored.entries(root), [("kind", "entries", "size", "")]
    for kind, about in (stored.KINDS | {"total": str(root)}).items():
        sizes = [entry.size for entry in entries if kind in (entry.folder.parent.name, "total")]
        rows.append((kind, str(len(sizes)), spelled(sum(sizes)), about))
    click.echo(table(rows, "<>><"))
