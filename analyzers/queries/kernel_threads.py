"""Tells what kind of work a kernel thread does. That decides which case reports a job's wait behind it."""

import re
from functools import lru_cache
from typing import Literal

from stallwatch.analyzers.loss import ThreadInterval
from stallwatch.samples import Holder

Duty = Literal["interrupts", "memory", "raid", "deferred work"]

_NAMES: dict[Duty, re.Pattern[str]] = {
    # RCU's grace-period thread has next to no work of its own: its time is that of the interrupts that land on it.
    "interrupts": re.compile(r"ksoftirqd/|irq/\d|napi/|backlog_napi|rcu_(sched|preempt)$"),
    "memory": re.compile(r"kswapd\d|kcompactd\d"),
    "raid": re.compile(r"md\w+_(resync|reshape|raid\d)"),
    "deferred work": re.compile(r"kworker/|jbd2/|xfsaild/|loop\d|dmcrypt_write"),
}


def duty_of(holder: Holder) -> Duty | None:
    return _duty_by_name(holder.name) if holder.in_kernel else None


@lru_cache(maxsize=1024)
def _duty_by_name(name: str) -> Duty | None:
    return next((duty for duty, pattern in _NAMES.items() if pattern.match(name)), None)


def holders_for(interval: ThreadInterval, duty: Duty) -> list[Holder]:
    """Returns the kernel threads of one duty that held the CPU while the thread waited."""
    return [holder for holder in interval.rank.holders if holder.in_kernel and duty_of(holder) == duty]
