"""A result as a file to attach to a bug report. Results hold names and sizes, and no tensor's values."""

from __future__ import annotations

import json
import os
import platform
import sys
from html import escape
from pathlib import Path

from nbmem import render
from nbmem.errors import NbmemError
from nbmem.readings import Result


def save(result: Result, path: str | os.PathLike[str]) -> None:
    file = Path(path).expanduser()
    if file.suffix.lower() == ".json":
        text = json.dumps(result.to_dict(), indent=1)
    elif file.suffix.lower() in (".html", ".htm"):
        text = _page(result)
    else:
        raise NbmemError(f"nbmem does not save a file like {path}. End its name in .html or .json.")
    try:
        file.write_text(text + "\n", encoding="utf-8", errors="replace")
    except OSError as error:
        raise NbmemError(f"Cannot write {path} ({error.strerror}). Choose another place.") from None


def _page(result: Result) -> str:
    loaded = [name for name in ("nbmem", "torch", "numpy", "IPython") if name in sys.modules]
    versions = [f"{name} {sys.modules[name].__version__}" for name in loaded]
    footer = escape(", ".join([*versions, f"Python {platform.python_version()} on {platform.system()}"]))
    return (
        '<!doctype html><html lang="en"><meta charset="utf-8"><meta name="color-scheme" content="light dark">'
        '<title>nbmem report</title><body style="font:14px system-ui,sans-serif;margin:24px">'
        f'{render.as_html(result)}<p style="opacity:0.75">{footer}</p></body></html>'
    )
