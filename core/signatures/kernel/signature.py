"""Defines a signature of the kernel's log, which also says when its message counts, and for how long."""

import re
from dataclasses import dataclass
from functools import cached_property

from stallwatch.signatures.signature import Signature

HOUR_S = 3600.0
PCI = r"[0-9a-f]{4,8}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]"
ADDRESS = rf"(?P<address>{PCI})"
TAG = rf"\b[\w-]{{1,32}} {ADDRESS}: "
"""The driver and the address, with which a message on a PCI device begins."""
LINUX = "Linux 6.12: "
OLDER = "; older wordings from public reports"


@dataclass(frozen=True, kw_only=True)
class KernelSignature(Signature):
    """Describes one kind of message of the kernel. Its pattern begins where the message does, and sees one line."""

    live_s: float = 0.0
    """How long after its latest message the daemon reports it; 0 for never. The pattern may then cover no process."""
    min_count: int = 1
    """It counts once this many messages have come within an hour."""
    apart_s: float = 0.0
    """Messages that are closer than this are one for `min_count`."""
    settle_s: float = 0.0
    """Messages so soon after the boot, or after a line that `begun_by` matches, are left out."""
    begun_by: str = ""
    ended_by: str = ""
    """A message that ends the fault. Like `begun_by`, it has the subject's groups and one of the `words`."""
    ending: str = ""
    """What the verdict then adds."""
    ends_jobs: bool = False
    """The harm is done, so it stays a risk after its ending or a boot, but with no drain."""
    is_secondary: bool = False
    """It often follows from another fault, so it is a note where the log shows one."""
    report_end: str = ""
    """The message begins a report of many lines, which goes on until this matches."""
    details: str = ""
    """A pattern for that report, whose groups are further values."""
    within: tuple[str, ...] = ()
    """Its pattern is searched in the reports of these signatures. The first that is found takes their place."""
    of_device: bool = False
    """It counts only if `{address}` or `{below}` is a GPU, a NIC, a drive or a port above one, as `{device}` says."""
    min_count_if_unknown: int | None = None
    """With fewer messages, or with None, a device of unknown kind gets a note. It never gets a drain."""

    @cached_property
    def begin_regex(self) -> re.Pattern[str]:
        return re.compile(self.begun_by or "(?!)")

    @cached_property
    def end_regex(self) -> re.Pattern[str]:
        return re.compile(self.ended_by or "(?!)")
