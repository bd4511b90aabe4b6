"""A whole `Library` in one file, for blobs of memory that come straight from malloc."""

import ctypes

from nbmem.heap import Extent, Reader, gc_queries
from nbmem.libraries import Library

libc = ctypes.CDLL(None)
libc.malloc.restype = ctypes.c_void_p
alive = {}  # The bytes at each address, which lets a test measure without nbmem.


class Blob:
    """It stands for another project's class. Its fields are only two numbers, so a plain copy is wrong."""

    def __init__(self, nbytes, fill=0):
        self.address, self.nbytes = libc.malloc(nbytes), nbytes
        ctypes.memset(self.address, fill, nbytes)
        alive[self.address] = nbytes
        self._owner = _Owner(self.address)

    def read(self):
        return ctypes.string_at(self.address, self.nbytes)


class _Owner(int):
    def __del__(self):
        del alive[self]
        libc.free(ctypes.c_void_p(self))


class BlobReader(Reader):
    noun = "blobs"

    def extent(self, obj):
        return Extent("cpu", obj.address, obj.nbytes, own=True, watchable=True)


class Blobs(Library):
    module = __name__

    def reader_for(self, cls):
        return BlobReader() if cls is Blob else None

    def describe(self, obj):
        return f"Blob of {obj.nbytes} bytes" if type(obj) is Blob else None

    def unnamed_objects(self, walk, notes):
        return gc_queries.instances({id(Blob): Blob})

    def reduce(self, obj, file, lender_of):
        return (_load, (file, file.write(obj.address, obj.nbytes), obj.nbytes)) if type(obj) is Blob else None


def _load(file, position, nbytes):
    blob = Blob(nbytes)
    file.read(position, blob.address, nbytes)
    return blob
