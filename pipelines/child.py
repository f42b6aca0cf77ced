"""Running a function in a child process: engines and exporters may crash, and hoard memory."""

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


class ChildError(Exception):
    """The child failed; the message says how."""


def stream(function: str, *arguments: Any) -> Generator[Any, None, None]:
    """Call `module:name` in a child, and yield whatever it yields."""
    command = [sys.executable, "-P", "-c", _START, str(ROOT)]
    with (
        tempfile.TemporaryFile() as log,
        subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log
        ) as child,
    ):
        assert child.stdin and child.stdout
        try:
            pickle.dump((function, arguments), child.stdin)
            child.stdin.close()
            while True:
                kind, value = pickle.load(child.stdout)
                if kind == "failed":
                    raise ChildError(value)
                if kind == "done":
                    return
                yield value
        except (EOFError, pickle.UnpicklingError, BrokenPipeError):
            raise ChildError(_death(child.wait(), log)) from None
        finally:
            child.kill()


def call(function: str, *arguments: Any) -> None:
    for _ in stream(function, *arguments):
        pass


def summary(error: BaseException) -> str:
    """An engine's exception on one line."""
    return " ".join(str(error).split())[-400:] or type(error).__name__


def _death(status: int, log: BinaryIO) -> str:
    log.seek(0)
    last_words = " | ".join(log.read().decode(errors="replace").strip().splitlines()[-3:])[-400:]
    how = (
        f"exited with status {status}" if status >= 0 else f"died of {signal.Signals(-status).name}"
    )
    hint = ", as when memory runs out" if status == -9 else ""
    return f"the child process {how}{hint}. {last_words}".strip()


def serve() -> None:
    # Libraries print to standard output, so the replies take another descriptor.
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)

    def reply(kind: str, value: Any) -> None:
        pickle.dump((kind, value), replies, pickle.HIGHEST_PROTOCOL)
        replies.flush()

    function, arguments = pickle.load(sys.stdin.buffer)
    module, name = function.split(":")
    try:
        result = getattr(importlib.import_module(module), name)(*arguments)
        for item in result if isinstance(result, Iterator) else ():
            reply("item", item)
    except Exception as error:
        reply("failed", summary(error))
    else:
        reply("done", None)
