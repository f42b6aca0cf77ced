"""The command's own process: its signals, and how it ends."""

import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from converters.errors import InputError
from pipelines.progress import RESUME, say

FAILED, REFUSED, INTERRUPTED = 1, 2, 130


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
