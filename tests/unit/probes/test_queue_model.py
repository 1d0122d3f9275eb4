"""The idle share that is worked out from a burst's events. The events come from a simulated queue."""

from collections import deque

import pytest

from stallwatch.probes.bpf.maps import QueueEvent
from stallwatch.probes.probe import Unavailable
from stallwatch.probes.queues.burst import Recorded
from stallwatch.probes.queues.rank import RankWatch
from stallwatch.probes.queues.timeline import DRAINED, FED, RESUMED
from stallwatch.samples import Wait
from support.samples import rank

LAUNCH_NS = 20_000
MS = 1_000_000


class Loop:
    """Makes the events that `queue.bpf.c` would, and knows the GPU's true idle time."""

    def __init__(self):
        self.now = self.busy_ns = self.blocked_ns = self.copied = self.launches = self.called = 0
        self.ends, self.events, self.is_drained = deque([0], maxlen=1024), [], False

    def _record(self, kind, pause_ns=0):
        self.events.append(QueueEvent(self.now, self.blocked_ns, self.copied, pause_ns, self.launches, kind))

    def _enter(self):
        pause_ns = self.now - self.called if self.now - self.called > 2 * MS else 0
        if not self.is_drained and (pause_ns or not self.events or self.now > self.events[-1].at_ns + 20 * MS):
            self._record(FED, pause_ns)

    def _block(self, until, is_sampled=True):
        self.blocked_ns += max(0, until - self.now) * is_sampled
        self.called = self.now = max(self.now, until)

    def launch(self, count, gpu_ms):
        for number in range(count):
            self._enter()
            if self.is_drained:
                self._record(RESUMED)
            self.is_drained, self.launches = False, self.launches + 1
            self._block(self.ends[0] if len(self.ends) == 1024 else 0)
            kernel_ns = round(gpu_ms * MS / count * (0.25, 0.25, 0.5, 3)[number % 4])
            self.ends.append(max(self.now, self.ends[-1]) + kernel_ns)
            self.now, self.busy_ns = self.now + LAUNCH_NS, self.busy_ns + kernel_ns
        return self

    def load(self, ms):
        self.now += ms * MS
        return self

    def sync(self, copied_mb=0, *, asleep=False):
        self._enter()
        self._record(DRAINED)
        copying_ns = copied_mb * MS // 10
        self.is_drained, self.copied, self.busy_ns = True, self.copied + copied_mb * 10**6, self.busy_ns + copying_ns
        self._block(max(self.now, self.ends[-1]) + copying_ns, not asleep)
        return self


def burst(step, watch=None, **fields):
    """Returns what a burst shows of a loop, and the true idle share."""
    loop, watch = Loop(), watch or RankWatch(70)
    for _ in range(40):
        step(loop)
    within = [event for event in loop.events if loop.now / 2 + 7 * MS < event.at_ns < loop.now * 0.8]
    watch.add(rank(**fields), Recorded("libcudart.so.13", within), 0.0, 1.0)
    return watch.describe().feeding, max(0.0, 1 - loop.busy_ns / max(loop.now, loop.ends[-1]))


LOOPS = {
    "a sync and no delay": (lambda loop: loop.launch(500, 50).sync(), 0),
    "a delay before the sync": (lambda loop: loop.launch(500, 50).load(30).sync(), 0),
    "the same delay after the sync": (lambda loop: loop.launch(500, 50).sync().load(30), 0.375),
    "one of each": (lambda loop: loop.launch(500, 50).load(30).sync().load(10), 0.167),
    "a delay that a full queue covers": (lambda loop: loop.launch(1200, 96).load(40), 0),
    "a delay that outlasts a full queue": (lambda loop: loop.launch(4000, 346).load(200), 0.24),
}


@pytest.mark.parametrize("name", LOOPS)
def test_a_rank_with_slack_shows_how_long_its_gpu_idles(name):
    step, expected = LOOPS[name]
    feeding, truth = burst(step)
    assert truth == pytest.approx(expected, abs=0.01)
    assert feeding.idle == pytest.approx(truth, abs=0.02) and feeding.slack > 0.15


def test_one_hiccup_in_a_burst_does_not_expose_a_hidden_delay():
    feeding, _ = burst(lambda loop: loop.launch(500, 50).load(130 if loop.launches == 500 * 25 else 30).sync())
    assert (feeding.idle, feeding.paused) == pytest.approx((0, 0.6), abs=0.01)


def test_with_no_slack_the_idle_time_is_known_only_from_an_earlier_burst():
    def starved(loop):
        return loop.launch(500, 50).load(80).sync()

    assert burst(starved)[0].idle is None
    watch = RankWatch(70)
    burst(LOOPS["a sync and no delay"][0], watch)
    feeding, truth = burst(starved, watch)
    assert (feeding.slack, feeding.paused) == (0, pytest.approx(80 / 90, abs=0.01))
    assert feeding.idle == pytest.approx(truth, abs=0.02) == 40 / 90


def test_earlier_long_kernels_do_not_make_short_ones_look_like_a_busy_gpu():
    watch = RankWatch(70)
    burst(LOOPS["a sync and no delay"][0], watch)
    assert burst(lambda loop: loop.launch(500, 2).sync().load(30), watch)[0].idle > 0.7


def test_the_wait_for_a_large_copy_is_no_slack():
    feeding, _ = burst(lambda loop: loop.launch(500, 20).load(80).sync(copied_mb=100))
    assert (feeding.slack, feeding.idle) == (0, None)


def test_a_wait_that_sleeps_counts_as_slack():
    asleep = (Wait(kind="accelerator", wait_s=0.5),)
    feeding, truth = burst(lambda loop: loop.launch(500, 50).sync(asleep=True).load(30), waits=asleep)
    assert (feeding.slack, feeding.idle) == pytest.approx((0.5, truth), abs=0.02)


def test_no_hit_is_unknown_and_is_tried_again_ever_more_rarely():
    watch, due = RankWatch(70), []
    for now in range(40):
        if watch.is_due(now):
            due.append(now)
            watch.add(rank(), Recorded("libcudart.so.13", []), now, now)
    assert due == [0, 2, 6, 14, 30]
    assert watch.describe().feeding is None and "no launch was seen" in watch.describe().reason


def bursts_in(seconds, is_troubled):
    loop, watch, due = Loop().launch(30_000, 100), RankWatch(70), []
    for now in range(seconds):
        watch.update(now, in_question=True, is_troubled=is_troubled(now))
        if watch.is_due(now):
            due.append(now)
            watch.add(rank(), Recorded("libcudart.so.13", loop.events), now, now + 1)
    return due


def test_bursts_are_spaced_by_their_overhead_but_a_new_loss_gets_one_at_once():
    assert bursts_in(200, lambda now: False) == [0, 131]
    assert bursts_in(100, lambda now: now >= 50) == [0, 50]


def test_a_loss_that_comes_and_goes_does_not_keep_the_probes_on():
    assert len(bursts_in(600, lambda now: now % 2 == 0)) <= 14


def test_a_burst_that_fails_leaves_nothing_waiting_for_it():
    watch = RankWatch(70)
    watch.update(0, in_question=True, is_troubled=True)
    assert watch.describe().pending
    watch.add(rank(), Unavailable("its threads cannot be sampled"), 0, 1)
    assert (watch.describe().pending, watch.describe().reason) == (False, "its threads cannot be sampled")
