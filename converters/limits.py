"""Limits of time and memory on what a checkpoint makes us evaluate: templates and patterns.

Nothing can interrupt a regular expression or a huge allocation from inside, and only Linux enforces
a limit on memory. So the work is done in one long-lived child process, which is watched and killed.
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

MOST_MEMORY = 512 << 20
# Each call has an allowance of CPU time that real templates stay far below. Overruns add up, so
# that hundreds of slow renders are refused as soon as an endless one is.
SECONDS_PER_CALL, SECONDS_PER_BYTE = 0.02, 1e-5
MOST_OVERRUN = 3.0
_POLL_SECONDS = 0.01


class LimitError(InputError):
    """An evaluation went past a limit. Trying it on other input would only take as long again."""


def limited(
    what: str, cure: str, function: Callable[..., Result], *arguments: Any, seconds: float = 0
) -> Result:
    """Return `function(*arguments)`, or refuse `what` if that takes too much time or memory.

    The function's module must be quick to import, and it may raise only `InputError`. `seconds` is
    added to its allowance.
    """
    try:
        result = _EVALUATOR.evaluate(pickle.dumps((function, arguments)), seconds)
    except TimeoutError:
        raise LimitError(f"{what} takes over {MOST_OVERRUN:g} s of CPU time. {cure}.") from None
    except MemoryError:
        raise LimitError(f"{what} takes over {MOST_MEMORY >> 20} MiB of memory. {cure}.") from None
    except child.ChildError as error:
        raise LimitError(f"{what} cannot be evaluated ({error}). {cure}.") from None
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
    """The child process, which starts at the first call and again after it was killed."""

    def __init__(self) -> None:
        self.lock, self.running = threading.Lock(), ExitStack()
        # On Linux a child ends with the thread that started it, and this one lasts.
        self.thread = ThreadPoolExecutor(1)
        self.process: psutil.Process | None = None
        atexit.register(self.running.close)

    def evaluate(self, call: bytes, seconds: float) -> Any:
        with self.lock:
            if self.process:
                with suppress(child.ChildError):  # it may have been killed while it was idle
                    return self._watched(call, seconds)
            self.thread.submit(self._start).result()
            return self._watched(call, seconds)

    def _start(self) -> None:
        self.send = self.running.enter_context(child.started("converters.limits:serve_calls"))
        pid, self.clock = self.send(None)
        self.process, self.overrun = psutil.Process(pid), 0.0

    def _watched(self, call: bytes, seconds: float) -> Any:
        assert self.process
        # The child's CPU time at which this call has used its allowance, less earlier overruns.
        due = self.clock + SECONDS_PER_CALL + SECONDS_PER_BYTE * len(call) + seconds - self.overrun
        reply = self.thread.submit(self.send, call)
        try:
            while not wait([reply], _POLL_SECONDS).done:
                with suppress(psutil.NoSuchProcess):  # the reply will say how it died
                    if self.process.memory_info().rss > MOST_MEMORY:
                        raise MemoryError
                    if sum(self.process.cpu_times()[:2]) > due + MOST_OVERRUN:
                        raise TimeoutError
            result, self.clock = reply.result()
            self.overrun = max(0.0, self.clock - due)
            if isinstance(result, MemoryError):
                raise result
            if self.overrun > MOST_OVERRUN:
                raise TimeoutError
            return result
        except BaseException:
            with suppress(psutil.NoSuchProcess):
                self.process.kill()
            self.process = None
            wait([reply])
            self.running.close()
            raise


_EVALUATOR = _Evaluator()
