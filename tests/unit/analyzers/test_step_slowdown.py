"""`step-slowdown` and the baseline, on simulated steps."""

import math
import random
from itertools import chain, count, cycle, repeat

import pytest
from msgspec.structs import replace

from stallwatch.analyzers.case import Finding
from stallwatch.analyzers.cases import step_slowdown
from stallwatch.analyzers.window import Window
from stallwatch.config import Config
from stallwatch.daemon.history.past_steps import past_baselines
from stallwatch.daemon.history.reader import open_history
from stallwatch.samples import Steps, Wait
from stallwatch.samples.devices import Gpu, Gpus
from support.history import CALM, THROTTLED, Recorder
from support.samples import Player, frame, job, profile, rank
from support.stepping_node import FORWARD, SteppingJob

PAIR = job(rank(70, rank=0), rank(71, rank=1), lockstep=True)


def slowdowns(player):
    return [(second, verdict) for second, verdict in player.events if verdict.case == "step-slowdown"]


def first_finding(training, seconds, window=None, **pace):
    """Returns after how many seconds the case finds a slowdown. It judges alone, which makes hours quick."""
    window = window or Window(Config())
    for second in range(seconds):
        steps, _ = training.tick(**pace)
        window.add(frame(training.second, training.jobs, steps))
        outcome = step_slowdown.judge(window, step_slowdown.SlowdownLimits())
        if isinstance(outcome, list) and any(isinstance(one, Finding) for one in outcome):
            return second + 1
    return None


def baseline_of(training):
    return training.trackers[70].learner.baseline


@pytest.mark.parametrize("step_s", [0.02, 0.25, 0.6, 0.95])
def test_a_fifth_more_on_one_rank_is_raised_in_30_s_with_phase_rank_and_function(step_s):
    player = Player()
    SteppingJob(PAIR, step_s).play(player, 41).play(player, 30, extra_s=step_s / 5, only=1)
    verdict = player.outcome("step-slowdown")
    assert (verdict.ranks, verdict.steps.phase, verdict.steps.functions) == ((1,), "forward", (FORWARD,))
    assert (verdict.steps.before_s, verdict.steps.now_s) == pytest.approx((step_s, 1.2 * step_s), rel=0.01)
    assert verdict.steps.grown_s == pytest.approx(step_s / 5, rel=0.05)
    assert verdict.lost.share == pytest.approx(1 / 6, abs=0.005)


def test_steps_of_30_s_are_raised_after_four_of_them():
    training, window = SteppingJob(CALM, 30), Window(Config())
    assert first_finding(training, 300, window) is None
    assert first_finding(training, 200, window, extra_s=6) == 4 * 36


@pytest.mark.parametrize("step_s", [0.02, 0.25, 6])
@pytest.mark.parametrize("sizes", [(2, 1.2, 4), (1, 1, 1.5), (1.04, 1.08, 1.12, 1.16)])
def test_a_sweep_is_quiet_and_its_last_model_has_a_baseline_of_its_own(step_s, sizes):
    training, window, trial_s = SteppingJob(CALM, step_s), Window(Config()), round(40 + 120 * step_s)
    for size in (1, *sizes):
        training.has_new_optimizer = True
        assert first_finding(training, trial_s, window, extra_s=(size - 1) * step_s) is None
    assert first_finding(training, trial_s, window, extra_s=(1.3 * sizes[-1] - 1) * step_s)


def test_a_job_that_keeps_making_optimizers_keeps_its_baseline():
    training, window, found = SteppingJob(CALM), Window(Config()), []
    for second in range(70):
        training.has_new_optimizer = True
        found.append(first_finding(training, 1, window, extra_s=0.1 * (second >= 40)))
    assert not any(found[:40]) and found[-1]


def test_a_slow_decline_is_raised_and_the_baseline_does_not_follow():
    training, window = SteppingJob(CALM), Window(Config())
    found = [first_finding(training, 30, window, extra_s=0.0025 * percent) for percent in range(13)]
    assert not any(found[:10]) and found[-1]
    assert baseline_of(training).pace.median_s == pytest.approx(0.25, rel=0.005)


@pytest.mark.parametrize(
    ("factors", "pace"),
    [
        pytest.param([120, 20, 8, *(3 - step / 20 for step in range(40))], {}, id="warm-up"),
        pytest.param([1] * 200 + [100], {}, id="one slow step"),
        pytest.param([], {"evaluate_every": 100, "pause_s": 25}, id="evaluation"),
        pytest.param([], {"save_every": 300, "pause_s": 25}, id="checkpoint"),
    ],
)
def test_look_alikes_are_quiet(factors, pace):
    training = SteppingJob(CALM, factors=chain(factors, repeat(1)))
    assert first_finding(training, 180, **pace) is None
    assert baseline_of(training).pace.mean_s == pytest.approx(0.25, rel=0.01)


VARYING = {
    "uniform": lambda chance: (chance.uniform(0.5, 1.5) for _ in count()),
    "lognormal": lambda chance: (chance.lognormvariate(-0.125, 0.5) for _ in count()),
    "bimodal": lambda chance: (3.0 if chance.random() < 0.2 else 0.5 for _ in count()),
    "sawtooth": lambda chance: (
        factor for _ in count() for factor in sorted((chance.uniform(0.5, 1.5) for _ in range(50)), reverse=True)
    ),
}


@pytest.mark.parametrize("shape", VARYING)
def test_an_hour_of_varying_steps_is_quiet_and_keeps_its_baseline(shape):
    training = SteppingJob(CALM, 1.0, factors=VARYING[shape](random.Random(2)))
    assert first_finding(training, 3600) is None
    assert baseline_of(training).pace.mean_s == pytest.approx(1.0, rel=0.1)


@pytest.mark.parametrize("seed", range(3))
def test_a_fifth_more_is_found_in_steps_that_vary_moderately(seed):
    chance, window = random.Random(seed), Window(Config())
    training = SteppingJob(CALM, factors=(chance.uniform(0.8, 1.2) for _ in count()))
    assert first_finding(training, 200, window) is None
    assert first_finding(training, 30, window, extra_s=0.05)


@pytest.mark.parametrize("slow_s", [30, 31])
def test_it_closes_when_the_pace_returns_and_tells_of_the_slow_steps(slow_s):
    player = Player()
    SteppingJob(CALM).play(player, 20).play(player, slow_s, extra_s=0.25).play(player, 14)
    verdict = slowdowns(player)[-1][1]
    assert (verdict.state, verdict.count, verdict.lost.share) == ("closed", 1, 0.5)
    steps = verdict.steps
    assert (steps.before_s, steps.now_s, steps.grown_s, steps.unexplained_share) == (0.25, 0.5, 0.25, 0.5)


def test_a_slowdown_of_few_steps_is_told_in_means_and_any_other_in_medians():
    def times(factors):
        player = Player()
        SteppingJob(CALM, 0.1, factors=chain([1, 1, 1, 2] * 50, cycle(factors))).play(player, 55)
        steps = player.outcome("step-slowdown").steps
        return steps.before_s, steps.now_s

    assert times([2, 2, 2, 4]) == pytest.approx((0.1, 0.2), rel=0.01)
    assert times([1, 1, 1, 7]) == pytest.approx((0.125, 0.25), rel=0.04)


def test_it_is_a_symptom_of_a_cause_and_does_not_flash_when_that_ends():
    player = Player()
    training = SteppingJob(CALM).play(player, 20).play(player, 31, jobs=THROTTLED, extra_s=0.25 * 3 / 7)
    assert [one.explained_by for one in player.answer().unchecked if one.case == "step-slowdown"] == ["cpu-quota"]
    training.play(player, 20)
    assert not slowdowns(player)


@pytest.mark.parametrize("lossy_from", [0, 12])
def test_a_stall_does_not_raise_a_baseline_that_is_being_learnt(lossy_from):
    training, seen = SteppingJob(CALM, factors=cycle([0.8, 1.2])), []
    for second in range(60):
        training.tick(0.01 if second >= 12 else 0.0, shows_loss=second >= lossy_from)
        seen.append(baseline_of(training))
    assert {round(one.pace.mean_s, 3) for one in seen if one} == {0.25}
    assert seen[-1].healthy == bool(lossy_from)


def test_a_faster_pace_becomes_the_baseline_though_the_steps_vary():
    chance = random.Random(1)
    training = SteppingJob(CALM, factors=(chance.uniform(0.5, 1.5) for _ in count()))
    for extra_s in [0.1] * 200 + [0.0] * 300:
        training.tick(extra_s)
    assert baseline_of(training).pace.mean_s == pytest.approx(0.25, rel=0.05)


def test_a_baseline_outlasts_a_restart_but_no_reboot(tmp_path):
    with Recorder(path := tmp_path / "a.rec") as recorder:
        SteppingJob(CALM).play(recorder, 20)
    with open_history(path) as history:
        assert not past_baselines(history, (), "second")
        assert not past_baselines(history, {one.run for one in history.segments}, "first")
        earlier = past_baselines(history, (), "first")
    training = SteppingJob(CALM, second=30)
    training.trackers[70].learner.adopt(earlier[70, 1].baseline)
    assert first_finding(training, 30, extra_s=0.05)
    assert math.isclose(baseline_of(training).pace.mean_s, 0.25)


def computing(*factors):
    """A job on CPUs, whose steps take each of these many times as long for a minute, give or take 5%."""
    dice, jobs = random.Random(1), job(rank(), running_s=1.0)
    lengths = chain(*(repeat(factor, round(240 / factor)) for factor in factors), repeat(factors[-1]))
    return SteppingJob(jobs, factors=(length * dice.uniform(0.95, 1.05) for length in lengths))


def test_cores_that_slow_all_computing_alike_are_no_slowdown_of_the_job():
    player = Player()
    computing(1, 1.6).play(player, 110)
    assert "cores that others share" in player.outcome("step-slowdown") and slowdowns(player) == []


def test_on_such_cores_twice_the_work_or_one_slower_phase_still_is():
    assert 60 < first_finding(computing(1, 2), 120) < 90
    training, window = computing(1), Window(Config())
    assert first_finding(training, 60, window) is None
    assert first_finding(training, 30, window, extra_s=0.05)


@pytest.mark.parametrize("trained_s", [2, 40])
def test_a_notebook_that_stopped_training_does_not_leave_the_other_jobs_unchecked(trained_s):
    (idle,) = job(rank(80)).jobs
    notebook, training = SteppingJob(replace(PAIR, jobs=(replace(idle, id="pid:80"),))), SteppingJob(PAIR)
    player = Player()

    def play(seconds, *who):
        for _ in range(seconds):
            paces = (one.tick(extra_s=1000 * (one is notebook and one.second >= trained_s))[0] for one in who)
            present = replace(PAIR, jobs=tuple(one.job for one in who))
            player.play(1, present, Steps(jobs=tuple(steps.jobs[0] for steps in paces)))
        return player.outcome("step-slowdown")

    assert play(trained_s + 70, notebook, training) == "ruled out"
    assert play(5, notebook) == "the job makes no steps at the moment"


@pytest.mark.parametrize(("pids", "is_shared"), [((70,), False), ((70, 999), True), ((999,), False)])
def test_another_job_on_the_same_gpu_is_pointed_out(pids, is_shared):
    """In a container, the driver's PIDs are not ours."""
    gpus, player = Gpus(gpus=(Gpu(address="0000:18:00.0", index=0, pids=pids),)), Player()
    SteppingJob(job(rank(accelerators=("0000:18:00.0",)))).play(player, 41, gpus).play(player, 30, gpus, extra_s=0.25)
    verdict = player.outcome("step-slowdown")
    assert ("while another job also uses GPU 0" in verdict.summary) == is_shared
    assert verdict.remedy.startswith("Jobs on one GPU" if is_shared else "No cause on the host")


def test_work_that_one_rank_has_always_had_is_not_named_as_grown():
    player, training = Player(), SteppingJob(PAIR)
    logging = {"pid": 71, "tid": 71, "python": ("log (app/train.py:9)",), "own_line": "log (app/train.py:9)"}
    for second in range(71):
        extra_s = 0.05 * (second > 40)
        steps, stacks = training.tick(extra_s, only=1)
        waiting = rank(70, rank=0, waits=(Wait(kind="rank", wait_s=extra_s / (0.25 + extra_s)),))
        samples = round(40 * 0.25 / (0.25 + extra_s))
        stacks = replace(stacks, stacks=(*stacks.stacks, *profile((samples, "", logging)).stacks))
        player.play(1, job(waiting, rank(71, rank=1), lockstep=True, waiting=()), steps, stacks)
    verdict = player.outcome("step-slowdown")
    assert (verdict.ranks, verdict.steps.functions) == ((1,), (FORWARD,))
