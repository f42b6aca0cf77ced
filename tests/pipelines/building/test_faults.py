"""A build that is stopped, or whose disk or child fails, leaves the last good one."""

import errno
import os
import re
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from itertools import count
from pathlib import Path

import psutil
import pytest
import yaml

from converters import child
from pipelines import InputError
from pipelines.store import output
from pipelines.store.hashes import file_hash
from tests.support.checkpoints import read
from tests.support.command import LITTLE
from tests.support.engines import FLOAT_TARGETS, build, failed_checks, visible
from tests.support.systems import linux_only, not_on_windows

pytestmark = pytest.mark.usefixtures("cache")

F16, F32, IR = FLOAT_TARGETS.values()
Q8_0 = {"format": "gguf", "type": "Q8_0", "method": "rtn"}
# This call ends a process as the system does when memory runs out.
OUT_OF_MEMORY = ("os:_exit", 0xC0000017 - 2**32) if os.name == "nt" else ("signal:raise_signal", 9)


def contents(folder):
    paths = (path for path in folder.rglob("*") if path.is_file() and path.name != output.LOCK)
    return {path.relative_to(folder).as_posix(): file_hash(path) for path in paths}


def start(source, folder, target, **options):
    (folder / "r.yaml").write_text(
        yaml.safe_dump({"source": str(source), "targets": {"a": target}}), "utf-8"
    )
    command = [sys.executable, "-m", "quantkiln", "build", "r.yaml", "--output", "out", *LITTLE]
    return psutil.Popen(command, cwd=folder, stderr=subprocess.PIPE, encoding="utf-8", **options)


def has_engine(process):
    return any("libllama" in mapped.path for mapped in process.memory_maps())


@linux_only
@pytest.mark.parametrize("sent", ["SIGINT", "SIGTERM", "SIGKILL"])
def test_a_stopped_build_leaves_the_last_one_and_no_child(tiny, tmp_path, sent):
    build(tiny, tmp_path / "out", {"a": F16})
    before = contents(tmp_path / "out")
    # A background job inherits SIGINT as ignored.
    running = start(tiny, tmp_path, Q8_0, preexec_fn=lambda: signal.signal(2, signal.SIG_DFL))
    next(line for line in running.stderr if line.startswith("Validating"))
    while not (children := list(filter(has_engine, running.children()))):
        assert running.poll() is None
    children[0].suspend()  # so that it cannot just finish
    running.send_signal(signal.Signals[sent])
    message = running.communicate()[1]
    for left in psutil.wait_procs(children, timeout=2)[1]:
        with suppress(psutil.NoSuchProcess):
            assert left.status() == psutil.STATUS_ZOMBIE
    if sent == "SIGKILL":
        shutil.rmtree(tmp_path / "out" / output.STAGING)
    else:
        assert (running.returncode, message.split(".")[0]) == (130, "Interrupted")
    assert contents(tmp_path / "out") == before


@not_on_windows
@pytest.mark.parametrize("target", [F16, F32, IR, Q8_0 | {"method": "gptq"}], ids=str)
def test_a_disk_that_fills(tiny, tmp_path, target):
    """A limit on the size of files fails the same writes."""
    import resource

    build(tiny, tmp_path / "out", {"a": Q8_0})
    before, limit = contents(tmp_path / "out"), (40_000, 40_000)
    running = start(
        tiny, tmp_path, target, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, limit)
    )
    message = running.communicate()[1]
    assert (running.returncode, "Traceback" in message) == (1, False)
    assert "If a disk is full" in message.splitlines()[-1]
    assert contents(tmp_path / "out") == before


@pytest.mark.slow
def test_a_target_is_replaced_whole_wherever_the_renames_stop(tiny, tmp_path, monkeypatch):
    """Nothing runs after the fault, as when the process is killed."""
    for allowed in count():
        folder, calls = tmp_path / str(allowed), count()
        build(tiny, folder, {"a": F16})
        (folder / "a" / "notes.txt").write_text("mine", "utf-8")

        def failing(move, folder=folder, calls=calls, allowed=allowed):
            def moved(old, new):
                if Path(old).is_relative_to(folder) and next(calls) >= allowed:
                    raise OSError(errno.EIO, "stopped")
                return move(old, new)

            return moved

        with monkeypatch.context() as patch:
            for name in ("rename", "replace"):
                patch.setattr(os, name, failing(getattr(os, name)))
            try:
                build(tiny, folder, {"a": Q8_0})
                break
            except OSError:
                pass
        files = build(tiny, folder, {"a": Q8_0})["targets"]["a"]["files"]
        assert contents(folder / "a") == files | {
            "notes.txt": file_hash(folder / "a" / "notes.txt")
        }
        assert visible(folder) == ["a", "manifest.json", "report.html"]
    assert allowed == 6


def test_a_crashed_engine_fails_its_target_and_the_others_finish(tiny, tmp_path, monkeypatch):
    stream = child.iterate

    def crash_on_gguf(function, artifact, *rest):
        crashes = function.endswith(":probe_engine") and artifact.format_name == "gguf"
        return stream("os:abort") if crashes else stream(function, artifact, *rest)

    with monkeypatch.context() as patch:
        patch.setattr(child, "iterate", crash_on_gguf)
        a, b = build(tiny, tmp_path, {"a": F16, "b": F32}, validate=True)["targets"].values()
    assert re.search("died of (SIGABRT|an abort)", failed_checks(a)["engine"])
    assert (a["passed"], b["passed"]) == (False, True)
    assert build(tiny, tmp_path, {"a": F16}, validate=True)["targets"]["a"]["passed"]


@pytest.mark.parametrize(("target", "check"), [(IR, "build"), (Q8_0, "engine")])
def test_a_killed_child_leaves_the_last_good_target(tiny, tmp_path, monkeypatch, target, check):
    build(tiny, tmp_path, {"a": F16})
    before, stream = contents(tmp_path), child.iterate
    monkeypatch.setattr(child, "iterate", lambda *_: stream(*OUT_OF_MEMORY))
    record = build(tiny, tmp_path, {"a": target}, validate=True)["targets"]["a"]
    assert "memory runs out" in failed_checks(record)[check]
    assert contents(tmp_path) == before


def test_a_failed_exporter_leaves_no_artifact(tiny, tmp_path, monkeypatch):
    stream = child.iterate
    monkeypatch.setattr(child, "iterate", lambda *_: stream(*OUT_OF_MEMORY))
    build(tiny, tmp_path, {"a": IR, "b": F16})
    assert visible(tmp_path) == ["b", "manifest.json", "report.html"]
    assert read(tmp_path / "manifest.json")["targets"]["a"]["passed"] is False


def test_two_builds_cannot_write_one_folder(tiny, tmp_path):
    with output.staging(tmp_path), pytest.raises(InputError, match="Another build is writing"):
        build(tiny, tmp_path, {"a": F16})
