"""What users can set, with `%config Nbmem.threshold = "16MiB"` or in IPython's config files."""

from __future__ import annotations

from typing import Any

from traitlets import Bool, Float, TraitError, TraitType, Unicode
from traitlets.config import Configurable

from nbmem.errors import NbmemError
from nbmem.wording import GIB, MIB, parse_limit, parse_size


class Size(TraitType):  # type: ignore[type-arg]  # not generic in the oldest supported traitlets
    info_text = "a number of bytes, or text such as '512MiB'"

    def validate(self, obj: Any, value: Any) -> int:
        try:
            return parse_size(f"{value:.0f}" if type(value) is float else str(value))
        except NbmemError as error:
            raise TraitError(str(error)) from None


class GuardSetting(TraitType):  # type: ignore[type-arg]
    info_text = "'on', 'off', or a limit such as '12GiB' or '90%'"

    def validate(self, obj: Any, value: Any) -> str:
        text = {True: "on", False: "off"}[value] if type(value) is bool else str(value).strip()
        try:
            if text.lower() not in ("on", "off"):
                parse_limit(text, whole=GIB)
        except NbmemError as error:
            raise TraitError(str(error)) from None
        return text.lower()


class Nbmem(Configurable):
    """nbmem's settings."""

    threshold = Size(MIB, help="Findings and changes smaller than this are not shown.").tag(config=True)
    undo_limit = Size(64 * GIB, help="The most disk space that saved copies may take.").tag(config=True)
    undo_folder = Unicode("", help="Where saved copies go. Default: your cache folder.").tag(config=True)
    walk_seconds = Float(60, min=0, help="About the longest that a walk may take on an idle machine.").tag(
        config=True
    )
    walk_memory = Size(2 * GIB, help="About the most memory that a walk may take.").tag(config=True)
    guard = GuardSetting("on", help="'on', 'off', or a limit of your own for RAM.").tag(config=True)
    guard_is_hard = Bool(False, help="Also refuse any one allocation that passes the limit.").tag(config=True)
