"""This module updates a build's output folder, in which a target appears only when it is complete.

Replacing a target takes several renames. They start only after the new manifest has been written to
the staging folder. If they are interrupted, the next build finds that manifest and completes them.
"""

import gc
import json
import os
import shutil
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from pathlib import Path

from filelock import FileLock, Timeout

from converters.errors import InputError
from converters.files import read_json
from pipelines.progress import say
from pipelines.recipe.sections import Recipe
from pipelines.store.manifest import MANIFEST, Manifest, Origin, read_manifest
from pipelines.store.paths import check_path_encoding

REPORT = "report.html"
# Every report of ours has this near its start.
REPORT_SIGNATURE = b'<meta name="generator" content="Quantkiln">'
RECIPE_SIGNATURE = b"# Written by quantkiln build --to"
STAGING = ".quantkiln-staging"
LOCK = ".quantkiln-lock"
# These lie in the staging folder, beside the targets, whose names cannot start with a dot.
NEXT_MANIFEST, JOURNAL, REPLACED = ".decided", ".journal", ".replaced"


def earlier_manifest(output: Path) -> Manifest | None:
    """Read the folder's manifest, or that of an interrupted commit, which will replace it."""
    path = next(filter(Path.exists, (output / STAGING / NEXT_MANIFEST, output / MANIFEST)), None)
    return read_manifest(path, "Move it, or choose another --output") if path else None


def present_targets(output: Path, manifest: Manifest) -> list[str]:
    """List the targets whose folders still contain one of the manifest's files."""
    owned = manifest.own_files().items()
    return [name for name, files in owned if any((output / name / f).exists() for f in files)]


def check_same_model(output: Path, origin: Origin, fingerprint: Callable[[], str | None]) -> None:
    """Refuse an output folder that still holds files of another model."""
    earlier = earlier_manifest(output)
    present = present_targets(output, earlier) if earlier else []
    if earlier and present and not earlier.source.is_of(origin, fingerprint):
        raise InputError(
            f"{output} holds a build of another model, {earlier.source.described}. Choose "
            f"another --output for {origin.described}, or first move or delete these folders "
            f"there: {', '.join(present)}."
        )


def check_free(output: Path, names: Sequence[str]) -> None:
    """Refuse to overwrite a report or a target's folder that no build wrote."""
    earlier, report = earlier_manifest(output), output / REPORT
    owned = earlier.own_files() if earlier else {}
    if report.is_dir() or (report.is_file() and REPORT_SIGNATURE not in report.read_bytes()):
        raise _not_ours_error(report)
    for name in names:
        folder = check_path_encoding(output / name)
        foreign = name not in owned and folder.is_dir() and any(folder.iterdir())
        if foreign or folder.is_file() or folder.is_symlink():
            raise _not_ours_error(folder)


def save_recipe(path: Path, recipe: Recipe) -> None:
    """Write a recipe under a checksum. An earlier one that the user has edited is moved aside."""

    def signed(text: bytes) -> bytes:
        return RECIPE_SIGNATURE + b" (%08x).\n" % zlib.crc32(text) + text

    path.parent.mkdir(parents=True, exist_ok=True)
    if path.exists() and (old := path.read_bytes()) != signed(old.partition(b"\n")[2]):
        aside = path.rename(_backup_path(path, Path()))
        say(f"Warning: {path} was edited, so it is kept as {aside}.")
    path.write_bytes(signed(recipe.as_yaml().encode()))
    say(f"The recipe is {path}.")


def find_saved_recipe(output: Path) -> Path | None:
    """Find the latest recipe that `save_recipe` wrote in the folder, edited or not."""
    files = filter(Path.is_file, output.glob("*.yaml"))
    ours = [path for path in files if RECIPE_SIGNATURE in path.read_bytes()]
    return max(ours, key=os.path.getmtime, default=None)


def _not_ours_error(path: Path) -> InputError:
    return InputError(f"{path} exists, and no build wrote it. Move it, or choose another --output.")


@contextmanager
def staging(output: Path) -> Iterator[Path]:
    """Lock the output, and yield an empty staging folder inside it.

    The folder is on the output's disk, so a target moves out of it with one rename.
    """
    folder = output / STAGING
    output.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(output / LOCK).acquire(timeout=0)
    except Timeout:
        message = f"Another build is writing {output}. Wait, or choose another --output."
        raise InputError(message) from None

    def clear() -> None:
        _finish_commit(output)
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
    name: str = "",
    replaced: Sequence[str] = (),
    set_aside: bool = False,
) -> None:
    """Write the manifest and the report, and move the target `name` into place if it is staged.

    `replaced` lists the target's files from an earlier build. They are deleted, or with `set_aside`
    moved to `<name>.old-N`. Any other file in its folder is the user's, and is kept.
    """
    gc.collect()  # Windows cannot move a file that is still mapped
    folder = output / STAGING
    journal = {"name": name, "replaced": replaced}
    if set_aside:
        aside = _backup_path(output / name, Path())
        journal["aside"] = aside.name
        say(f"{name}: its earlier files are kept in {aside}.")
    (folder / JOURNAL).write_bytes(json.dumps(journal).encode())
    (folder / REPORT).write_bytes(report.encode(errors="replace"))
    draft = folder / f"{NEXT_MANIFEST}.draft"
    draft.write_bytes(manifest.encoded())
    draft.replace(folder / NEXT_MANIFEST)
    _finish_commit(output)


def _finish_commit(output: Path) -> None:
    """Carry out the journal's renames. This can be interrupted anywhere and run again."""
    folder = output / STAGING
    if not (folder / NEXT_MANIFEST).exists():
        return
    journal = read_json(folder / JOURNAL)
    name = Path(journal["name"]).name
    staged, final = folder / name, output / name
    if name and staged.is_dir():
        if final.is_dir():
            aside = output / Path(journal["aside"]).name if "aside" in journal else None
            for path in _user_files(final, {final / file for file in journal["replaced"]}):
                # A user's file that has a new file's name moves aside with the earlier files.
                if not (aside and os.path.lexists(staged / path.relative_to(final))):
                    _keep_user_file(path, final, staged)
            final.rename(aside or folder / REPLACED)
        staged.rename(final)
    if (folder / REPORT).exists():
        (folder / REPORT).replace(output / REPORT)
    (folder / NEXT_MANIFEST).replace(output / MANIFEST)
    shutil.rmtree(folder / REPLACED, ignore_errors=True)


def _user_files(folder: Path, ours: set[Path]) -> Iterator[Path]:
    for path in sorted(folder.iterdir()):
        if any(file.parent == path for file in ours) and not path.is_symlink():
            yield from _user_files(path, ours)
        elif path not in ours:
            yield path


def _keep_user_file(path: Path, final: Path, staged: Path) -> None:
    """Move a user's file among the new files, or aside if one of them has its name."""
    name = path.relative_to(final)
    destination = staged / name
    if destination.exists():
        destination = _backup_path(final, name)
        say(f"Warning: no build wrote {path} as it is now, so it is kept as {destination}.")
    destination.parent.mkdir(parents=True, exist_ok=True)
    path.rename(destination)


def _backup_path(final: Path, name: Path) -> Path:
    """Return the first `<final>.old-N/<name>` that does not exist."""
    paths = (Path(f"{final}.old-{number}", name) for number in count(1))
    return next(path for path in paths if not os.path.lexists(path))
