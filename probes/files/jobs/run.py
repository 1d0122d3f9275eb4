"""Holds the events of one start of a job, and tells when it timed out or was ended from outside."""

import re
from dataclasses import dataclass, field
from functools import cached_property

from stallwatch.probes.files.jobs.errors import Error
from stallwatch.probes.files.jobs.launchers import STOP_SIGNALS, Exit, Mark
from stallwatch.probes.files.jobs.timeouts import Report

_STOPS = {"TIME LIMIT|RUNLIMIT|walltime": "its time limit", "PREEMPT": "a preemption", "REQUEUE": "a requeue"}
_STOPS |= {"CANCELLED|job killed": "a cancel", "KeyboardInterrupt|Ctrl-C|SIGINT": "Ctrl-C"}


@dataclass
class Run:
    """Holds the events of one start of a job, in the order of its log."""

    errors: list[Error] = field(default_factory=list)
    reports: list[Report] = field(default_factory=list)
    exits: list[Exit] = field(default_factory=list)
    marks: list[Mark] = field(default_factory=list)

    @cached_property
    def stop_line(self) -> int | None:
        """The line at which the job was ended from outside. All failures after it follow from that.

        One launcher may be told to end because another node has failed, whose lines may come later.
        """
        failures = (one for one in self.exits if one.pid and one.signal not in (*STOP_SIGNALS, "SIGKILL"))
        last_failure = max((one.line.number for one in failures), default=0)
        stops = [error.number for error in self.errors if error.text.startswith("KeyboardInterrupt")]
        stops += (one.line.number for one in self.marks if one.kind == "cancelled")
        stops += (one.line.number for one in self.marks if one.kind == "signalled" and one.line.number > last_failure)
        stops += (one.line.number for one in self.exits if one.signal == "SIGINT")
        return min(stops, default=None)

    def stop_reason(self) -> str:
        """Returns what ended the job from outside."""
        text = " ".join([*(one.line.text for one in self.marks), *(one.text for one in self.errors)])
        return next((reason for words, reason in _STOPS.items() if re.search(words, text)), "a signal")

    @cached_property
    def timeout_line(self) -> int | None:
        """The line of its first timeout."""
        of_errors = (one.number for one in self.errors if one.cause == "timeout")
        return min((*(one.line.number for one in self.reports), *of_errors), default=None)

    def is_before_stop(self, number: int) -> bool:
        return self.stop_line is None or number <= self.stop_line

    def is_after_timeout(self, number: int) -> bool:
        return self.timeout_line is not None and number >= self.timeout_line
