"""Calling native code that recurses as deeply as its input is long."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

Result = TypeVar("Result")
# Windows allows a thread less than 256 MiB. Only the pages that are touched take memory.
STACK_BYTES = 255 << 20


def with_large_stack(function: Callable[[], Result]) -> Result:
    """Call `function` in a thread of its own, since a stack overflow would end the process."""
    with ThreadPoolExecutor(1) as pool:
        usual = threading.stack_size(STACK_BYTES)
        try:
            result = pool.submit(function)
        finally:
            threading.stack_size(usual)
        return result.result()
