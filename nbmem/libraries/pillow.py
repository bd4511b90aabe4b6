"""PIL's images, whose pixels are in an object that does not tell their size."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from nbmem.heap import Allocation, Extent, Reader, no_address, safe_access
from nbmem.libraries import Library, is_from

_BYTES_PER_PIXEL = {"1": 1, "L": 1, "P": 1, "I;16": 2, "I;16L": 2, "I;16B": 2, "I;16N": 2}  # The rest take 4.


class Pillow(Library):
    module = "PIL.Image"

    def reader_for(self, cls: type) -> Reader | None:
        is_pixels = not safe_access.is_heap_type(cls) and safe_access.class_name(cls) == "ImagingCore"
        return PixelReader() if is_pixels else None

    def describe(self, obj: Any) -> str | None:
        pixels = _pixels(obj)
        return None if pixels is None else "{} image {}x{}".format(pixels.mode, *pixels.size)

    def is_opaque(self, cls: type) -> bool | None:
        return False if is_from(cls, "PIL") else None

    def can_pickle(self, obj: Any) -> bool | None:
        return None if _pixels(obj) is None else True

    def shorten_path(self, root: str, objects: list[Any], steps: list[str], at: int, holder: Any) -> None:
        if _pixels(holder) is objects[at + 1]:
            steps[at] = ""


def _pixels(obj: object) -> Any:
    """None unless it is an image that has been loaded."""
    if not safe_access.is_instance(obj, "PIL.Image", "Image"):
        return None
    found = (safe_access.attribute(obj, name) for name in ("_im", "im"))
    return next((each for each in found if safe_access.type_name(each) == "ImagingCore"), None)


class PixelReader(Reader):
    has_allocations = True

    def allocations(self, obj: Any) -> Iterator[Allocation]:
        width, height = obj.size
        if nbytes := width * height * _BYTES_PER_PIXEL.get(obj.mode, 4):
            yield Allocation.at("pixels", Extent("cpu", no_address(obj), nbytes, own=True))
