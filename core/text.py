"""Formats names and quantities as text for people."""

import difflib
from collections.abc import Iterable

MIB = 1 << 20


def printable(text: str) -> str:
    """Escapes control characters, so that text that a job chose is safe for a terminal or a log."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)


def percent(share: float) -> str:
    return f"{share:.1%}" if 0 < share < 0.095 else f"{share:.0%}"


def count(number: int, noun: str) -> str:
    return f"{number} {noun}" if number == 1 else f"{number} {noun}s"


def duration(seconds: float) -> str:
    for unit, size in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:.0f} {unit}"
    return f"{seconds:.1f} s" if seconds < 9.95 else f"{seconds:.0f} s"


def step_time(seconds: float) -> str:
    """Formats the time of a step or a phase, as in `412 ms` or `1.25 s`."""
    return f"{figure(1000 * seconds)} ms" if seconds < 0.9995 else f"{figure(seconds)} s"


def rate_text(per_s: float, noun: str = "") -> str:
    """Formats a rate in the shortest unit of time that holds one, as in `3 a minute` or `40 requests a second`."""
    unit, seconds = ("a second", 1) if per_s >= 1 else ("a minute", 60) if per_s >= 1 / 60 else ("an hour", 3600)
    number = figure(per_s * seconds)
    return f"{number} {noun}{'' if number == '1' else 's'} {unit}" if noun else f"{number} {unit}"


def size(size_bytes: int) -> str:
    units = (("TiB", 1 << 40), ("GiB", 1 << 30), ("MiB", MIB))
    unit, scale = next(((unit, scale) for unit, scale in units if size_bytes >= scale), ("KiB", 1 << 10))
    return f"{figure(size_bytes / scale)} {unit}"


def link_text(speed_gts: float | None, width: int | None) -> str:
    """Formats a PCIe link, as in `16 GT/s x8`. What is unknown is left out."""
    return f"{f'{speed_gts:g} GT/s' if speed_gts else ''} {f'x{width}' if width else ''}".strip()


def some_of(names: Iterable[str], most: int = 4) -> str:
    """Lists the first `most` names, and counts the rest."""
    listed = list(names)
    return ", ".join(listed[:most]) + (f" and {len(listed) - most} more" if len(listed) > most else "")


def figure(value: float) -> str:
    """Formats a number with three significant digits, never with an exponent."""
    if abs(value) >= 100 or value == int(value):
        return f"{value:.0f}"
    return f"{value:.3g}" if abs(value) >= 0.001 else f"{value:.6f}"


def unknown_name(what: str, name: str, known: Iterable[str]) -> str:
    """Returns the message for a misspelt name. It offers the nearest known name, or else all of them."""
    names = sorted(known)
    close = difflib.get_close_matches(name, names, n=1)
    hint = f"did you mean {close[0]}?" if close else f"choose from {', '.join(names)}"
    return f"unknown {what} '{printable(name)}'; {hint}"
