"""Calling native code that recurses as deeply as its input is long."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

Result = TypeVar("Result")
# llama.cpp's tokenizer and llguidance's compiler take at most half as much on x86-64.
STACK_PER_CHARACTER = 1 << 10
SHALLOW = 256  # characters, for which any stack has room
USUAL_MIB, MOST_MIB = 8, 255  # Windows allows a thread less than 256 MiB


def with_stack_for(characters: int, function: Callable[[], Result]) -> Result:
    """Call `function` in a thread whose stack is large enough to recurse over so many characters,
    since an overflow would end the process."""
    if characters <= SHALLOW:  # a prompt may be thousands of short texts, and threads start slowly
        return function()
    mebibytes = min(USUAL_MIB + (STACK_PER_CHARACTER * characters >> 20), MOST_MIB)
    with ThreadPoolExecutor(1) as pool:
        usual = threading.stack_size(mebibytes << 20)
        try:
            result = pool.submit(function)
        finally:
            threading.stack_size(usual)
        return result.result()
