"""Sizes, counts and lists, as people read and type them."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Mapping

from nbmem.errors import NbmemError

KIB, MIB, GIB, TIB = 2**10, 2**20, 2**30, 2**40
_SIZE = r"(?i)(\d+(?:\.\d*)?|\.\d+)\s*(?:([kmgt])(?:i?b|i)?|b|bytes?)?"


def size(nbytes: int | None) -> str:
    if nbytes is None:
        return "unknown"
    for unit, name in ((TIB, "TiB"), (GIB, "GiB"), (MIB, "MiB"), (KIB, "KiB")):
        amount = nbytes / unit
        if abs(amount) >= 0.9995:
            return f"{amount:.1f} {name}" if abs(amount) < 9.95 or unit >= GIB else f"{amount:.0f} {name}"
    return f"{nbytes} B"


def about(is_estimate: bool) -> str:
    """What goes before a size."""
    return "about " if is_estimate else ""


def change(nbytes: int) -> str:
    return ("+" if nbytes >= 0 else "") + size(nbytes)


def parse_size(text: str) -> int:
    """Read '512mb' or '1.5 GiB'. Every unit is a power of 1024, as in nvidia-smi and docker."""
    match = re.fullmatch(_SIZE, text.strip())
    if not match:
        raise NbmemError(f"{text!r} is not a size. Write it like 512MiB or 1.5GiB.")
    power = "bkmgt".index((match[2] or "b").lower())
    return int(float(match[1]) * 1024**power)


def parse_limit(text: str, whole: int) -> int:
    """A size, or a percentage of `whole`. It refuses what could be read in two ways."""
    text = text.strip()
    if share := re.fullmatch(r"(\d+(?:\.\d+)?)\s*%", text):
        if not 1 <= float(share[1]) <= 100:
            raise NbmemError(f"{text} is not a share of RAM. Give 1% to 100%, as in 90%.")
        return int(whole * float(share[1]) / 100)
    if "," in text:
        raise NbmemError(
            f"{text} is ambiguous: is the comma a decimal point? Write it like 1.5GiB or 1500MiB."
        )
    nbytes = parse_size(text)
    if text[-1] in "0123456789." and nbytes < 10**7:
        raise NbmemError(f"{text} is ambiguous. Add a unit, as in {text}GiB, {text}MiB or {text}%.")
    if nbytes < MIB:
        raise NbmemError(f"{text} is too small for any kernel. Write it like 12GiB, or use off.")
    return nbytes


def parse_budget(value: float | str) -> int:
    """A size that may be zero. A small number with no unit was probably not meant as bytes."""
    text = str(value).strip()
    if type(value) is str and text.replace(".", "").isdigit() and 0 < float(text) < 10_000:
        raise NbmemError(f"{text} is ambiguous. Add a unit, as in {text}MiB or {text}B.")
    return parse_size(f"{value:.0f}" if isinstance(value, float) else text)


def duration(seconds: float) -> str:
    if seconds < 1:
        return f"{seconds * 1000:.0f} ms"
    if seconds < 120:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.1f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def listing(words: Iterable[str], most: int = 4) -> str:
    """'a, b and c', cut short after `most` words."""
    unique = list(dict.fromkeys(words))
    if len(unique) > most:
        unique = [*unique[: most - 1], f"{len(unique) - most + 1} more"]
    return " and ".join(filter(None, [", ".join(unique[:-1]), *unique[-1:]]))


def code(words: Iterable[str]) -> str:
    """A listing of names or paths. The displays set text between backticks as code."""
    return listing(f"`{word}`" for word in words)


def device_name(device: str) -> str:
    return "RAM" if device == "cpu" else device


def where_on(device: str, among: Collection[str]) -> str:
    """' in RAM' or ' on gpu:0', to follow a size. It is empty if RAM is the only device."""
    if device != "cpu":
        return f" on {device}"
    return " in RAM" if len(among) > 1 else ""


def gpus_first(devices: Iterable[str]) -> list[str]:
    return sorted(dict.fromkeys(devices), key=lambda name: name == "cpu")


def by_device(sizes: Mapping[str, int], gpu: str = "") -> str:
    """'2.0 GiB on gpu:0 and 40 MiB of RAM', never their sum. The device `gpu` is called 'GPU memory'."""
    places = {"cpu": "of RAM", gpu: "of GPU memory"}
    parts = [f"{size(sizes[name])} {places.get(name, f'on {name}')}" for name in _worth_naming(sizes)]
    return listing(parts, len(parts)) or "nothing"


def amount(sizes: Mapping[str, int]) -> str:
    """Like `by_device`, but just the size if it is all on one device."""
    return by_device(sizes) if len(_worth_naming(sizes)) > 1 else size(max(sizes.values(), default=0))


def _worth_naming(sizes: Mapping[str, int]) -> list[str]:
    return [name for name in gpus_first(sizes) if sizes[name] * 1000 > sum(sizes.values())]


def where_parked(place: str) -> str:
    return "in RAM" if place == "ram" else "on disk"


def park_command(name: str, to_disk: bool) -> str:
    return f"%mempark {name}{' --disk' if to_disk else ''}"


def holding(holders: list[str], word: str = "hold") -> str:
    """'`a` holds', or '`a` and `b` hold'."""
    return f"{code(holders)} {word}{'' if len(set(holders)) > 1 else 's'}"
