"""Some native code recurses as deeply as its input is long, so it is called on a large stack."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

Result = TypeVar("Result")
# llama.cpp's tokenizer and llguidance's compiler need at most half of this on x86-64.
STACK_BYTES_PER_CHARACTER = 1 << 10
SAFE_LENGTH = 256  # in characters; any stack is large enough for these
BASE_STACK_MIB = 8
MAX_STACK_MIB = 255  # Windows limits a thread's stack to less than 256 MiB


def call_with_large_stack(characters: int, function: Callable[[], Result]) -> Result:
    """Call `function` in a thread whose stack can hold a recursion over that many characters.

    A stack overflow would end the whole process.
    """
    # A prompt may consist of thousands of short texts, and threads start slowly.
    if characters <= SAFE_LENGTH:
        return function()
    mebibytes = min(BASE_STACK_MIB + (STACK_BYTES_PER_CHARACTER * characters >> 20), MAX_STACK_MIB)
    with ThreadPoolExecutor(1) as pool:
        previous_size = threading.stack_size(mebibytes << 20)
        try:
            future = pool.submit(function)
        finally:
            threading.stack_size(previous_size)
        return future.result()
