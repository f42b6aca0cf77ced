"""A build's folder: its manifest, and targets that appear under their names only when whole."""

import json
import shutil
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from converters.checkpoint.config import read_json
from converters.errors import InputError
from pipelines.progress import say

SCHEMA = 1
SECTIONS = {"source", "recipe", "targets"}
MANIFEST = "manifest.json"
STAGING = ".staging"
LOCK = ".lock"

Manifest = dict[str, Any]


def earlier_manifest(output: Path) -> Manifest:
    manifest = read_json(output / MANIFEST)
    if manifest and (manifest.get("schema") != SCHEMA or not manifest.keys() >= SECTIONS):
        raise InputError(
            f"{output / MANIFEST} is not a manifest of this version of Quantkiln. "
            "Choose another --output."
        )
    return manifest


def own_files(manifest: Manifest) -> dict[str, list[str]]:
    """For each target's folder, the files that earlier builds wrote there."""
    records = manifest.get("targets", {}).items()
    written = {name: list(record["files"]) for name, record in records if "files" in record}
    return {**manifest.get("outdated", {}), **written}


def check_free(output: Path, names: Sequence[str], owned: Mapping[str, list[str]]) -> None:
    for name in names:
        folder = output / name
        taken = folder.is_file() or (
            name not in owned and folder.is_dir() and any(folder.iterdir())
        )
        if taken or folder.is_symlink():
            raise InputError(
                f"{folder} exists, and no build wrote it. Move it, or choose another --output."
            )


@contextmanager
def staging(output: Path) -> Iterator[Path]:
    """A private folder on the output's own disk, so that moving out of it is one rename."""
    folder = output / STAGING
    output.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(output / LOCK).acquire(timeout=0)
    except Timeout:
        raise InputError(
            f"Another build is writing {output}. Wait, or choose another --output."
        ) from None
    with lock:
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        try:
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)


def write_manifest(output: Path, manifest: Manifest) -> None:
    draft = output / STAGING / MANIFEST
    text = json.dumps(manifest, indent=2, allow_nan=False)
    draft.write_text(text + "\n", encoding="utf-8")
    draft.replace(output / MANIFEST)


def move_into_place(staged: Path, output: Path, replaced: Sequence[str]) -> None:
    """Replace a target's folder. Whatever else the user put there is kept."""
    final = output / staged.name
    if not final.exists():
        staged.rename(final)
        return
    # Not in the staging folder, which is cleared whatever happens.
    old = Path(tempfile.mkdtemp(prefix=f"{staged.name}.old-", dir=output))
    final.rename(old / final.name)
    staged.rename(final)
    for path in (old / final.name).iterdir():
        if path.name in replaced:
            path.unlink()
        elif not (final / path.name).exists():
            path.rename(final / path.name)
        else:
            say(f"Warning: a new file has the name of one of yours, which is now {path}.")
    with suppress(OSError):
        (old / final.name).rmdir()
        old.rmdir()
