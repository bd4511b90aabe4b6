import ctypes
import importlib.util
import os
import sys

import pytest

# Polars' allocator and TensorFlow's pool have no count to read, so they must give memory back at once.
PROMPT_RETURN = {"_RJEM_MALLOC_CONF": "dirty_decay_ms:0,muzzy_decay_ms:0", "TF_ENABLE_ONEDNN_OPTS": "0"}
needs_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
needs_glibc = pytest.mark.skipif(
    sys.platform != "linux" or not hasattr(ctypes.CDLL(None), "mallinfo2"),
    reason="memory is measured by glibc 2.33 or later",
)


def require(*modules):
    """Skip unless these are installed. With NBMEM_REQUIRE_LIBRARIES, as in CI, fail instead."""
    for module in modules:
        if importlib.util.find_spec(module) is None:
            end = pytest.fail if os.environ.get("NBMEM_REQUIRE_LIBRARIES") else pytest.skip
            end(f'{module} is not installed. Run: pip install -e ".[test,test-libraries]"')
