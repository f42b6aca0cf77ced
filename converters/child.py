"""Run a function in a child process, since engines and exporters can crash or hold on to memory."""

import ctypes
import faulthandler
import os
import pickle
import platform
import re
import signal
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from pkgutil import resolve_name
from subprocess import PIPE
from typing import Any, BinaryIO

from converters.crash_log import save_crash_log

ROOT = Path(__file__).resolve().parent.parent
# The child runs with -P, which keeps the working directory off the import path. That directory may
# be a checkpoint that contains code.
_BOOTSTRAP = (
    "import runpy, sys; runpy.run_path(sys.argv[1])['import_own_packages']();"
    "from converters.child import serve; serve()"
)
MAX_LOG_BYTES = 1 << 20
_PR_SET_PDEATHSIG = 1
_NO_MEMORY = 0xC0000017
_WINDOWS_FAULTS = {
    0xC0000005: "an access violation",
    0xC000001D: "an illegal instruction",
    0xC0000409: "an abort",
    _NO_MEMORY: "a failed allocation",
}


class ChildError(Exception):
    """The child process failed, and the message says how."""


class KilledError(ChildError):
    """The child was killed from outside, so its input is not necessarily at fault."""


@contextmanager
def spawn(function: str, *arguments: Any, quiet: bool = True) -> Iterator[Callable[[Any], Any]]:
    """Start the generator `module:name` in a child process, and yield its `send` method.

    Parent and child never run at the same time: thread pools that share cores slow each other down
    by more than overlapping would gain.
    """
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)  # return freed memory, which the child may need
    command = [sys.executable, "-P", "-c", _BOOTSTRAP, str(ROOT / "quantkiln.py"), str(os.getpid())]
    with (
        tempfile.TemporaryFile() as log,
        subprocess.Popen(command, stdin=PIPE, stdout=PIPE, stderr=log if quiet else None) as child,
    ):
        first_message = [(function, arguments)]

        def send(value: Any) -> Any:
            assert child.stdin and child.stdout
            try:
                pickle.dump(first_message.pop() if first_message else value, child.stdin)
                child.stdin.flush()
                status, payload = pickle.load(child.stdout)
            except (EOFError, pickle.UnpicklingError, OSError):  # Windows has EINVAL for EPIPE
                raise _exit_error(child.wait(), log) from None
            if status == "item":
                return payload
            if status == "done":
                raise StopIteration
            message, trace = payload
            raise ChildError(save_crash_log(message, _read_log_tail(log) + trace))

        try:
            yield send
        finally:
            child.kill()
            with suppress(OSError):  # flushing fails if the child left input unread
                child.stdin.close()  # type: ignore[union-attr]


def iterate(function: str, *arguments: Any) -> Generator[Any, None, None]:
    """Run the function `module:name` in a child process, and yield the items that it yields."""
    with spawn(function, *arguments) as send, suppress(StopIteration):
        while True:
            yield send(None)


def call(function: str, *arguments: Any) -> None:
    """Run the function `module:name` in a child process, and wait until it ends."""
    list(iterate(function, *arguments))


def error_summary(error: BaseException) -> str:
    """Return an exception's message as one short line."""
    return " ".join(str(error).split())[-400:] or type(error).__name__


def log_error(error: BaseException) -> str:
    """Save the traceback to a file, and return a one-line message that names the file."""
    if isinstance(error, ChildError):  # its message already names the child's log
        return str(error)
    return save_crash_log(error_summary(error), "".join(traceback.format_exception(error)))


def _read_log_tail(log: BinaryIO) -> str:
    log.seek(max(0, log.seek(0, os.SEEK_END) - MAX_LOG_BYTES))
    return log.read().decode(errors="replace")


def _exit_error(status: int, log: BinaryIO) -> ChildError:
    output = _read_log_tail(log)
    before_stack_dump = re.split("Fatal Python error|Windows fatal exception", output)[0]
    last_lines = " | ".join(before_stack_dump.strip().splitlines()[-3:])[-400:]
    fault = signal.Signals(-status).name if status < 0 else _WINDOWS_FAULTS.get(status)
    cause = f"died of {fault}" if fault else f"exited with status {status}"
    killed = status in (-9, _NO_MEMORY)
    hint = ", as when memory runs out" if killed else ""
    message = f"the child process {cause}{hint}. {last_lines}".strip()
    error_type = KilledError if killed else ChildError
    return error_type(save_crash_log(message, output) if output else message)


def iterate_here(function: str, arguments: tuple[Any, ...]) -> Generator[Any, Any, None]:
    """Call the function `module:name` in this process, and yield its items if it has any."""
    result = resolve_name(function)(*arguments)
    yield from result if isinstance(result, Iterator) else ()


def _exit_with_parent(parent: int) -> None:
    """On Linux, exit when the parent does, even if it is killed.

    On other systems the child exits when it next tries to reply.
    """
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        if os.getppid() != parent:
            sys.exit()


def serve() -> None:
    """Run the child's main loop: read a call from standard input, and reply with its items."""
    _exit_with_parent(int(sys.argv[2]))
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent handles Ctrl-C and kills the child
    # Libraries print to standard output, so replies use a separate file descriptor.
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    faulthandler.enable()

    def reply(status: str, value: Any) -> None:
        pickle.dump((status, value), replies, pickle.HIGHEST_PROTOCOL)
        replies.flush()

    try:
        items = iterate_here(*pickle.load(sys.stdin.buffer))
        reply("item", next(items))
        while sys.stdin.buffer.peek():  # type: ignore[union-attr]
            reply("item", items.send(pickle.load(sys.stdin.buffer)))
    except StopIteration:
        reply("done", None)
    except Exception as error:
        reply("failed", (error_summary(error), traceback.format_exc()))
