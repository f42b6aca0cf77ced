"""Results of long steps, stored under a hash of their inputs and of the code that made them.

An entry is a folder of parts. A part's name ends in its checksum, so one rename makes it both
whole and checkable.
"""

import json
import os
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from hashlib import file_digest
from os import PathLike
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from xxhash import xxh3_128

from pipelines.progress import say
from pipelines.store.file_times import change_time
from pipelines.store.hashes import computing_version, digest, file_hash
from pipelines.store.paths import writable_folder

KINDS = {
    "calibration": "text written by a model",
    "sensitivities": "what each matrix's errors cost",
    "mix": "types chosen for a size, ratio or max_kld",
    "blocks": "rounded blocks",
    "head": "rounded heads",
    "tuning": "gains tuned for effort: best",
    "predictors": "PowerInfer's predictors and firing counts",
    "reference": "the source's scores",
    "validation": "artifacts' scores",
    "checks": "hashes and ranges of files",
}
DRAFT = "draft"
HASH = "[0-9a-f]{32}"


def cache_folder(chosen: str | PathLike[str] | None) -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "quantkiln"
    return writable_folder(chosen or default, "--cache")


@contextmanager
def entry(root: Path, kind: str, inputs: object) -> Iterator[Path]:
    """Its folder, held against other builds, which wait and then find the work done."""
    assert kind in KINDS
    folder = root / kind / digest(inputs, computing_version())[:32]
    folder.parent.mkdir(parents=True, exist_ok=True)
    lock = _lock(folder)
    try:
        held = lock.acquire(timeout=2)
    except Timeout:
        say(f"Waiting for another build that is computing the same {kind}.")
        held = lock.acquire()
    with held:
        folder.mkdir(exist_ok=True)
        os.utime(folder)
        try:
            yield folder
        finally:
            shutil.rmtree(folder / DRAFT, ignore_errors=True)


def find_part(folder: Path, name: str) -> Path | None:
    for path in folder.glob(f"{name}.*"):
        if _is_whole(path):
            return path
        say(f"Warning: {path} is damaged, and is computed again.")
        path.unlink()
    return None


def store_part(folder: Path, name: str, write: Callable[[Path], object]) -> Path:
    draft = folder / DRAFT / name
    draft.parent.mkdir(exist_ok=True)
    write(draft)
    final = folder / f"{name}.{_checksum(draft)}"
    if final.exists() and _is_whole(final):  # it may be mapped, and Windows then keeps it
        draft.unlink()
        return final
    drop_parts(folder, name)
    return draft.replace(final)


def drop_parts(folder: Path, pattern: str) -> None:
    for path in folder.glob(f"{pattern}.*"):
        path.unlink()


def cached_json(
    root: Path,
    kind: str,
    inputs: object,
    compute: Callable[[], Any],
    worth_keeping: Callable[[Any], bool] = lambda _: True,
) -> Any:
    with entry(root, kind, inputs) as folder:
        if found := find_part(folder, "json"):
            return json.loads(found.read_bytes())
        text = json.dumps(value := compute())
        if worth_keeping(value):
            store_part(folder, "json", lambda path: path.write_bytes(text.encode()))
        return json.loads(text)


def remembered_hash(root: Path, path: Path) -> str:
    seen = path.stat()
    identity = (seen.st_dev, seen.st_ino, seen.st_size, seen.st_mtime_ns, change_time(path))
    return str(cached_json(root, "checks", identity, lambda: file_hash(path)))


@dataclass(frozen=True)
class CacheEntry:
    folder: Path
    size: int
    last_used: float


def entries(root: Path) -> list[CacheEntry]:
    """The latest first. Nothing else that lies in `root` counts."""
    found = []
    for folder in (path for kind in KINDS for path in root.glob(f"{kind}/*/")):
        with suppress(FileNotFoundError):  # a running build has just replaced a part
            if _is_entry(folder):
                files = (*_parts(folder), *folder.glob(f"{DRAFT}/*"))
                size = sum(path.stat().st_size for path in files)
                found.append(CacheEntry(folder, size, folder.stat().st_mtime))
    return sorted(found, key=lambda stored: -stored.last_used)


def prune(root: Path, most_bytes: int) -> None:
    """Keep the latest entries that fit, and those that a build holds."""
    for stored in entries(root):
        most_bytes -= stored.size
        folder = stored.folder
        if most_bytes <= 0:
            with (
                suppress(Timeout, FileNotFoundError, PermissionError),
                _lock(folder).acquire(timeout=0),
            ):
                shutil.rmtree(folder / DRAFT, ignore_errors=True)
                for path in _parts(folder):
                    path.unlink()
                if not any(folder.iterdir()):
                    folder.rmdir()


def _is_entry(folder: Path) -> bool:
    """Others name folders by hashes too, but only we name a file by its own checksum."""
    if not re.fullmatch(HASH, folder.name) or folder.is_symlink():
        return False
    if parts := _parts(folder):
        return any(map(_is_whole, sorted(parts, key=os.path.getsize)))
    # Its first part is being written, or was when the build was killed.
    return folder.with_suffix(".lock").is_file() and set(os.listdir(folder)) <= {DRAFT}


def _parts(folder: Path) -> list[Path]:
    return [p for p in folder.iterdir() if re.fullmatch(rf"\.{HASH}", p.suffix) and p.is_file()]


def _is_whole(part: Path) -> bool:
    return part.suffix == f".{_checksum(part)}"


def _lock(folder: Path) -> FileLock:
    return FileLock(folder.with_suffix(".lock"))


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return file_digest(file, xxh3_128).hexdigest()
