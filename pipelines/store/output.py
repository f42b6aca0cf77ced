"""A build's folder: its manifest, and targets that appear under their names only when whole.

Replacing a target takes several renames. They start only once the new manifest lies whole in the
staging folder, and whoever next finds it there completes them.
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
from pipelines.store.paths import checked_spelling

REPORT = "report.html"
# Every report of ours has this near its start.
SIGNATURE = b'<meta name="generator" content="Quantkiln">'
RECIPE_SIGNATURE = b"# Written by quantkiln build --to"
STAGING = ".quantkiln-staging"
LOCK = ".quantkiln-lock"
# In the staging folder. A target's name cannot start with a dot.
DECIDED, JOURNAL, REPLACED = ".decided", ".journal", ".replaced"


def earlier_manifest(output: Path) -> Manifest | None:
    path = next(filter(Path.exists, (output / STAGING / DECIDED, output / MANIFEST)), None)
    return read_manifest(path, "Move it, or choose another --output") if path else None


def held_targets(output: Path, manifest: Manifest) -> list[str]:
    """Name the folders that still have a file of the manifest's."""
    owned = manifest.own_files().items()
    return [name for name, files in owned if any((output / name / f).exists() for f in files)]


def check_same_model(output: Path, origin: Origin, fingerprint: Callable[[], str | None]) -> None:
    if not (earlier := earlier_manifest(output)):
        return
    held = held_targets(output, earlier)
    if held and not earlier.source.is_of(origin, fingerprint):
        raise InputError(
            f"{output} holds a build of another model, {earlier.source.described}. Choose "
            f"another --output for {origin.described}, or first move or delete these folders "
            f"there: {', '.join(held)}."
        )


def check_free(output: Path, names: Sequence[str]) -> None:
    earlier, report = earlier_manifest(output), output / REPORT
    owned = earlier.own_files() if earlier else {}
    if report.is_dir() or (report.is_file() and SIGNATURE not in report.read_bytes()):
        raise _in_the_way(report)
    for name in names:
        folder = checked_spelling(output / name)
        taken = folder.is_file() or (
            name not in owned and folder.is_dir() and any(folder.iterdir())
        )
        if taken or folder.is_symlink():
            raise _in_the_way(folder)


def leave_recipe(path: Path, recipe: Recipe) -> None:
    """Its first line shows whether it was edited since. If so, it is moved aside."""

    def signed(text: bytes) -> bytes:
        return RECIPE_SIGNATURE + b" (%08x).\n" % zlib.crc32(text) + text

    path.parent.mkdir(parents=True, exist_ok=True)
    if path.exists() and (old := path.read_bytes()) != signed(old.partition(b"\n")[2]):
        aside = path.rename(_free_place(path, Path()))
        say(f"Warning: {path} was edited, so it is kept as {aside}.")
    path.write_bytes(signed(recipe.as_yaml().encode()))
    say(f"The recipe is {path}.")


def left_recipe(output: Path) -> Path | None:
    """Find the latest recipe that `leave_recipe` wrote in the folder, edited or not."""
    files = filter(Path.is_file, output.glob("*.yaml"))
    ours = [path for path in files if RECIPE_SIGNATURE in path.read_bytes()]
    return max(ours, key=os.path.getmtime, default=None)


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
    name: str = "",
    replaced: Sequence[str] = (),
    set_aside: bool = False,
) -> None:
    """Write the manifest and report, and give the target `name` its place if it is staged.

    Of the files already there, `replaced` are ours, and are deleted unless they are `set_aside`.
    All others are the user's, and are kept.
    """
    gc.collect()  # Windows moves no file that is still mapped
    folder = output / STAGING
    journal = {"name": name, "replaced": replaced}
    if set_aside:
        aside = _free_place(output / name, Path())
        journal["aside"] = aside.name
        say(f"{name}: its earlier files are kept in {aside}.")
    (folder / JOURNAL).write_bytes(json.dumps(journal).encode())
    (folder / REPORT).write_bytes(report.encode(errors="replace"))
    draft = folder / f"{DECIDED}.draft"
    draft.write_bytes(manifest.encoded())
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
