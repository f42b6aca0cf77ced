"""A target may be published only if it passed validation and its files have not changed since."""

import re
from collections.abc import Sequence
from pathlib import Path

from converters.errors import InputError, collect_errors
from pipelines.progress import step
from pipelines.store.hashes import file_hash
from pipelines.store.manifest import Manifest, Record

# Paths go into the model card's shell commands, so they may not hold special characters.
SAFE_PATH = r"(\w[\w .+-]*/)*\w[\w .+-]*"


def check_targets(folder: Path, manifest: Manifest, only: Sequence[str]) -> list[str]:
    """Return the names of the targets to publish, or raise an error that lists every problem."""
    # An interrupted build has no record of some of its recipe's targets.
    known = list(dict.fromkeys([*manifest.recipe.targets, *manifest.targets]))
    names = list(dict.fromkeys(only)) or known
    with collect_errors() as defer_error:
        for name in names:
            with defer_error():
                if name not in known:
                    raise InputError(f"There is no target {name}. Choose from: {', '.join(known)}.")
                _check_record(name, manifest.targets.get(name))
    with collect_errors() as defer_error, step("Checking the files' hashes", len(names)) as tick:
        for name in names:
            for file, sha256 in manifest.targets[name].files.items():
                with defer_error():
                    path = folder / name / file
                    if not path.is_file() or file_hash(path) != sha256:
                        raise InputError(f"{name}/{file} is missing, or has changed. Build again.")
            tick()
    return names


def has_safe_paths(record: Record) -> bool:
    paths = {str(record.path), *record.files} - {"."}
    if record.vision and record.vision.file not in record.files:
        return False
    return all(re.fullmatch(SAFE_PATH, path) for path in paths)


def _check_record(name: str, record: Record | None) -> None:
    or_skip = "or name the other targets with --only"
    if not record:
        raise InputError(f"{name} has not been built. Build it, {or_skip}.")
    if record.earlier_recipe:
        raise InputError(f"{name} was built before the recipe changed. Build it again, {or_skip}.")
    if record.calibration_overlaps:
        raise InputError(
            f"{name} was calibrated on the text that it was scored on, so its scores are too good. "
            f"Build it with another validation.text, {or_skip}."
        )
    lacks_scores = record.passed and None in (record.kld, record.perplexity, record.top1)
    if record.passed is None or lacks_scores:
        raise InputError(f"{name} was not validated. Build it without --no-validate, {or_skip}.")
    failures = [check.name for check in record.checks if not check.passed]
    if failures or not record.passed or not record.files:
        listed = f" ({', '.join(failures)})" if failures else ""
        raise InputError(f"{name} failed its checks{listed}. Build one that passes, {or_skip}.")
    if not has_safe_paths(record):
        raise InputError(f"The manifest lists a file of {name} that no build writes. Build again.")
