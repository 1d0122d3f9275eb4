"""Tells whether two lines of one kernel log are surely from the same machine.

Intake has sorted the lines by the host labels that it knows. A log may have other labels, so two lines count as one
machine's only if the text around their messages differs in nothing but time and level, and no heading parts them.
"""

import re
from collections import deque
from typing import NamedTuple

from stallwatch.probes.files.log_times import MONTH, WEEKDAY
from stallwatch.probes.files.reader import MAX_LINE_CHARS, Block

_CLOCK = r"\d\d:\d\d:\d\d(?:[.,]\d{1,9})?"
_TIME = (
    rf"(?:\d{{4}}[-/]\d\d[-/]\d\d[T ]|\b(?:{WEEKDAY} )?{MONTH} +\d\d?,? (?:\d{{4}} )?(?:@ )?|(?<![\w:]))"
    rf"{_CLOCK}(?![\d:])(?:Z| ?[+-]\d\d:?\d\d| 20\d\d(?=\]))?"
    r"|(?<![\w.])(?:\d{1,10}\.\d{6,9}|1\d{9}(?:\.\d{3}|\d{3,9})?)(?![\w.])"
    r"|^\d{1,3},\d+,\d+,[-c+](?:,caller=\w+)?;"  # a record of /dev/kmsg
)
_LEVEL = (
    r"<\d{1,3}>|\[ *[TC]\d+\]"
    r"|(?i:(?<![\w-])(?:kernel|kern|emerg|alert|crit(?:ical)?|err(?:or)?|warn(?:ing)?|notice|info|debug)(?![\w-]))"
)
# What the kernel puts before the words by which a reader finds its message.
_DRIVER_TAG = r"(?:NVRM: |nvidia-nvswitch\d+: S|\S{1,32} [0-9a-fA-F]{4,8}:[0-9a-fA-F:.]{5,7}: (?:AER: )?)$"
_HAS_TIME = re.compile(_TIME)
_NOT_OF_THE_MACHINE = re.compile(f"{_TIME}|{_LEVEL}|{_DRIVER_TAG}")
_PLAIN_START = re.compile(rf"(?:kernel: )?(?:\[ *\d+\.\d{{6}}\] )?(?:{_DRIVER_TAG})?")
_UNUSUAL_ROW = re.compile(
    rf"\n(?!\[ *\d+\.\d{{6}}|\[{WEEKDAY} |kernel: |\d+,\d+,\d+,|[ \t]*(?:NVRM: |SUBSYSTEM=|DEVICE=|$)"
    r"|-- (?:Boot|Reboot|Logs begin|Journal begins) )(.+)",
    re.MULTILINE,
)
_TITLE = re.compile(r"[ \t]*(?:[=*_~-]{2}|[#$] |\S+$|(?i:host|hostname|node|server)\b)")
_SURE_TITLE = re.compile(r"[ \t]*(?:[=*_~-]{2}|[#$] |\S+:$|\S+@\S+[#$] |(?i:host|hostname|node|server)\b)")
_MIN_WRAPPED_CHARS = 30


class Origin(NamedTuple):
    """Identifies the machine that a message is from, as far as its log shows."""

    label: str
    """The words around the message that could name a machine."""
    section: int


class Origins:
    """Gives each message of one log its origin. It has to see the lines in their order."""

    def __init__(self) -> None:
        self._block = Block("")
        self._plain = Origin("", 0)
        """That of a line with no label in the present section."""
        self._unusual_rows: deque[tuple[int, str]] | None = None
        """Those of the block that have not been passed yet, with their offsets. They are found when first needed."""
        self._fault_line: tuple[str, str] | None = None
        """The start and the removed timestamp of a line with a fault in this section."""
        self._fault_offset = 0
        self.doubtful_heading: int | None = None
        """The line of the present section's heading, if that could also be the rest of a wrapped line."""

    def begin(self, block: Block) -> None:
        """Goes on to the log's next block."""
        self._look_for_heading(len(self._block.text))
        self._block, self._unusual_rows, self._fault_offset = block, None, -1

    def at(self, offset: int, *, is_fault: bool) -> Origin:
        """Returns the origin of the message that begins at this offset."""
        block = self._block
        if block.has_syslog_headers:
            return self._plain
        start, unknown = block.before(offset), block.unknown_prefix(offset)
        if not block.names_host:
            self._look_for_heading(offset - len(start))
            if is_fault and not self._fault_line:
                self._fault_line, self._fault_offset = (start, block.removed_time(offset)), offset
        if not unknown and _PLAIN_START.fullmatch(start):
            return self._plain
        around = [unknown, start]
        if f"{unknown}{start}".count('"') % 2:  # the message is a quoted field, and others may follow it
            around.append(block.text[offset : offset + MAX_LINE_CHARS].partition("\n")[0].partition('"')[2])
        words = re.findall(r"\w+", " ".join(_NOT_OF_THE_MACHINE.sub(" ", text) for text in around))
        return self._plain._replace(label=" ".join(words))

    def _look_for_heading(self, end: int) -> None:
        """Begins a new section if a heading stands before `end`. Only one that follows a fault matters."""
        if not self._fault_line or self._block.has_syslog_headers:
            return
        if self._unusual_rows is None:
            rows = _UNUSUAL_ROW.finditer(f"\n{self._block.text}")
            self._unusual_rows = deque((row.start(), row[1][:MAX_LINE_CHARS]) for row in rows)
        while self._unusual_rows and self._unusual_rows[0][0] < end:
            offset, text = self._unusual_rows.popleft()
            if offset > self._fault_offset and self._is_heading(offset, text, *self._fault_line):
                self._plain, self._fault_line = Origin("", self._plain.section + 1), None
                follows_long_row = offset > 0 and len(self._block.before(offset - 1)) >= _MIN_WRAPPED_CHARS
                is_doubtful = follows_long_row and not _SURE_TITLE.match(text)
                self.doubtful_heading = self._block.line_at(offset) if is_doubtful else None
                return

    def _is_heading(self, offset: int, text: str, fault_start: str, fault_time: str) -> bool:
        """Returns whether the row looks like a title, or lacks the time that the log's own lines have."""
        removed_time = self._block.removed_time(offset)
        if removed_time and fault_start.startswith("kernel"):  # another program's line in a syslog
            return False
        if _TITLE.match(text) and "=" not in text.split()[0].lstrip("="):
            return True
        if text[0].isspace():  # a further line of a long message
            return False
        if _HAS_TIME.search(fault_start):
            return not _HAS_TIME.search(text)
        return bool(fault_time) and not removed_time
