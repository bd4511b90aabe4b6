import ctypes
import sys

import pytest

needs_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
needs_glibc = pytest.mark.skipif(
    sys.platform != "linux" or not hasattr(ctypes.CDLL(None), "mallinfo2"),
    reason="memory is measured by glibc 2.33 or later",
)
