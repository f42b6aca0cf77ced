"""Which of a build's targets may be published: those that passed, and are still as they were."""

import re
from collections.abc import Sequence
from pathlib import Path

from converters.checkpoint.licence import licence_names
from converters.errors import InputError, gathering
from pipelines.progress import step
from pipelines.store.hashes import file_hash
from pipelines.store.manifest import MANIFEST, Manifest, Record, read_manifest

# They go into the card's commands.
PLAIN_PATH = r"(\w[\w .+-]*/)*\w[\w .+-]*"


def read_build(folder: Path) -> Manifest:
    path = folder / MANIFEST
    if not path.is_file():
        raise InputError(f"{folder} has no {MANIFEST}. Give a build's folder, as artifacts/RECIPE.")
    return read_manifest(path, "Build again")


def drop_private_files(manifest: Manifest) -> list[str]:
    """A stored build may list any file with such a word in its name as a licence. Returns those."""
    dropped = []
    for name, record in manifest.targets.items():
        files = record.files
        for file in sorted(files.keys() - licence_names(files)):
            if re.search("licen[cs]e|notice|use[_ -]policy|copying", file, re.IGNORECASE):
                del files[file]
                dropped.append(f"{name}/{file}")
    return dropped


def check_targets(folder: Path, manifest: Manifest, only: Sequence[str]) -> list[str]:
    """Returns the names of those to publish. A build that was stopped lacks some of its own."""
    records = manifest.targets
    known = list(dict.fromkeys([*manifest.recipe.targets, *records]))
    names = list(dict.fromkeys(only)) or known
    with gathering() as noting:
        for name in names:
            with noting():
                if name not in known:
                    raise InputError(f"There is no target {name}. Choose from: {', '.join(known)}.")
                _check_verdict(name, manifest)
    with gathering() as noting, step("Checking the files' hashes", len(names)) as tick:
        for name in names:
            for file, written in records[name].files.items():
                with noting():
                    path = folder / name / file
                    if not path.is_file() or file_hash(path) != written:
                        raise InputError(
                            f"{name}/{file} is missing, or no longer has the manifest's hash. "
                            "Build again."
                        )
            tick()
    return names


def has_plain_paths(record: Record) -> bool:
    paths = {str(record.path), *record.files} - {"."}
    return all(re.fullmatch(PLAIN_PATH, path) for path in paths)


def _check_verdict(name: str, manifest: Manifest) -> None:
    record, others = manifest.targets.get(name), "or name the other targets with --only"
    if not record:
        raise InputError(f"{name} has not been built. Build it, {others}.")
    if record.earlier_recipe:
        raise InputError(f"{name} was built before the recipe changed. Build it again, {others}.")
    if manifest.flatters(record):
        raise InputError(
            f"{name} was calibrated on the text that it was scored on, so its scores are too good. "
            f"Build it with another validation.text, {others}."
        )
    unscored = record.passed and None in (record.kld, record.perplexity, record.top1)
    if record.passed is None or unscored:
        raise InputError(f"{name} was not validated. Build it without --no-validate, {others}.")
    failures = [check.name for check in record.checks if not check.passed]
    if failures or not record.passed or not record.files:
        which = f" ({', '.join(failures)})" if failures else ""
        raise InputError(f"{name} failed its checks{which}. Build one that passes, {others}.")
    if not has_plain_paths(record):
        raise InputError(f"The manifest gives {name} a file that no build writes. Build again.")
