"""This module says how many threads the libraries start, and how long an idle thread spins."""

import os
import platform
import subprocess

import loky
import psutil

# By default an idle thread spins for milliseconds. Beside another busy process it then holds a core
# while the thread that it waits for has none. These settings let it sleep after a brief spin.
SPIN_LIMITS = {
    "GOMP_SPINCOUNT": "3000",  # GNU OpenMP: torch, numba and llama.cpp on Linux
    "KMP_BLOCKTIME": "0",  # Intel's and LLVM's OpenMP, on Windows and macOS
    "OPENBLAS_THREAD_TIMEOUT": "16",  # numpy; it is the base-2 logarithm of a number of cycles
}


def default_threads() -> int:
    """Return the number of physical cores that this process may use.

    An engine's threads busy-wait, so more threads than cores would starve each other.
    """
    if (platform.system(), platform.machine()) == ("Darwin", "arm64"):
        # All threads wait for the slowest, so the efficiency cores are left out.
        return int(subprocess.check_output(["/usr/sbin/sysctl", "-n", "hw.perflevel0.physicalcpu"]))
    return int(min(_physical_cores(), loky.cpu_count()))


def thread_settings() -> dict[str, str]:
    """Return the environment variables to set, unless the user has, before torch is imported."""
    settings = {} if "OMP_WAIT_POLICY" in os.environ else dict(SPIN_LIMITS)
    # Unlike torch, loky also counts a container's CPU quota.
    if (allowed := loky.cpu_count()) < _physical_cores():
        settings["OMP_NUM_THREADS"] = str(allowed)
    return {name: value for name, value in settings.items() if name not in os.environ}


def _physical_cores() -> int:
    return psutil.cpu_count(logical=False) or 1
