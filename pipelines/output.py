"""A build's folder: its manifest, and targets that appear under their names only when whole.

Replacing a target takes several renames. They start only once the new manifest lies whole in the
staging folder, and whoever next finds it there completes them.
"""

import json
import os
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from converters.checkpoint.files import read_json
from converters.errors import InputError
from pipelines.cache import remembered_hash
from pipelines.progress import say

SCHEMA = 1
MANIFEST = "manifest.json"
REPORT = "report.html"
# Every report of ours has this near its start.
SIGNATURE = b'<meta name="generator" content="Quantkiln">'
STAGING = ".quantkiln-staging"
LOCK = ".quantkiln-lock"
# In the staging folder. A target's name cannot start with a dot.
DECIDED, JOURNAL, REPLACED = ".decided", ".journal", ".replaced"

Manifest = dict[str, Any]
Hashes = Mapping[str, str]


def earlier_manifest(output: Path) -> Manifest:
    paths = [path for path in (output / STAGING / DECIDED, output / MANIFEST) if path.exists()]
    if not paths:
        return {}
    refusal = InputError(
        f"{paths[0]} is not a manifest of this version of Quantkiln. Move it, or choose another "
        "--output."
    )
    try:
        manifest = read_json(paths[0])
        if manifest["schema"] != SCHEMA or not manifest["source"]["fingerprint"]:
            raise refusal
        own_files(manifest)
    except (InputError, AttributeError, KeyError, TypeError, ValueError):
        raise refusal from None
    return manifest


def own_files(manifest: Manifest) -> dict[str, Hashes]:
    """For each target's folder, the files that earlier builds wrote there."""
    if not manifest:
        return {}
    written = {name: r["files"] for name, r in manifest["targets"].items() if "files" in r}
    return {name: dict(files) for name, files in (manifest["outdated"] | written).items()}


def flattered(manifest: Manifest, record: Manifest) -> bool:
    """Whether it was calibrated on the scored text, of which earlier versions only warned."""
    warnings = manifest["source"].get("warnings", ())
    return "calibration" in record and any("the scores are too good" in text for text in warnings)


def intact(folder: Path, files: Hashes, cache: Path) -> list[str]:
    """Those of the files that are still as they were written."""
    return [
        name
        for name, written in files.items()
        if (folder / name).is_file() and remembered_hash(cache, folder / name) == written
    ]


def check_free(output: Path, names: Sequence[str]) -> None:
    owned, report = own_files(earlier_manifest(output)), output / REPORT
    if report.is_dir() or (report.is_file() and SIGNATURE not in report.read_bytes()):
        raise _in_the_way(report)
    for name in names:
        folder = output / name
        taken = folder.is_file() or (
            name not in owned and folder.is_dir() and any(folder.iterdir())
        )
        if taken or folder.is_symlink():
            raise _in_the_way(folder)


def _in_the_way(path: Path) -> InputError:
    return InputError(f"{path} exists, and no build wrote it. Move it, or choose another --output.")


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

    def clear() -> None:
        _complete(output)
        shutil.rmtree(folder, ignore_errors=True)

    with lock:
        clear()
        folder.mkdir()
        try:
            yield folder
        finally:
            clear()


def commit(
    output: Path,
    manifest: Manifest,
    report: str,
    name: str,
    replaced: Sequence[str],
    set_aside: bool,
) -> None:
    """Write the manifest and report, and give the target `name` its place if it is staged.

    Of the files already there, `replaced` are ours, and are deleted unless they are `set_aside`.
    All others are the user's, and are kept.
    """
    folder = output / STAGING
    journal = {"name": name, "replaced": replaced}
    if set_aside:
        aside = _free_place(output / name, Path())
        journal["aside"] = aside.name
        say(f"{name}: its earlier files are kept in {aside}.")
    (folder / JOURNAL).write_bytes(json.dumps(journal).encode())
    (folder / REPORT).write_bytes(report.encode(errors="replace"))
    draft = folder / f"{DECIDED}.draft"
    draft.write_bytes(json.dumps(manifest, indent=2, allow_nan=False).encode() + b"\n")
    draft.replace(folder / DECIDED)
    _complete(output)


def _complete(output: Path) -> None:
    """Can be cut short anywhere, and run again."""
    folder = output / STAGING
    if not (folder / DECIDED).exists():
        return
    journal = read_json(folder / JOURNAL)
    name = Path(journal["name"]).name
    staged, final = folder / name, output / name
    if name and staged.is_dir():
        if final.is_dir():
            aside = output / Path(journal["aside"]).name if "aside" in journal else None
            for path in _users_files(final, {final / file for file in journal["replaced"]}):
                # One that is in the way goes aside with the rest.
                if not (aside and os.path.lexists(staged / path.relative_to(final))):
                    _keep(path, final, staged)
            final.rename(aside or folder / REPLACED)
        staged.rename(final)
    if (folder / REPORT).exists():
        (folder / REPORT).replace(output / REPORT)
    (folder / DECIDED).replace(output / MANIFEST)
    shutil.rmtree(folder / REPLACED, ignore_errors=True)


def _users_files(folder: Path, ours: set[Path]) -> Iterator[Path]:
    for path in sorted(folder.iterdir()):
        if any(file.parent == path for file in ours) and not path.is_symlink():
            yield from _users_files(path, ours)
        elif path not in ours:
            yield path


def _keep(path: Path, final: Path, staged: Path) -> None:
    name = path.relative_to(final)
    place = staged / name
    if place.exists():
        place = _free_place(final, name)
        say(f"Warning: no build wrote {path} as it is now, so it is kept as {place}.")
    place.parent.mkdir(parents=True, exist_ok=True)
    path.rename(place)


def _free_place(final: Path, name: Path) -> Path:
    places = (Path(f"{final}.old-{number}", name) for number in count(1))
    return next(place for place in places if not os.path.lexists(place))
