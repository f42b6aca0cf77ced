"""This runs the `quantkiln` command in a new process, as a user does."""

import os
import subprocess
import sys

# These flags keep calibration and validation short.
LITTLE = [
    f"--set={section}.{key}"
    for section in ("calibration", "validation")
    for key in ("samples=4", "context=64")
]


def quantkiln(*arguments, cwd=None, program=(sys.executable, "-m", "quantkiln"), **environment):
    result = subprocess.run(
        [*program, *map(str, arguments)],
        cwd=cwd,
        env=os.environ | {name: str(value) for name, value in environment.items()},
        capture_output=True,
        encoding="utf-8",
    )
    assert "Traceback" not in result.stderr, result.stderr
    return result
