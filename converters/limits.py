"""Limit the time and memory that a checkpoint's chat templates and regular expressions take.

A process cannot interrupt its own regular expression or huge allocation, and only Linux enforces a
memory limit. So they are evaluated in one long-lived child process, which the parent monitors and
kills at a limit.
"""

import atexit
import os
import pickle
import threading
import time
from collections.abc import Callable, Generator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, suppress
from typing import Any, TypeVar

import psutil

from converters import child
from converters.errors import InputError

Result = TypeVar("Result")

MAX_MEMORY = 512 << 20
# Each call has an allowance of CPU time that real templates stay far below. Overruns add up, so
# that hundreds of slow renders reach the limit as quickly as one endless render.
SECONDS_PER_CALL, SECONDS_PER_BYTE = 0.02, 1e-5
MAX_OVERRUN = 3.0  # seconds
_POLL_SECONDS = 0.01


class LimitError(InputError):
    """An evaluation exceeded a limit. Retrying on other input would only take as long again."""


def run_limited(
    subject: str, fix: str, function: Callable[..., Result], *arguments: Any, seconds: float = 0
) -> Result:
    """Return `function(*arguments)`, or raise `LimitError` if it takes too much time or memory.

    The error names `subject` and suggests `fix`. `seconds` is added to the call's allowance.
    The function's module must be quick to import, and the function may raise only `InputError`.
    """
    try:
        result = _EVALUATOR.evaluate(pickle.dumps((function, arguments)), seconds)
    except TimeoutError:
        raise LimitError(f"{subject} takes over {MAX_OVERRUN:g} s of CPU time. {fix}.") from None
    except MemoryError:
        raise LimitError(f"{subject} takes over {MAX_MEMORY >> 20} MiB of memory. {fix}.") from None
    except child.ChildError as error:
        raise LimitError(f"{subject} cannot be evaluated ({error}). {fix}.") from None
    if isinstance(result, InputError):
        raise result
    return result


def serve_calls() -> Generator[Any, bytes, None]:
    """Run in the child, and yield each call's result with the CPU time used so far."""
    # On Windows the process that the parent started is only a launcher.
    result: Any = os.getpid()
    while True:
        function, arguments = pickle.loads((yield result, time.process_time()))
        try:
            result = function(*arguments)
        except (InputError, MemoryError) as error:
            result = error


class _Evaluator:
    """This manages the child process, which starts at the first call and again after a kill."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.exit_stack = ExitStack()
        # On Linux a child is killed when the thread that started it exits, so a permanent thread
        # starts it.
        self.thread = ThreadPoolExecutor(1)
        self.process: psutil.Process | None = None
        atexit.register(self.exit_stack.close)

    def evaluate(self, call: bytes, seconds: float) -> Any:
        with self.lock:
            if self.process:
                with suppress(child.ChildError):  # it may have been killed while it was idle
                    return self._call_and_monitor(call, seconds)
            self.thread.submit(self._start).result()
            return self._call_and_monitor(call, seconds)

    def _start(self) -> None:
        self.send = self.exit_stack.enter_context(child.spawn("converters.limits:serve_calls"))
        pid, self.cpu_time = self.send(None)
        self.process = psutil.Process(pid)
        self.overrun = 0.0

    def _call_and_monitor(self, call: bytes, seconds: float) -> Any:
        assert self.process
        allowance = SECONDS_PER_CALL + SECONDS_PER_BYTE * len(call) + seconds
        deadline = self.cpu_time + allowance - self.overrun  # in the child's CPU time
        reply = self.thread.submit(self.send, call)
        try:
            while not wait([reply], _POLL_SECONDS).done:
                with suppress(psutil.NoSuchProcess):  # the reply will say how it died
                    if self.process.memory_info().rss > MAX_MEMORY:
                        raise MemoryError
                    if sum(self.process.cpu_times()[:2]) > deadline + MAX_OVERRUN:
                        raise TimeoutError
            result, self.cpu_time = reply.result()
            self.overrun = max(0.0, self.cpu_time - deadline)
            if isinstance(result, MemoryError):
                raise result
            if self.overrun > MAX_OVERRUN:
                raise TimeoutError
            return result
        except BaseException:
            with suppress(psutil.NoSuchProcess):
                self.process.kill()
            self.process = None
            wait([reply])
            self.exit_stack.close()
            raise


_EVALUATOR = _Evaluator()
