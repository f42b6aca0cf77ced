import os
import platform
import subprocess
import sys

import loky
import psutil
import pytest

from converters.threads import default_threads, respect_cpu_quota, spin_settings


@pytest.fixture(autouse=True)
def eight_cores_of_two_threads(monkeypatch):
    monkeypatch.setattr(psutil, "cpu_count", lambda logical=True: 16 if logical else 8)
    monkeypatch.setattr(platform, "machine", lambda: "x86_64")
    monkeypatch.setattr("torch.set_num_threads", lambda _: None)


@pytest.mark.parametrize(("allowed", "threads", "variable"), [(16, 8, None), (3, 3, "3")])
def test_there_is_a_thread_for_each_core_within_the_quota(monkeypatch, allowed, threads, variable):
    monkeypatch.setattr(loky, "cpu_count", lambda: allowed)
    monkeypatch.setattr(os, "environ", {})
    respect_cpu_quota()
    assert (default_threads(), os.environ.get("OMP_NUM_THREADS")) == (threads, variable)


def test_the_users_own_settings_stay(monkeypatch):
    monkeypatch.setattr(loky, "cpu_count", lambda: 3)
    monkeypatch.setattr(os, "environ", {"OMP_NUM_THREADS": "5", "OMP_WAIT_POLICY": "active"})
    respect_cpu_quota()
    assert (spin_settings(), os.environ["OMP_NUM_THREADS"]) == ({}, "5")


@pytest.mark.skipif(sys.platform != "linux", reason="it reads GNU OpenMP's report")
@pytest.mark.parametrize("first", ["", "import torch"])
def test_the_pools_of_torch_and_numba_follow_the_quota_and_spin_briefly(first):
    program = f"""
import contextlib, psutil, quantkiln
psutil.cpu_count = lambda logical=True: 8
{first}
with contextlib.suppress(quantkiln.InputError):
    quantkiln.plan(dict())
import numba, torch, quantizers.kernels.cpu.jit
print(torch.get_num_threads(), numba.get_num_threads())
"""
    variables = {k: v for k, v in os.environ.items() if not k.startswith(("OMP", "GOMP", "NUMBA"))}
    variables |= {"LOKY_MAX_CPU_COUNT": "1", "OMP_DISPLAY_ENV": "verbose"}
    done = subprocess.run(
        [sys.executable, "-c", program], env=variables, capture_output=True, encoding="utf-8"
    )
    assert done.stdout.split() == ["1", "1"]
    assert "GOMP_SPINCOUNT = '3000'" in done.stderr and "'300000'" not in done.stderr


def test_apples_efficiency_cores_get_no_thread(monkeypatch):
    monkeypatch.setattr(platform, "system", lambda: "Darwin")
    monkeypatch.setattr(platform, "machine", lambda: "arm64")
    answers = {"hw.perflevel0.physicalcpu": b"6\n", "hw.perflevel1.physicalcpu": b"2\n"}
    monkeypatch.setattr(subprocess, "check_output", lambda command: answers[command[-1]])
    assert default_threads() == 6
