"""Calling native code that recurses as deeply as its input is long."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

Result = TypeVar("Result")
# llama.cpp's tokenizer and llguidance's compiler take at most half as much on x86-64.
STACK_PER_CHARACTER = 1 << 10
USUAL_MIB, MOST_MIB = 8, 255  # Windows allows a thread less than 256 MiB


def with_stack_for(characters: int, function: Callable[[], Result]) -> Result:
    """Call `function` in a thread whose stack is large enough to recurse over so many characters,
    since an overflow would end the process."""
    mebibytes = min(USUAL_MIB + (STACK_PER_CHARACTER * characters >> 20), MOST_MIB)
    with ThreadPoolExecutor(1) as pool:
        usual = threading.stack_size(mebibytes << 20)
        try:
            result = pool.submit(function)
        finally:
            threading.stack_size(usual)
        return result.result()
