"""The quick check between ticks, on a simulated `/proc`."""

import pytest

from stallwatch.daemon.sampling.quick_check import REMEMBERED_RATES, QuickCheck
from stallwatch.probes.host import Tree
from support.samples import job, rank


class Node:
    def __init__(self, root):
        self.check, self.jobs = QuickCheck(Tree(str(root)), 0.05), job(rank()).jobs
        (one,) = self.jobs[0].ranks
        self.uptime, self.schedstat = root / "proc/uptime", root / f"proc/{one.pid}/task/{one.tid}/schedstat"
        self.schedstat.parent.mkdir(parents=True)
        self.clock = self.running_s = self.queued_s = self.idle_s = 0.0

    def second(self, running=0.9, queued=0.0, idle=3.0):
        self.clock, self.idle_s = self.clock + 1, self.idle_s + idle
        self.running_s, self.queued_s = self.running_s + running, self.queued_s + queued
        self.uptime.write_text(f"{self.clock:.2f} {self.idle_s:.2f}\n")
        self.schedstat.write_text(f"{1e9 * self.running_s:.0f} {1e9 * self.queued_s:.0f} 7\n")
        return self.check.shows_change(self.jobs, self.clock)


@pytest.fixture
def node(tmp_path):
    node = Node(tmp_path)
    assert not any(node.second() for _ in range(5))
    return node


@pytest.mark.parametrize("change", [{"running": 0.8}, {"running": 1.0}, {"queued": 0.07}, {"idle": 2.0}], ids=str)
def test_a_change_shows_once(node, change):
    assert [node.second(**change), node.second(**change)] == [True, False]


def test_a_change_too_small_for_a_stall_does_not_show(node):
    assert not node.second(running=0.87, queued=0.03, idle=2.8)


def test_a_job_that_always_varies_shows_nothing_until_it_has_long_been_even(node):
    node.second(running=0.4)
    assert not any(node.second(running=share) for share in (0.9, 0.5, 0.4, 0.9) * 10)
    assert not any(node.second() for _ in range(REMEMBERED_RATES))
    assert node.second(running=0.5)


def test_a_rank_that_ends_shows_once(node):
    node.schedstat.unlink()
    node.uptime.unlink()
    assert [node.check.shows_change(node.jobs, node.clock + later_s) for later_s in (1, 2)] == [True, False]
