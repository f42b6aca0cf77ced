"""These marks skip the tests that can run only on some operating systems."""

import sys

import pytest

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
not_on_windows = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX")
