"""What users can set, with `%config Nbmem.threshold = "16MiB"` or in IPython's config files."""

from __future__ import annotations

from typing import Any

from traitlets import TraitError, TraitType, Unicode
from traitlets.config import Configurable

from nbmem.errors import NbmemError
from nbmem.wording import GIB, MIB, parse_size


class Size(TraitType):  # type: ignore[type-arg]  # not generic in the oldest supported traitlets
    info_text = "a number of bytes, or text such as '512MiB'"

    def validate(self, obj: Any, value: Any) -> int:
        try:
            return parse_size(f"{value:.0f}" if type(value) is float else str(value))
        except NbmemError as error:
            raise TraitError(str(error)) from None


class Nbmem(Configurable):
    """nbmem's settings."""

    threshold = Size(MIB, help="Findings and changes smaller than this are not shown.").tag(config=True)
    undo_limit = Size(64 * GIB, help="The most disk space that saved copies may take.").tag(config=True)
    undo_folder = Unicode("", help="Where saved copies go. Default: your cache folder.").tag(config=True)
