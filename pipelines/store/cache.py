"""The cache stores the results of long steps under a hash of their inputs and of their code.

An entry is a folder of files, called parts. A part's name ends in its checksum, so a single rename
both publishes the part and makes it verifiable.
"""

import json
import os
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from hashlib import file_digest
from os import PathLike
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from xxhash import xxh3_128

from converters.registry import FORMATS
from pipelines.progress import say
from pipelines.store.file_times import change_time
from pipelines.store.hashes import BUILD_CODE, QUANTIZATION_CODE, code_version, digest, file_hash
from pipelines.store.paths import writable_folder

KINDS = {
    "calibration": "text written by a model",
    "sensitivities": "each matrix's sensitivity to errors",
    "mix": "each type's estimated KLD, for a size, ratio or max_kld",
    "blocks": "quantized blocks",
    "head": "quantized heads",
    "tuning": "scales learned for effort: best",
    **dict(fmt.stage for fmt in FORMATS.values() if fmt.stage),
    "reference": "the source's scores",
    "validation": "the scores of artifacts, and of max_kld's trials",
    "checks": "hashes and ranges of files and weights",
}
# `pipelines.quantizing` computes these, so their keys need to cover less code than the others'.
QUANTIZATION_KINDS = ("calibration", "sensitivities", "mix", "blocks", "head", "tuning")
DRAFT = "draft"
HEX_HASH = "[0-9a-f]{32}"


def cache_folder(chosen: str | PathLike[str] | None) -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "quantkiln"
    return writable_folder(chosen or default, "--cache")


@contextmanager
def entry(root: Path, kind: str, inputs: object) -> Iterator[Path]:
    """Lock an entry and yield its folder. Other builds wait, and then find the work done."""
    assert kind in KINDS
    code = code_version(QUANTIZATION_CODE if kind in QUANTIZATION_KINDS else BUILD_CODE)
    folder = root / kind / digest(inputs, code)[:32]
    folder.parent.mkdir(parents=True, exist_ok=True)
    try:
        lock = _lock(folder, timeout=2)
    except Timeout:
        say(f"Waiting for another build that is computing the same {kind}.")
        lock = _lock(folder, timeout=-1)
    with lock:
        folder.mkdir(exist_ok=True)
        os.utime(folder)
        try:
            yield folder
        finally:
            shutil.rmtree(folder / DRAFT, ignore_errors=True)


def find_part(folder: Path, name: str) -> Path | None:
    """Return the named part if it is intact. A damaged one is deleted."""
    for path in folder.glob(f"{name}.*"):
        if _is_intact(path):
            return path
        say(f"Warning: {path} is damaged, and is computed again.")
        path.unlink()
    return None


def store_part(folder: Path, name: str, write: Callable[[Path], object]) -> Path:
    draft = folder / DRAFT / name
    draft.parent.mkdir(exist_ok=True)
    write(draft)
    final = folder / f"{name}.{_checksum(draft)}"
    if final.exists() and _is_intact(final):  # Windows cannot replace a mapped file
        draft.unlink()
        return final
    delete_parts(folder, name)
    return draft.replace(final)


def delete_parts(folder: Path, pattern: str) -> None:
    for path in folder.glob(f"{pattern}.*"):
        path.unlink()


def cached_json(
    root: Path,
    kind: str,
    inputs: object,
    compute: Callable[[], Any],
    worth_keeping: Callable[[Any], bool] = lambda _: True,
) -> Any:
    """Return the cached JSON value, and call `compute` for it if there is none."""
    with entry(root, kind, inputs) as folder:
        if part := find_part(folder, "json"):
            return json.loads(part.read_bytes())
        text = json.dumps(value := compute())
        if worth_keeping(value):
            store_part(folder, "json", lambda path: path.write_bytes(text.encode()))
        return json.loads(text)


def remembered_hash(root: Path, path: Path) -> str:
    """Return a file's SHA-256, and read the file only if it has changed since the last call."""
    stat = path.stat()
    identity = (stat.st_dev, stat.st_ino, stat.st_size, stat.st_mtime_ns, change_time(path))
    return str(cached_json(root, "checks", identity, lambda: file_hash(path)))


@dataclass(frozen=True)
class CacheEntry:
    folder: Path
    size: int
    last_used: float


def entries(root: Path) -> list[CacheEntry]:
    """List the entries, the most recently used first. Other files in `root` are ignored."""
    listed = []
    for folder in (path for kind in KINDS for path in root.glob(f"{kind}/*/")):
        with suppress(FileNotFoundError):  # a running build has just replaced a part
            if _is_entry(folder):
                files = (*_parts(folder), *folder.glob(f"{DRAFT}/*"))
                size = sum(path.stat().st_size for path in files)
                listed.append(CacheEntry(folder, size, folder.stat().st_mtime))
    return sorted(listed, key=lambda stored: -stored.last_used)


def prune(root: Path, max_bytes: int) -> None:
    """Delete all but the most recent entries that fit, and those that a build has locked."""
    for stored in entries(root):
        max_bytes -= stored.size
        folder = stored.folder
        if max_bytes <= 0:
            with suppress(Timeout, FileNotFoundError, PermissionError), _lock(folder, timeout=0):
                shutil.rmtree(folder / DRAFT, ignore_errors=True)
                for path in _parts(folder):
                    path.unlink()
                if not any(folder.iterdir()):
                    folder.rmdir()


def _is_entry(folder: Path) -> bool:
    """Recognise an entry by a file that is named by its own checksum, as no other tool's is."""
    if not re.fullmatch(HEX_HASH, folder.name) or folder.is_symlink():
        return False
    if parts := _parts(folder):
        return any(map(_is_intact, sorted(parts, key=os.path.getsize)))
    # Its first part is being written, or was when the build was killed.
    return folder.with_suffix(".lock").is_file() and set(os.listdir(folder)) <= {DRAFT}


def _parts(folder: Path) -> list[Path]:
    return [p for p in folder.iterdir() if re.fullmatch(rf"\.{HEX_HASH}", p.suffix) and p.is_file()]


def _is_intact(part: Path) -> bool:
    return part.suffix == f".{_checksum(part)}"


def _lock(folder: Path, timeout: int) -> AbstractContextManager[object]:
    return FileLock(folder.with_suffix(".lock")).acquire(timeout=timeout)


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return file_digest(file, xxh3_128).hexdigest()
