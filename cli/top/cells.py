"""Cuts, wraps and formats text by the cells that it takes in a terminal, where a character may be two cells wide."""

import re
from collections.abc import Iterator

from rich.cells import cell_len, chop_cells, set_cell_size
from rich.text import Text

from stallwatch.cli.top.colours import BLUE
from stallwatch.text import printable, step_time

_COMMAND = r"`[^`]*`"
_WORD = re.compile(rf"(?:{_COMMAND}|\S)+")


def fitted(text: Text, width: int) -> Text:
    """Returns the text cut, with an ellipsis, or padded to exactly this many cells."""
    copy = text.copy() if width > 0 else Text()
    copy.truncate(max(0, width), overflow="ellipsis", pad=True)
    return copy


def shortened(name: str, width: int) -> str:
    """Cuts the middle out of a name that is too long, since names that are alike tend to differ at their ends."""
    if cell_len(name) <= width:
        return name
    tail = max(0, width - 1) // 2
    return f"{set_cell_size(name, max(0, width - 1 - tail)).rstrip()}…{set_cell_size(name[::-1], tail).rstrip()[::-1]}"


def _words(text: str, width: int) -> Iterator[str]:
    """Yields the words of a text. A command in backquotes is one word, unless it is longer than a line."""
    for word in _WORD.findall(text):
        for part in word.split() if cell_len(word) > width else [word]:
            yield from chop_cells(part, width) if cell_len(part) > width else [part]


def wrapped(text: str, width: int) -> list[Text]:
    """Wraps a text into lines. Commands are coloured, and kept on one line so that they can be copied."""
    lines, used, width = list[str](), 0, max(2, width)
    for word in _words(printable(text), width):
        if lines and used + 1 + cell_len(word) <= width:
            lines[-1], used = f"{lines[-1]} {word}", used + 1 + cell_len(word)
        else:
            lines.append(word)
            used = cell_len(word)
    whole = Text("\n".join(lines))
    whole.highlight_regex(_COMMAND, f"bold {BLUE}")
    return list(whole.split()) if lines else []


def indented(text: str, width: int, indent: int = 2) -> list[Text]:
    """Wraps a text, with its first line indented and the others further."""
    lines = wrapped(text, width - indent - 2)
    return [Text.assemble(" " * (indent + 2 * bool(index)), line) for index, line in enumerate(lines)]


def share_text(share: float | None) -> str:
    return "-" if share is None else f"{share:.0%}"


def time_text(seconds: float | None) -> str:
    return step_time(seconds) if seconds else "-"


def scaled(value: float | None, unit: str = "") -> str:
    """Formats a number with a decimal prefix, as in `1.5k` or `12 MB/s`."""
    if value is None:
        return "-"
    for prefix in ("", "k", "M", "G", "T"):
        if value < 999.5 or prefix == "T":
            break
        value /= 1000
    number = f"{value:.1f}" if prefix and value < 9.95 else f"{value:.0f}"
    return f"{number} {prefix}{unit}" if unit else number + prefix
