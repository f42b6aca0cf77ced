"""`quantkiln publish`, in order: check the build, lay it out, check access, upload, commit."""

import os
from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import click

from converters.checkpoint.licence import CARD, licence_names
from converters.errors import InputError
from converters.sizes import spelled
from pipelines.progress import say, table
from pipelines.publishing.card import model_card
from pipelines.publishing.eligible import check_targets, drop_private_files, read_build
from pipelines.publishing.layout import RECORD, Repository, repositories, size_of
from pipelines.publishing.terms import unmet, whole_terms
from pipelines.publishing.upload import upload
from pipelines.recipe.reading import checked
from pipelines.recipe.sections import Publish
from pipelines.report.advice import choices_by_engine
from pipelines.store.output import staging


def run_publish(
    build_dir: str | PathLike[str],
    only: Sequence[str],
    keys: Mapping[str, Any],
    replace: bool,
    dry_run: bool,
) -> dict[str, list[str]]:
    """Those `keys` that are set replace the recipe's `publish`. Returns each repository's files."""
    folder = Path(os.path.expanduser(build_dir))
    options = {key: value for key, value in keys.items() if value not in (None, False)}
    read_build(folder)  # a folder that is no build is not written to
    # Keeps builds out, and has room for the parts of a large file.
    with staging(folder) as room:
        manifest = read_build(folder)
        wanted = checked(Publish, dict(manifest.recipe.publish) | dict(options), "publish", {})
        if not wanted.repo:
            raise InputError("No repository is named. Give --repo OWNER/NAME.")
        for file in drop_private_files(manifest):
            say(f"{file} is left out, since that is not the name of a licence file.")
        names = check_targets(folder, manifest, only)
        terms = whole_terms(manifest.source)
        manifest = manifest.changed(source=manifest.source.changed(licence=terms))
        found = repositories(folder, manifest, names, wanted, room, replace)
        for choice in choices_by_engine(manifest.targets).values():
            for name in filter(names.__contains__, choice.outdone):
                better = choice.outdone[name]
                say(f"Warning: {name} is not worth taking, as {better} is no larger and as good.")
        if "license" not in terms:
            say("Warning: the model's README.md declares no licence, and the card says so.")
        for repository in found:
            for warning in unmet(repository.id, repository.duties, licence_names(repository.files)):
                say(f"Warning: {warning}")
        if dry_run:
            click.echo("\n\n".join(_preview(each, wanted.private) for each in found))
        else:
            found = upload(found, wanted.private)
        return {repository.id: list(repository.files) for repository in found}


def _preview(repository: Repository, private: bool) -> str:
    rows = [(f"  {path}", spelled(size_of(content))) for path, content in repository.files.items()]
    rows += [(f"  {CARD}", "below"), (f"  {RECORD}", "the manifest")]
    place = f"{repository.id}, which must be private," if private else repository.id
    return f"{place} would get:\n{table(rows, '<>')}\n\n{model_card(repository)}"
