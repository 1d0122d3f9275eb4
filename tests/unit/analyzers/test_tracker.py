"""Opening, pricing and closing verdicts, on simulated ledgers."""

import pytest

from stallwatch import Silence
from stallwatch.analyzers.answer.builder import AnswerBuilder
from stallwatch.analyzers.registry import CASES
from stallwatch.samples import Holder, Jobs, Missing
from stallwatch.schema.verdicts import iso_time
from support.samples import START, Player, job, rank

HEALTHY = job(rank())


def throttled(share):
    return job(rank(running=1 - share, quota=share))


def states(player):
    return [(second, verdict.state) for second, verdict in player.events]


def test_it_opens_after_three_intervals_and_closes_eight_seconds_after_the_last():
    player = Player().play(5, HEALTHY).play(10, throttled(0.4)).play(20, HEALTHY)
    assert states(player) == [(8, "open"), (23, "closed")]
    closed = player.events[-1][1]
    assert (closed.since, closed.until) == (iso_time(START + 5), iso_time(START + 15))
    assert (closed.lost.share, closed.lost.seconds) == (0.4, 4.0)
    assert closed.summary.startswith("Job 8812 loses 40% of its time")


def test_a_fault_that_starts_inside_an_interval_has_its_full_share():
    verdict = Player().play(5, HEALTHY).play(1, throttled(0.1)).play(2, throttled(0.5)).outcome("cpu-quota")
    assert (verdict.lost.share, verdict.lost.seconds) == (0.5, 1.1)


@pytest.mark.parametrize(("seconds", "share"), [(2, 0.9), (60, 0.04)])
def test_a_hiccup_or_a_small_loss_opens_nothing(seconds, share):
    assert Player().play(5, HEALTHY).play(seconds, throttled(share)).play(20, HEALTHY).events == []


def test_rare_blips_that_add_up_to_little_open_nothing():
    player = Player()
    for _ in range(10):
        player.play(1, throttled(0.2)).play(9, HEALTHY)
    assert player.events == []


@pytest.mark.parametrize(("stalled_s", "period_s"), [(4, 20), (1, 5)])
def test_a_stall_that_keeps_returning_is_one_verdict_over_the_whole_period(stalled_s, period_s):
    player = Player()
    for _ in range(10):
        player.play(period_s - stalled_s, HEALTHY).play(stalled_s, throttled(0.8))
    verdict = player.outcome("cpu-quota")
    assert {event.id for _, event in player.events} == {verdict.id}
    assert verdict.count == (10 if period_s == 20 else 1)
    assert verdict.lost.seconds == pytest.approx(8 * stalled_s)
    assert verdict.lost.share == pytest.approx(0.8 * stalled_s / period_s, abs=0.02)


def test_a_return_after_long_is_a_new_verdict():
    player = Player().play(4, throttled(0.5)).play(200, HEALTHY).play(4, throttled(0.5))
    assert len({verdict.id for _, verdict in player.events}) == 2


def test_watchers_hear_of_a_change_but_not_of_each_tick():
    player = Player().play(30, throttled(0.2))
    assert len(player.events) == 1
    verdict = player.play(10, throttled(0.9)).outcome("cpu-quota")
    assert 2 <= len(player.events) <= 5 and verdict.summary.endswith("it has got worse")
    assert verdict.summary.count("%") == 1 and verdict.lost.recent_share == 0.9


def test_several_causes_come_worst_first():
    both = rank(running=0.3, quota=0.2, cpu_wait=0.5, holders=(Holder(pid=9, name="hog", wait_s=0.5),))
    verdicts = Player().play(4, job(both)).answer().verdicts
    assert [(v.case, v.lost.share) for v in verdicts] == [("cpu-contention", 0.5), ("cpu-quota", 0.2)]


def test_after_a_restart_a_verdict_is_open_only_once_it_is_seen_again():
    before = Player().play(5, throttled(0.5))
    first = before.outcome("cpu-quota")
    again = Player(earlier=before.engine.tracker.entries(), second=1000).play(1, throttled(0.5))
    assert again.answer().verdicts == ()
    verdict = again.play(4, throttled(0.5)).outcome("cpu-quota")
    assert (verdict.id, verdict.count, verdict.lost.share, verdict.lost.seconds) == (first.id, 1, 0.5, 5.0)
    cured = Player(earlier=before.engine.tracker.entries(), second=1000).play(20, HEALTHY)
    assert [(v.id, v.state) for _, v in cured.events] == [(first.id, "closed")]


@pytest.mark.parametrize(
    ("match", "status"),
    [
        ({"case": "cpu-quota"}, 0),
        ({"job": "8812"}, 0),
        ({"case": "cpu-quota", "job": "slurm:1"}, 3),
        ({"subject": "md0"}, 3),
    ],
)
def test_a_silence_holds_for_what_it_matches_until_it_ends(match, status):
    player = Player()
    player.silences = [Silence(id="s", reason="known", until=iso_time(START + 10), **match)]
    assert player.play(5, throttled(0.5)).answer().exit_status() == status
    assert player.play(5, throttled(0.5)).answer().exit_status() == 3


def test_a_lost_probe_or_no_job_is_unchecked_and_never_ruled_out():
    player = Player().play(5, HEALTHY)
    assert player.outcome("cpu-quota") == "ruled out"
    assert player.play(1, Missing(kind="Jobs", reason="it hangs")).outcome("cpu-quota") == "it hangs"
    assert player.play(5, Jobs()).outcome("cpu-quota") == "no job is running"
    assert player.play(1, HEALTHY).outcome("cpu-quota") == "not watched for long enough"


def test_a_sleeping_job_or_somebody_elses_rules_nothing_out():
    assert Player().play(5, job(rank(running=0))).outcome("cpu-quota") == "the job only sleeps"
    engine = Player().play(5, HEALTHY).engine
    assert AnswerBuilder(["pid:5"]).add(engine).answer(engine, {}, 0).exit_status(["cpu-quota"]) == 5
    assert AnswerBuilder(["slurm:8812"]).add(engine).answer(engine, {}, 0).exit_status(["cpu-quota"]) == 0


@pytest.mark.parametrize(("blind_s", "status"), [(2, 0), (60, 5)])
def test_a_period_is_ruled_out_only_if_most_of_it_was_seen(blind_s, status):
    player, review = Player(), AnswerBuilder()
    for sample in [Missing(kind="Jobs", reason="it hangs")] * blind_s + [HEALTHY] * 8 + [Jobs()] * 3:
        review.add(player.play(1, sample).engine)
    assert review.answer(player.engine, {}, 0).exit_status(["cpu-quota"]) == status


def test_a_hung_probe_does_not_close_a_verdict_unless_it_stays_away():
    hung = Missing(kind="Jobs", reason="it hangs", passing=True)
    player = Player().play(5, throttled(0.5)).play(1, hung).play(30).play(5, throttled(0.5))
    assert {state for _, state in states(player)} == {"open"} and player.outcome("cpu-quota").lost.share == 0.5
    assert states(player.play(1, hung).play(200))[-1] == (161, "closed")


def test_a_case_that_raises_is_unchecked_and_spares_the_others(monkeypatch):
    case = CASES["raid-rebuild"]
    monkeypatch.setitem(CASES, case.id, type(case)(case.id, case.limits, lambda *_: 1 / 0, case.page))
    player = Player().play(4, throttled(0.5))
    assert "ZeroDivisionError" in player.outcome("raid-rebuild")
    assert player.outcome("cpu-quota").state == "open"
