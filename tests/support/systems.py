"""Marks for tests whose means, or whose subject, only some operating systems have."""

import sys

import pytest

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
not_on_windows = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX")
