"""Removes what terminals and web pages leave in text: escape sequences, carriage returns, entities and padding."""

import html
import re
from dataclasses import replace

from stallwatch.probes.files.intake.lines import PADDED, SPELLED, Lines

ESCAPE = re.compile(r"\x1b(?:\[[0-?]*[!-/]*[@-~]|\][^\x07\x1b\n]{0,256}(?:\x07|\x1b\\)|[()][A-Z0-9]|[=>78M])")
CONTROL = re.compile("|".join(map(re.escape, ("\x1b", "\r", *SPELLED))))
_SPELLINGS = {"^[[": "\x1b[", "#033[": "\x1b[", "\u241b[": "\x1b[", "^M\n": "\n", "#011": "\t", "#015": "\r"}


def may_have_controls(lines: Lines) -> bool:
    return "\x1b" in lines.text or "\r" in lines.text or not lines.words.isdisjoint(SPELLED)


def without_controls(lines: Lines) -> Lines:
    """Removes colours and other control characters, whether they are raw or spelled out."""
    if "\x1b" in lines.text or "\r" in lines.text:  # first, so that only the cleaned text is searched for words
        lines = _with_text(lines, ESCAPE.sub("", lines.text).replace("\r", " "))
    if lines.words.isdisjoint(SPELLED):
        return lines
    text = lines.text
    for spelling in filter(lines.words.__contains__, _SPELLINGS):
        text = text.replace(spelling, _SPELLINGS[spelling])
    if not lines.words.isdisjoint(("&gt;", "&lt;")) and "</" not in text:  # in XML they are meant
        text = re.sub(r"&(?:lt|gt|amp|quot|#39|#x27);", lambda entity: html.unescape(entity[0]), text)
    return _with_text(lines, ESCAPE.sub("", text).replace("\r", " "))


def _with_text(lines: Lines, text: str) -> Lines:
    return lines if text == lines.text else replace(lines, text=text)


def without_padding(lines: Lines) -> Lines:
    """Returns the lines with no blanks at their ends, which would hide where they were wrapped."""
    if lines.words.isdisjoint(PADDED):
        return lines
    if lines.words.intersection(PADDED) == {" \n"}:  # as in every sample of `perf script`, and much quicker
        return lines.shortened(lines.text.replace(" \n", "\n"))
    *whole, last = lines.rows
    return lines.shortened("\n".join([*map(str.rstrip, whole), last]))
