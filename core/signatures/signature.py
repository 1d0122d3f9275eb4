"""Defines a signature: how a message is recognized, and what a verdict then says."""

import re
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from stallwatch.schema.verdicts import Owner

Severity = Literal["note", "risk", "drain"]
"""`drain` is a lasting fault of this node alone. It asks for a drain only in one of the config's `drain_cases`."""


@dataclass(frozen=True, kw_only=True)
class Signature:
    """Describes one kind of message. The sentences may hold the pattern's named groups, as in `{device}`."""

    id: str
    """Recordings store it, so it is never renamed."""
    case: str
    words: tuple[str, ...]
    """Each such message holds one of these strings. Only lines that do are searched for the pattern."""
    pattern: str
    origin: str
    """The program, and the file of its source or the page of its manual, that the wording was checked against."""
    severity: Severity = "risk"
    owner: Owner = "node"
    subject: str
    """What it is about, such as a PCI address. The matches of one case with one subject make one verdict."""
    what: str
    remedy: str
    verify: str

    @cached_property
    def regex(self) -> re.Pattern[str]:
        return re.compile(self.pattern)
