"""This module turns a command's exceptions and signals into messages and exit statuses."""

import signal
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

import click

from converters.crash_log import save_crash_log
from converters.errors import InputError
from pipelines.progress import RESUME, say

FAILED, REFUSED, INTERRUPTED = 1, 2, 130


@contextmanager
def plain_errors(after_interrupt: str = RESUME) -> Iterator[None]:
    """Print an error without its traceback, and exit with its status. SIGTERM acts as Ctrl-C."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    except KeyboardInterrupt:
        say(f"Interrupted. {after_interrupt}".strip())
        sys.exit(INTERRUPTED)
    except InputError as error:
        say("\n".join(f"Error: {line}" for line in str(error).splitlines()))
        sys.exit(REFUSED)
    except OSError as error:
        say(f"Error: {error}")
        sys.exit(FAILED)
    except click.ClickException:
        raise
    except Exception as error:
        # torch and OpenVINO report a lack of memory or disk as a RuntimeError.
        if isinstance(error, MemoryError | RuntimeError):
            message = str(error) or "out of memory."
        else:
            message = f"Quantkiln crashed: {error!r:.400}"
        say(f"Error: {save_crash_log(message, traceback.format_exc())}")
        sys.exit(FAILED)
