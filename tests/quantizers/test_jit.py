"""These tests cover the disk cache of compiled kernels, on a small package of their own."""

import importlib
import shutil
import sys

import numba
import pytest

from quantizers.kernels.cpu import jit

KERNEL = """
from toy_kernels.constants import ANSWER
from toy_kernels.cpu.jit import kernel
from numba import prange

@kernel
def answer():
    total = 0
    for _ in prange(1):
        total += ANSWER
    return total
"""


@pytest.fixture
def package(tmp_path, monkeypatch):
    folder = tmp_path / "toy_kernels"
    (folder / "cpu").mkdir(parents=True)
    shutil.copy(jit.__file__, folder / "cpu")
    (folder / "cpu" / "answer.py").write_text(KERNEL, "utf-8")
    (folder / "constants.py").write_text("ANSWER = 1", "utf-8")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(numba.config, "CACHE_DIR", "")
    return folder


def import_and_run():
    """Return the freshly imported kernel's result, and whether its code came from the cache."""
    for name in [name for name in sys.modules if name.startswith("toy_kernels")]:
        del sys.modules[name]
    answer = importlib.import_module("toy_kernels.cpu.answer").answer
    return answer(), bool(answer.stats.cache_hits)


def test_a_cached_kernel_is_reused_until_a_file_that_it_inlines_changes(package):
    assert import_and_run() == (1, False)
    assert import_and_run() == (1, True)
    (package / "constants.py").write_text("ANSWER = 42", "utf-8")
    assert import_and_run() == (42, False)


def test_a_kernel_runs_where_no_cache_can_be_written(package, monkeypatch):
    def refuse(_):
        raise PermissionError

    monkeypatch.setattr("numba.core.caching._CacheLocator.ensure_cache_path", refuse)
    assert import_and_run() == (1, False)
    assert not list(package.rglob("*.nbi"))
