"""A job's lost time is the sum of what its stalls cost in the ticks of the period, on every path that gives one."""

import pytest
from msgspec.structs import replace

from stallwatch.analyzers.answer.builder import AnswerBuilder
from stallwatch.analyzers.window import Window
from stallwatch.config import Config, PriceConfig, TrackerConfig
from stallwatch.daemon.accounts import Accounts
from stallwatch.daemon.history.excerpt import read_excerpt
from stallwatch.daemon.history.reader import open_history
from stallwatch.daemon.history.replay import rejudge
from stallwatch.samples import Missing, Pressure, Profile, Wait
from stallwatch.samples.devices import Gpu, Gpus
from stallwatch.util.times import Range
from support.history import CALM, Recorder, at
from support.metrics import Metered
from support.samples import Player, frame, job, profile, rank

ADDRESSES = tuple(f"0000:{bus}:00.0" for bus in (18, 19, 20, 21))
PRICED = Config(price=PriceConfig(gpu_hour=3600))
"""A GPU-second costs 1."""


def throttled(share, gpus=0):
    return job(rank(running=1 - share, quota=share, accelerators=ADDRESSES[:gpus]))


def lost_s(answer):
    (only,) = answer.signals.jobs
    return only.lost_s


@pytest.mark.parametrize(("before", "now", "expected_s"), [(0.8, 0.0, 0.0), (0.1, 0.9, 4.5), (0.9, 0.1, 0.5)])
def test_a_check_gives_the_loss_of_its_own_seconds(before, now, expected_s):
    (signal,) = Player(PRICED).play(60, throttled(before, 2)).play(6, throttled(now, 2)).answer().signals.jobs
    assert (signal.watched_s, signal.ledger.quota, signal.lost_s) == (5, now, expected_s)
    assert signal.lost_money == pytest.approx(2 * expected_s, abs=0.01)
    assert 3600 * signal.productive_gpu_hours == pytest.approx(10 - 2 * expected_s, abs=0.01)


@pytest.mark.parametrize(("begins_at", "expected_s"), [(5, 14.0), (12, 13.2), (13, 12.4), (21, 6.0)])
def test_a_period_leaves_out_what_was_lost_before_it_began(begins_at, expected_s):
    player, review = Player(), AnswerBuilder(whole=True)
    for second, share in enumerate([0.0] * 10 + [0.8] * 10 + [0.2] * 30, 1):
        player.play(1, throttled(share))
        if second >= begins_at:
            review.add(player.engine)
    assert lost_s(review.answer(player.engine, {}, 0)) == expected_s


def test_lost_gpu_time_follows_the_gpus_that_the_job_held_in_each_tick():
    player, accounts = Player(PRICED), Accounts()
    for sample in [throttled(0.5, 1)] * 20 + [throttled(0.0, 4)] * 20:
        accounts.add(player.play(1, sample).engine)
    (signal,) = accounts.answer(player.engine, "slurm:8812").signals.jobs
    assert signal.lost_s == 10 and signal.lost_money == pytest.approx(10, abs=0.01)


@pytest.fixture(scope="module")
def history(tmp_path_factory):
    """The stall begins two ticks before a stored minute ends, so its verdict opens in the next."""
    path = tmp_path_factory.mktemp("history") / "stallwatch.db"
    with Recorder(path, PRICED) as recorder:
        recorder.play(58, throttled(0, 2)).play(62, throttled(0.5, 2)).play(30, throttled(0.1, 2))
        recorder.play(50, throttled(0, 2))
    return path


@pytest.mark.parametrize(
    ("first", "last", "expected_s"),
    [
        (1, 200, 34),
        (1, 60, 1),
        (1, 59, 0.5),
        (60, 60, 0.5),
        (61, 120, 30),
        (60, 70, 5.5),
        (121, 200, 3),
        (140, 160, 1.1),
    ],
)
def test_a_range_of_the_history_gives_the_loss_of_its_own_seconds(history, first, last, expected_s):
    answer = read_excerpt(history, Range(at(first), at(last))).answer
    (signal,) = answer.signals.jobs
    assert signal.lost_s == expected_s and signal.lost_money == pytest.approx(2 * expected_s, abs=0.01)
    assert [verdict.case for verdict in answer.verdicts] == ["cpu-quota"]


def test_a_digest_and_a_replay_agree_with_the_ledger(history):
    with open_history(history) as opened:
        assert [lost_s(part.digest.answer) for part in opened.parts()][1:] == [30, 3, 0]
    assert lost_s(rejudge(history)) == 34


def test_a_stall_that_is_found_inside_a_minute_is_cut_at_the_tick(tmp_path):
    with Recorder(path := tmp_path / "job.rec") as recorder:
        recorder.play(10, CALM).play(10, throttled(0.5)).play(20, CALM)
    for cut in (11, 12, 13):
        halves = (Range(None, at(cut)), Range(at(cut + 1)))
        assert [lost_s(read_excerpt(path, half).answer) for half in halves] == [(cut - 10) / 2, (20 - cut) / 2]


IDLE_GPU = Gpus(gpus=(Gpu(address=ADDRESSES[0], utilisation=0.0, sm_active=0.0, memory_bytes=100, used_bytes=60),))
COLLECTING = profile((60, "", {"python": ("f (a.py:1)",), "collection": 1}), (40, ""), sees_python=True)


@pytest.mark.parametrize(("case", "sample", "share"), [("gpu-starved", IDLE_GPU, 1.0), ("python-gc", COLLECTING, 0.6)])
def test_a_probe_that_drops_out_makes_no_second_count_twice(case, sample, share):
    gone, trainer = Missing(kind=type(sample).__name__, reason="it hangs", passing=True), throttled(0, 1)
    player = Metered().play(20, sample, trainer)
    for _ in range(5):
        player.play(1, gone, trainer).play(3, sample, trainer)
    lost = player.outcome(case).lost
    assert (lost.seconds, lost.share) == (pytest.approx(35 * share), share)
    assert player.series()[f'lost_seconds_total{{case="{case}",silenced="false"}}'] == pytest.approx(35 * share)


def test_a_verdict_that_was_forgotten_does_not_hand_its_seconds_to_the_next():
    player = Metered(config=Config(tracker=TrackerConfig(close_after_s=2, reopen_within_s=3)))
    player.play(4, throttled(0.5)).play(8, CALM).play(2, throttled(0.5))
    assert player.series()['lost_seconds_total{case="cpu-quota",silenced="false"}'] == 3
    assert player.outcome("cpu-quota").lost.seconds == 1


def test_a_moment_that_no_sample_covers_has_none():
    window = Window(Config())
    for second in range(1, 11):
        window.add(frame(second, CALM))
    window.add(frame(11, profile()))
    window.add(frame(14, replace(profile(), hz=19), Pressure(some={}), tick_s=3))
    window.add(frame(20, profile()))
    found = {clock: sample.clock for clock in range(1, 22) if (sample := window.at(Profile, clock))}
    assert found == {11: 11, 12: 14, 13: 14, 14: 14, 20: 20}


@pytest.mark.parametrize(("number", "words", "ranks"), [(1, "rank 1 (PID 80)", (1,)), (None, "rank PID 80", ())])
def test_a_loss_on_one_rank_names_it_and_not_those_that_wait(number, words, ranks):
    waiting = rank(running=0.5, waits=(Wait(kind="rank", wait_s=0.5, whom="80"),), rank=0)
    late = rank(80, running=0.5, quota=0.5, rank=number)
    verdict = Player().play(5, job(waiting, late, lockstep=True, waiting=())).outcome("cpu-quota")
    assert verdict.ranks == ranks and verdict.summary.endswith(f"; {words} holds up the others")


def test_a_loss_on_every_rank_names_none():
    ranks = (rank(70 + number, running=0.5, quota=0.5, rank=number) for number in range(2))
    assert Player().play(5, job(*ranks, lockstep=True, waiting=())).outcome("cpu-quota").ranks == ()
