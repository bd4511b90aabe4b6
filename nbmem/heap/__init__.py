"""The graph of objects that hold buffers. It knows CPython, and no library: see `adapters`."""
