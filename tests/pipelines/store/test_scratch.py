"""This test covers activations that are too large for memory."""

import os

from pipelines import build
from pipelines.store import scratch
from tests.support.engines import LITTLE_TEXT


def test_activations_on_disk_give_the_same_files(tiny, tmp_path, monkeypatch):
    targets = {m: {"format": "gguf", "type": "Q4_0", "method": m} for m in ("gptq", "awq")}
    recipe = {"source": tiny, "calibration": LITTLE_TEXT, "targets": targets}

    def files(name):
        folder = tmp_path / name
        records = build(recipe, folder / "out", validate=False, cache=folder / "cache")["targets"]
        return [record["files"] for record in records.values()]

    in_memory, sizes, map_file = files("memory"), [], scratch.mmap.mmap

    def counted(descriptor, *arguments, **options):
        if os.fstat(descriptor).st_nlink == 0:
            sizes.append(arguments[0])
        return map_file(descriptor, *arguments, **options)

    monkeypatch.setattr(scratch, "MAX_IN_MEMORY", 0)
    monkeypatch.setattr(scratch.mmap, "mmap", counted)
    assert files("disk") == in_memory
    assert sizes.count(4 * 64 * 64 * 4) >= 3  # two streams for gptq, one for awq
