"""pyplot, which keeps every figure until it is closed."""

from __future__ import annotations

from typing import Any

from nbmem import wording
from nbmem.heap import Reader, gc_queries
from nbmem.heap.safe_access import attribute, is_instance, loaded, subclasses
from nbmem.heap.walk import COMPOSITE, Walk
from nbmem.libraries import Library, RegistryAdvice, derives_from, is_from

_FIGURE_MANAGER = ("matplotlib.backend_bases", "FigureManagerBase")


class Matplotlib(Library):
    module = "matplotlib._pylab_helpers"

    def reader_for(self, cls: type) -> Reader | None:
        """The ticks, labels and transforms of one plot are some 2,000 objects."""
        return COMPOSITE if derives_from(cls, "matplotlib.axes", "Axes") else None

    def is_opaque(self, cls: type) -> bool | None:
        return False if is_from(cls, "matplotlib") else None  # Its caches of fonts belong to no figure.

    def registry_advice(self, objects: list[Any], dropped_note: str) -> RegistryAdvice | None:
        managers = [obj for obj in objects if is_instance(obj, *_FIGURE_MANAGER)]
        if not managers:
            return None
        figures = wording.count(len(managers), "figure")
        numbers = sorted(attribute(each, "num") for each in managers)
        return RegistryAdvice(
            summary=f"pyplot keeps every figure until you close it, and has {figures} open with no name.",
            advice="Call `plt.close(fig)` after saving each one.",
            label=f"Close {figures}",
            items=managers,
            release=loaded(self.module, "Gcf").destroy,
            loses="the figures",
            code=f"import gc, matplotlib.pyplot as plt; [plt.close(n) for n in {numbers}]; gc.collect()",
        )


def unwalked_axes(walk: Walk) -> list[object]:
    cls = loaded("matplotlib.axes", "Axes")
    found = gc_queries.instances(subclasses(cls)) if cls else []
    return [each for each in found if id(each) not in walk.index]
