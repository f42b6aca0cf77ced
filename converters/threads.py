"""This module says how many threads the libraries start, and how long an idle thread spins."""

import os
import platform
import subprocess
import sys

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
    return min(_core_counts())


def spin_settings() -> dict[str, str]:
    """Return the `SPIN_LIMITS` that the user has not set. They must be set before torch loads."""
    if "OMP_WAIT_POLICY" in os.environ:
        return {}
    return {name: value for name, value in SPIN_LIMITS.items() if name not in os.environ}


def respect_cpu_quota() -> None:
    """Limit the threads of torch, numba and numpy, which do not see a container's CPU quota."""
    cores, allowed = _core_counts()
    if allowed < cores and "OMP_NUM_THREADS" not in os.environ:
        os.environ["OMP_NUM_THREADS"] = str(allowed)
        if torch := sys.modules.get("torch"):  # It has read the variable already.
            torch.set_num_threads(min(allowed, torch.get_num_threads()))


def _core_counts() -> tuple[int, int]:
    """Count the machine's physical cores, and the CPUs that the affinity and the quota allow."""
    import loky  # `import quantkiln` loads only the standard library.
    import psutil

    return psutil.cpu_count(logical=False) or 1, loky.cpu_count()
