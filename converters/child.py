"""Running a function in a child process: engines and exporters may crash, and hoard memory."""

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

from converters.crash_log import with_log

ROOT = Path(__file__).resolve().parent.parent
# -P keeps the user's folder, which may be a checkpoint with code in it, off the import path.
_START = (
    "import runpy, sys; runpy.run_path(sys.argv[1])['import_own_packages']();"
    "from converters.child import serve; serve()"
)
LONGEST_LOG = 1 << 20
_PR_SET_PDEATHSIG = 1
_NO_MEMORY = 0xC0000017
_WINDOWS_FAULTS = {
    0xC0000005: "an access violation",
    0xC000001D: "an illegal instruction",
    0xC0000409: "an abort",
    _NO_MEMORY: "a failed allocation",
}


class ChildError(Exception):
    """The child failed; the message says how."""


class KilledError(ChildError):
    """From outside, which says nothing of what it was doing."""


@contextmanager
def started(function: str, *arguments: Any, quiet: bool = True) -> Iterator[Callable[[Any], Any]]:
    """Call the generator `module:name` in a child. Gives its `send`.

    The two take turns: thread pools that share cores slow each other more than overlap gains.
    """
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)  # the child may need what we have freed
    command = [sys.executable, "-P", "-c", _START, str(ROOT / "quantkiln.py"), str(os.getpid())]
    with (
        tempfile.TemporaryFile() as log,
        subprocess.Popen(command, stdin=PIPE, stdout=PIPE, stderr=log if quiet else None) as child,
    ):
        unsent = [(function, arguments)]

        def send(value: Any) -> Any:
            assert child.stdin and child.stdout
            try:
                pickle.dump(unsent.pop() if unsent else value, child.stdin)
                child.stdin.flush()
                kind, answer = pickle.load(child.stdout)
            except (EOFError, pickle.UnpicklingError, OSError):  # Windows has EINVAL for EPIPE
                raise _death(child.wait(), log) from None
            if kind == "item":
                return answer
            if kind == "done":
                raise StopIteration
            message, trace = answer
            raise ChildError(with_log(message, _printed(log) + trace))

        try:
            yield send
        finally:
            child.kill()
            with suppress(OSError):  # what a dead child did not read
                child.stdin.close()  # type: ignore[union-attr]


def stream(function: str, *arguments: Any) -> Generator[Any, None, None]:
    with started(function, *arguments) as send, suppress(StopIteration):
        while True:
            yield send(None)


def call(function: str, *arguments: Any) -> None:
    for _ in stream(function, *arguments):
        pass


def summary(error: BaseException) -> str:
    """An engine's exception on one line."""
    return " ".join(str(error).split())[-400:] or type(error).__name__


def logged(error: BaseException) -> str:
    """Return the exception on one line, which names a file that has its traceback."""
    if isinstance(error, ChildError):  # it names the child's own
        return str(error)
    return with_log(summary(error), "".join(traceback.format_exception(error)))


def _printed(log: BinaryIO) -> str:
    log.seek(max(0, log.seek(0, os.SEEK_END) - LONGEST_LOG))
    return log.read().decode(errors="replace")


def _death(status: int, log: BinaryIO) -> ChildError:
    printed = _printed(log)
    own_words = re.split("Fatal Python error|Windows fatal exception", printed)[0]
    last_words = " | ".join(own_words.strip().splitlines()[-3:])[-400:]
    how = (
        f"died of {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"
    )
    how = f"died of {_WINDOWS_FAULTS[status]}" if status in _WINDOWS_FAULTS else how
    starved = status in (-9, _NO_MEMORY)
    kind, hint = (KilledError, ", as when memory runs out") if starved else (ChildError, "")
    message = f"the child process {how}{hint}. {last_words}".strip()
    return kind(with_log(message, printed) if printed else message)


def results(function: str, arguments: tuple[Any, ...]) -> Generator[Any, Any, None]:
    result = resolve_name(function)(*arguments)
    yield from result if isinstance(result, Iterator) else ()


def _end_with(parent: int) -> None:
    """Even if that is killed outright. On other systems a child ends at its next reply."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        if os.getppid() != parent:
            sys.exit()


def serve() -> None:
    _end_with(int(sys.argv[2]))
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends us
    # Libraries print to standard output, so the replies take another descriptor.
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    faulthandler.enable()

    def reply(kind: str, value: Any) -> None:
        pickle.dump((kind, value), replies, pickle.HIGHEST_PROTOCOL)
        replies.flush()

    try:
        items = results(*pickle.load(sys.stdin.buffer))
        reply("item", next(items))
        while sys.stdin.buffer.peek():  # type: ignore[union-attr]
            reply("item", items.send(pickle.load(sys.stdin.buffer)))
    except StopIteration:
        reply("done", None)
    except Exception as error:
        reply("failed", (summary(error), traceback.format_exc()))
