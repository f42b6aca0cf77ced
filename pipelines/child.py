"""Running a function in a child process: engines and exporters may crash, and hoard memory."""

import ctypes
import importlib
import os
import pickle
import signal
import subprocess
import sys
import tempfile
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any, BinaryIO

ROOT = Path(__file__).resolve().parent.parent
# -P keeps the user's folder, which may be a checkpoint with code in it, off the import path.
_START = "import sys; sys.path.append(sys.argv[1]); from pipelines.child import serve; serve()"
_PR_SET_PDEATHSIG = 1


class ChildError(Exception):
    """The child failed; the message says how."""


class KilledError(ChildError):
    """From outside, which says nothing of what it was doing."""


def stream(function: str, *arguments: Any) -> Generator[Any, None, None]:
    """Call `module:name` in a child, and yield whatever it yields.

    The two take turns: thread pools that share cores slow each other more than overlap gains.
    """
    command = [sys.executable, "-P", "-c", _START, str(ROOT), str(os.getpid())]
    with (
        tempfile.TemporaryFile() as log,
        subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log
        ) as child,
    ):
        assert child.stdin and child.stdout
        try:
            pickle.dump((function, arguments), child.stdin)
            child.stdin.flush()
            while True:
                kind, value = pickle.load(child.stdout)
                if kind == "failed":
                    raise ChildError(value)
                if kind == "done":
                    return
                yield value
                child.stdin.write(b".")
                child.stdin.flush()
        except (EOFError, pickle.UnpicklingError, BrokenPipeError):
            raise _death(child.wait(), log) from None
        finally:
            child.kill()


def call(function: str, *arguments: Any) -> None:
    for _ in stream(function, *arguments):
        pass


def summary(error: BaseException) -> str:
    """An engine's exception on one line."""
    return " ".join(str(error).split())[-400:] or type(error).__name__


def _death(status: int, log: BinaryIO) -> ChildError:
    log.seek(0)
    last_words = " | ".join(log.read().decode(errors="replace").strip().splitlines()[-3:])[-400:]
    how = (
        f"exited with status {status}" if status >= 0 else f"died of {signal.Signals(-status).name}"
    )
    kind, hint = (KilledError, ", as when memory runs out") if status == -9 else (ChildError, "")
    return kind(f"the child process {how}{hint}. {last_words}".strip())


def results(function: str, arguments: tuple[Any, ...]) -> Iterator[Any]:
    module, name = function.split(":")
    result = getattr(importlib.import_module(module), name)(*arguments)
    return result if isinstance(result, Iterator) else iter(())


def _end_with(parent: int) -> None:
    """Even if that is killed outright. On other systems a child ends at its next reply."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        if os.getppid() != parent:
            sys.exit()


def serve() -> None:
    _end_with(int(sys.argv[2]))
    # Libraries print to standard output, so the replies take another descriptor.
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)

    def reply(kind: str, value: Any) -> None:
        pickle.dump((kind, value), replies, pickle.HIGHEST_PROTOCOL)
        replies.flush()

    try:
        for item in results(*pickle.load(sys.stdin.buffer)):
            reply("item", item)
            if not sys.stdin.buffer.read(1):
                return
    except Exception as error:
        reply("failed", summary(error))
    else:
        reply("done", None)
