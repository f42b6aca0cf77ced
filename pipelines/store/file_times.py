"""This module reads a file's change time, which, unlike its mtime, cannot be set back."""

import ctypes
import os
import sys
from pathlib import Path

if sys.platform == "win32":
    import msvcrt

    _FILE_BASIC_INFO, _CHANGE_TIME = 0, 3

    def change_time(path: Path) -> int:
        """Ask Windows directly, because Python's `st_ctime` is the creation time there."""
        info = (ctypes.c_int64 * 5)()  # four times, and the attributes
        with path.open("rb") as file:
            handle = ctypes.c_void_p(msvcrt.get_osfhandle(file.fileno()))
            get_info = ctypes.windll.kernel32.GetFileInformationByHandleEx
            if not get_info(handle, _FILE_BASIC_INFO, info, ctypes.sizeof(info)):
                raise ctypes.WinError()
        return int(info[_CHANGE_TIME])

else:

    def change_time(path: Path) -> int:
        return os.stat(path).st_ctime_ns
