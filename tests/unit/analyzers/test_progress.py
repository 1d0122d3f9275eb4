"""A job's stalls are fitted to its simulated steps, and `checkpoint-stall` is told from its look-alikes."""

from itertools import cycle

import pytest
from msgspec.structs import replace

from stallwatch.samples import Holder, JobSteps, Missing, Steps
from stallwatch.schema.steps import StepChange
from support.history import CALM, THROTTLED
from support.samples import Player, job, rank
from support.stepping_node import FOLDER, SteppingJob

PAIR = job(rank(70, rank=0), rank(71, rank=1), lockstep=True)


def held(quota, cpu_wait, pid=70, **fields):
    holders = (Holder(pid=9, name="backup", wait_s=cpu_wait),) if cpu_wait else ()
    return rank(pid, running=1 - quota - cpu_wait, quota=quota, cpu_wait=cpu_wait, holders=holders, **fields)


def stalls(player):
    return {verdict.case: verdict for verdict in player.engine.open_verdicts()}


def after_a_baseline(seconds, calm=CALM, **stall):
    SteppingJob(calm).play(player := Player(), 20).play(player, seconds, **stall)
    return stalls(player)


def test_stated_losses_add_up_to_no_more_than_the_steps_lose():
    found = after_a_baseline(10, jobs=job(held(0.4, 0.2)), extra_s=0.25 * 3 / 7)
    shares = {case: verdict.lost.share for case, verdict in found.items()}
    assert shares == pytest.approx({"cpu-quota": 0.2, "cpu-contention": 0.1}, abs=0.015)


@pytest.mark.parametrize("calm_s", [11, 30])
def test_a_delay_that_does_not_slow_the_steps_is_no_stall(calm_s):
    SteppingJob(CALM).play(player := Player(), calm_s).play(player, 10, jobs=THROTTLED)
    assert not player.events


def test_a_stall_from_the_start_is_not_capped():
    SteppingJob(THROTTLED).play(player := Player(), 40)
    verdict = stalls(player)["cpu-quota"]
    assert (verdict.lost.share, verdict.steps) == (0.3, StepChange(now_s=0.25))


def test_nor_is_one_that_its_case_could_not_see_while_the_baseline_was_learnt():
    player, training = Player(), SteppingJob(THROTTLED)
    training.play(player, 70, jobs=job(replace(rank(), ledger=None)))
    assert training.trackers[70].learner.baseline.healthy
    training.play(player, 10).play(player, 2, jobs=CALM).play(player, 20)
    assert stalls(player)["cpu-quota"].lost.recent_share == 0.3


def test_what_no_cause_explains_is_given_and_from_half_on_is_a_slowdown():
    (verdict,) = after_a_baseline(30, jobs=THROTTLED, extra_s=0.25).values()
    assert (verdict.case, verdict.lost.share, verdict.steps.unexplained_share) == ("cpu-quota", 0.3, 0.2)
    found = after_a_baseline(30, jobs=job(held(0.1, 0)), extra_s=0.25)
    assert {case: one.lost.share for case, one in found.items()} == {"cpu-quota": 0.1, "step-slowdown": 0.4}
    assert {case: one.steps.phase for case, one in found.items()} == {"cpu-quota": None, "step-slowdown": "forward"}


def test_what_grew_goes_only_to_the_stall_that_takes_most():
    found = after_a_baseline(10, jobs=job(held(0.4, 0.1)), extra_s=0.25)
    assert found["cpu-quota"].steps.phase == "forward"
    assert found["cpu-contention"].steps == StepChange(now_s=0.5, before_s=0.25, unexplained_share=0.0)


def test_and_to_a_stall_of_the_rank_that_grew():
    found = after_a_baseline(
        10, PAIR, jobs=job(held(0, 0, rank=0), held(0.4, 0.1, 71, rank=1), lockstep=True), extra_s=0.25, only=1
    )
    assert [(one.steps.phase, one.steps.ranks) for one in found.values()] == [("forward", (1,))] * 2


@pytest.mark.parametrize("gap", [Steps(jobs=(JobSteps("slurm:8812"),)), Missing(kind="Steps", reason="it is late")])
def test_a_verdict_keeps_its_steps_through_a_tick_with_none(gap):
    SteppingJob(CALM).play(player := Player(), 20).play(player, 10, jobs=THROTTLED, extra_s=0.25)
    verdict = stalls(player.play(1, THROTTLED, gap))["cpu-quota"]
    assert verdict.steps.now_s == 0.5 and "steps take 500 ms, up from 250 ms" in verdict.summary


@pytest.mark.parametrize(("save_every", "share"), [(1, 2 / 2.25), (8, 0.5), (72, 0.1)])
def test_checkpoints_cost_their_time_over_their_interval(save_every, share):
    SteppingJob(CALM).play(player := Player(), 65, save_every=save_every)
    (verdict,) = stalls(player).values()
    assert (verdict.case, verdict.ranks) == ("checkpoint-stall", ())
    assert verdict.lost.share == pytest.approx(share, abs=0.002)
    assert f"to {FOLDER}" in verdict.summary


def test_a_rank_that_saves_alone_is_named_and_the_wait_for_it_is_no_slowdown():
    (verdict,) = after_a_baseline(40, PAIR, save_every=8, only=0).values()
    assert (verdict.case, verdict.ranks, verdict.lost.share) == ("checkpoint-stall", (0,), 0.5)
    assert verdict.steps == StepChange(now_s=0.25, before_s=0.25)


def test_checkpoints_carry_only_the_step_times():
    found = after_a_baseline(15, save_every=8, extra_s=0.05)
    assert found["checkpoint-stall"].steps == StepChange(now_s=0.3, before_s=0.25)


@pytest.mark.parametrize(("seconds", "pace"), [(11, {"save_every": 8}), (100, {"save_every": 80, "pause_s": 0.8})])
def test_two_checkpoints_and_rare_ones_are_quiet(seconds, pace):
    SteppingJob(CALM).play(player := Player(), seconds, **pace).play(player, 20)
    assert not player.events


@pytest.mark.parametrize(("held_up", "cases"), [(1, []), (4, ["checkpoint-stall"])])
def test_writes_in_the_background_count_only_if_they_hold_up_a_step(held_up, cases):
    player, training = Player(), SteppingJob(CALM, factors=cycle([held_up, *[1] * (20 - held_up)]))
    for _ in range(8):
        training.play(player, 1, written=1 << 30).play(player, 4)
    assert list(stalls(player)) == cases
