"""Long ticks: when the daemon takes them, and that cases hold to their rules across them. The samples are simulated."""

import pytest
from msgspec.structs import replace

from stallwatch.analyzers.engine.engine import Engine
from stallwatch.analyzers.window import Window
from stallwatch.config import BudgetConfig, Config
from stallwatch.daemon.sampling.rate import FIRST_TICKS, AdaptiveInterval
from stallwatch.samples import Holder, Jobs, Ledger, Pressure
from support.samples import frame, job, rank


class Node:
    """Plays a job that waits behind a hog for a share of each tick, at the pace that the daemon would take."""

    def __init__(self, config=None):
        config = config or Config()
        self.engine, self.interval, self.clock = Engine(config, "gpu-17"), AdaptiveInterval(config), 0

    def play(self, *shares, dropped=0, job_id="slurm:8812", quota_share=0.0):
        lengths = []
        for share in shares:
            lengths.append(span_s := self.interval.tick_s)
            self.clock += span_s
            ledger = Ledger(wall_s=span_s, running_s=span_s * (1 - share), cpu_wait_s=span_s * share, quota_s=0.0)
            ledger = replace(ledger, running_s=ledger.running_s - span_s * quota_share, quota_s=span_s * quota_share)
            holders = (Holder(pid=9, name="backup", wait_s=ledger.cpu_wait_s),)
            jobs = Jobs(jobs=(replace(job(rank(ledger=ledger, holders=holders)).jobs[0], id=job_id),))
            changes = self.engine.step(frame(self.clock, jobs, tick_s=span_s if span_s > 1 else None))
            self.interval.update(self.engine, changes, dropped)
        return lengths


@pytest.fixture
def calm():
    node = Node()
    assert node.play(*[0] * (FIRST_TICKS + 3)) == [1] * FIRST_TICKS + [3] * 3
    return node


def test_the_first_sign_of_a_loss_shortens_the_ticks_until_the_stall_has_closed(calm):
    assert calm.play(0.25, 0.5, 0.5) == [3, 1, 1]
    (verdict,) = calm.engine.open_verdicts()
    assert (verdict.case, verdict.lost.share) == ("cpu-contention", 0.5)
    assert verdict.lost.seconds == pytest.approx(1.75, abs=0.06)
    assert calm.play(*[0] * 14) == [1] * 13 + [3] and not calm.engine.open_verdicts()


def test_a_steady_stall_has_long_ticks_and_closes_as_soon_as_with_short_ones(calm):
    assert calm.play(*[0.5] * 20) == [3] + [1] * 16 + [3] * 3
    (verdict,) = calm.engine.open_verdicts()
    assert (verdict.lost.share, verdict.lost.seconds) == (0.5, 14.0)
    assert calm.play(*[0] * 5) == [3, 1, 1, 1, 1] and calm.engine.open_verdicts()
    assert calm.play(0) == [1] and not calm.engine.open_verdicts()


def test_a_second_cause_beside_a_steady_stall_shortens_the_ticks(calm):
    assert calm.play(*[0.3] * 20)[-1] == 3
    assert calm.play(*[0.3] * 15, quota_share=0.3) == [3] + [1] * 14


def test_a_loss_too_small_for_a_verdict_is_calm_and_one_hiccup_opens_nothing(calm):
    assert calm.play(0.03, 0.9, *[0] * 6) == [3, 3, 1, 1, 1, 1, 1, 3]
    assert not calm.engine.verdicts()


@pytest.mark.parametrize("news", [{"dropped": 7}, {"job_id": "slurm:9"}])
def test_a_full_map_or_a_new_job_shortens_them_for_a_while(calm, news):
    assert calm.play(*[0] * 7, **news) == [3, 1, 1, 1, 1, 1, 3]


@pytest.mark.parametrize(("interval_s", "factor", "tick_s"), [(1, 1, 1), (2, 3, 4), (5, 3, 5)])
def test_no_tick_is_lengthened_beyond_what_a_crash_may_lose(interval_s, factor, tick_s):
    node = Node(Config(interval_s=interval_s, budget=BudgetConfig(calm_factor=factor)))
    assert node.play(*[0] * (FIRST_TICKS + 1))[-1] == tick_s


@pytest.mark.parametrize(
    "lengths", [(3, 3, 3, 3), (1, 1, 1, 3), (1, 1, 3, 3), (3, 3, 3, 1), (3, 3, 1, 1), (4, 4, 4, 4)]
)
def test_a_state_has_to_hold_in_three_ticks_however_long_they_are(lengths):
    window, clock = Window(Config()), 0
    for length in lengths:
        window.add(frame(clock := clock + length, Pressure(some={}), tick_s=length if length > 1 else None))
    assert [sample.span_s for sample in window.recent(Pressure)] == list(lengths[1:])
