"""The command's own process: its encoding, its signals, and how it ends."""

import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from converters.errors import InputError
from pipelines.progress import say

FAILED, REFUSED, INTERRUPTED = 1, 2, 130
RESUME = "Finished work is kept, and the same command resumes."


def use_utf8() -> None:
    """Whatever the locale is, since the engines do. Only a new interpreter can change it."""
    if sys.getfilesystemencoding() != "utf-8" and os.environ.get("PYTHONUTF8") != "1":
        os.environ["PYTHONUTF8"] = "1"
        os.execv(sys.executable, [sys.executable, *sys.orig_argv[1:]])
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]


@contextmanager
def plain_errors(after_interrupt: str = RESUME) -> Iterator[None]:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    except KeyboardInterrupt:
        say(f"Interrupted. {after_interrupt}".strip())
        sys.exit(INTERRUPTED)
    except InputError as error:
        say("\n".join(f"Error: {line}" for line in str(error).splitlines()))
        sys.exit(REFUSED)
    except (OSError, MemoryError, RuntimeError) as error:
        # torch and OpenVINO report a lack of memory or disk as a RuntimeError.
        say(f"Error: {str(error) or 'out of memory.'}")
        sys.exit(FAILED)
