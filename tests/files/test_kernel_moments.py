"""The times at which a kernel log's faults began, for a timeline."""

from stallwatch.probes.files.log_times import time_of
from stallwatch.probes.files.reader import Block
from stallwatch.probes.files.system.kernel_messages import KernelMessages
from support.files import dmesg, xid
from support.wrappers import clock


def at(seconds):
    return f"[Fri Dec 25 {clock(seconds)} 2026] "


def moments(text):
    reader = KernelMessages("log")
    reader.feed(Block(text))
    return reader.finish().moments


def xids_at(*seconds):
    return "".join(f"{at(second)}{xid(79)}\n" for second in seconds)


def test_a_gap_of_over_a_minute_begins_a_bout():
    assert moments(xids_at(0, 50, 110, 171)) == {"log:1": [(time_of(at(0)), "log:1"), (time_of(at(171)), "log:4")]}


def test_a_log_may_come_newest_first():
    assert moments(xids_at(500, 30, 0)) == {"log:1": [(time_of(at(0)), "log:3"), (time_of(at(500)), "log:1")]}


def test_the_first_and_the_latest_bouts_are_kept():
    sources = [source for _, source in moments(xids_at(*range(0, 4000, 100)))["log:1"]]
    assert sources == [f"log:{line}" for line in (1, *range(26, 41))]


def test_an_uptime_is_no_moment():
    assert moments(dmesg(xid(79))) == {}
