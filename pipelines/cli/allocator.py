"""This module makes large temporary tensors cheap to allocate.

By default glibc returns each one to the system, and page faults take an eighth of a build's time.
"""

import ctypes
import os
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def reuse_pages() -> None:
    """Make malloc keep freed memory, and torch use transparent huge pages.

    This affects the whole process, so only the command calls it. It must run before torch loads.
    """
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 64 << 20)
        mallopt(_M_TRIM_THRESHOLD, 256 << 20)
