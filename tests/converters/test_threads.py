import os
import platform
import subprocess

import psutil
import pytest

from converters.runtime.engine import default_threads


@pytest.fixture(autouse=True)
def eight_cores_of_two_threads(monkeypatch):
    monkeypatch.setattr(psutil, "cpu_count", lambda logical=True: 16 if logical else 8)
    monkeypatch.setattr(platform, "machine", lambda: "x86_64")
    monkeypatch.delattr(os, "sched_getaffinity", raising=False)


@pytest.mark.parametrize(("allowed", "threads"), [(None, 8), (16, 8), (3, 3)])
def test_engines_get_a_thread_for_each_core_that_they_may_use(monkeypatch, allowed, threads):
    if allowed:
        monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(allowed), raising=False)
    assert default_threads() == threads


def test_apples_efficiency_cores_get_no_thread(monkeypatch):
    monkeypatch.setattr(platform, "system", lambda: "Darwin")
    monkeypatch.setattr(platform, "machine", lambda: "arm64")
    answers = {"hw.perflevel0.physicalcpu": b"6\n", "hw.perflevel1.physicalcpu": b"2\n"}
    monkeypatch.setattr(subprocess, "check_output", lambda command: answers[command[-1]])
    assert default_threads() == 6
