"""`quantkiln publish` checks a build, lays its files out in repositories, and uploads them."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import click

from converters.checkpoint.licence import README, licence_names
from converters.errors import InputError
from converters.sizes import format_size
from pipelines.progress import say, table
from pipelines.publishing.card import model_card
from pipelines.publishing.eligibility import check_targets
from pipelines.publishing.layout import HUB_MANIFEST, Repository, lay_out_repositories, size_of
from pipelines.publishing.migrations import migrate
from pipelines.publishing.obligations import licence_warnings
from pipelines.publishing.upload import upload
from pipelines.recipe.reading import parse_section
from pipelines.recipe.sections import Publish
from pipelines.report.ranking import rank_by_engine
from pipelines.store.manifest import MANIFEST, read_manifest
from pipelines.store.output import staging


def run_publish(
    build_dir: str | os.PathLike[str],
    only: Sequence[str],
    options: Mapping[str, Any],
    replace: bool,
    dry_run: bool,
) -> dict[str, list[str]]:
    """Publish a build, and return its files by repository id.

    The `options` that are set override the recipe's `publish` section.
    """
    folder = Path(os.path.expanduser(build_dir))
    overrides = {key: value for key, value in options.items() if value not in (None, False)}
    if not (folder / MANIFEST).is_file():
        raise InputError(f"{folder} has no {MANIFEST}. Give a build's folder, as artifacts/RECIPE.")
    read_manifest(folder / MANIFEST, "Build again")  # refuse a foreign folder before writing to it
    # The staging folder locks builds out, and holds the parts of a split file.
    with staging(folder) as staging_dir:
        manifest = migrate(read_manifest(folder / MANIFEST, "Build again"))
        settings = parse_section(Publish, dict(manifest.recipe.publish) | overrides, "publish", {})
        if not settings.repo:
            raise InputError("No repository is named. Give --repo OWNER/NAME.")
        names = check_targets(folder, manifest, only)
        repositories = lay_out_repositories(folder, manifest, names, settings, staging_dir, replace)
        for ranking in rank_by_engine(manifest.targets).values():
            for name, better in ranking.dominated.items():
                if name in names:
                    say(f"Warning: {name} is not recommended: {better} is no larger and as good.")
        if "license" not in manifest.source.licence:
            say("Warning: the source's README.md declares no licence, and the model card says so.")
        for repo in repositories:
            for warning in licence_warnings(repo.id, repo.obligations, licence_names(repo.files)):
                say(f"Warning: {warning}")
        if dry_run:
            click.echo("\n\n".join(_preview(repo, settings.private) for repo in repositories))
        else:
            repositories = upload(repositories, settings.private)
        return {repo.id: list(repo.files) for repo in repositories}


def _preview(repo: Repository, private: bool) -> str:
    rows = [(f"  {path}", format_size(size_of(content))) for path, content in repo.files.items()]
    rows += [(f"  {README}", "shown below"), (f"  {HUB_MANIFEST}", "the manifest")]
    subject = f"{repo.id}, which must be private," if private else repo.id
    return f"{subject} would get:\n{table(rows, '<>')}\n\n{model_card(repo)}"
