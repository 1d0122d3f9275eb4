"""The steps, phases and goodput of an answer, on simulated steps."""

import pytest
from msgspec.structs import astuple

from stallwatch.analyzers.answer.builder import AnswerBuilder
from stallwatch.daemon.history.excerpt import read_excerpt
from stallwatch.samples import Jobs, Steps
from support.history import CALM, Recorder
from support.samples import Player, job, profile, rank
from support.stepping_node import SteppingJob


class Watched(Player):
    """Sums all that it plays, as `run` does."""

    def __init__(self):
        super().__init__()
        self.builder = AnswerBuilder(whole=True)

    def play(self, seconds, *samples):
        for _ in range(seconds):
            self.builder.add(super().play(1, *samples).engine)
        return self

    def signal(self):
        (signal,) = self.builder.answer(self.engine, {}, 0).signals.jobs
        return signal


def test_phases_add_up_to_one():
    SteppingJob(CALM).play(watched := Watched(), 21, save_every=20).play(watched, 21, evaluate_every=20)
    steps = watched.signal().steps
    assert sum(astuple(steps.phases)) == pytest.approx(1)
    assert astuple(steps.phases) == pytest.approx([s / 42 for s in (3, 9, 15, 3, 6, 6, 0)], abs=0.002)
    assert (steps.count, steps.span_s, steps.baseline_s) == (120, 42, 0.25)


def saving(node, seconds):
    """Steps for 50 s, saves for 20 s, and steps again."""
    training = SteppingJob(CALM).play(node, 50)
    training.trackers[70].pause = "checkpoint"
    training.play(node, seconds - 50, save_every=201, pause_s=20)


@pytest.mark.parametrize(("seconds", "saved_s"), [(65, 14.75), (100, 20)])
def test_a_pause_counts_while_it_is_under_way_and_only_once(tmp_path, seconds, saved_s):
    saving(watched := Watched(), seconds)
    with Recorder(path := tmp_path / "a.rec") as recorder:
        saving(recorder, seconds)
    excerpt = read_excerpt(path)
    assert len(excerpt.digests) > 1
    for signal in (watched.signal(), *excerpt.answer.signals.jobs):
        assert signal.steps.span_s == pytest.approx(seconds - (seconds < 70) / 4, abs=0.01)
        assert signal.steps.phases.checkpoint * signal.steps.span_s == pytest.approx(saved_s, abs=0.06)
        assert signal.goodput == pytest.approx(0.9 * (1 - saved_s / seconds), abs=0.01)


def test_productive_gpu_hours_follow_the_goodput():
    on_gpus = job(rank(accelerators=("0000:18:00.0", "0000:19:00.0")))
    SteppingJob(on_gpus).play(watched := Watched(), 30).play(watched, 10, extra_s=0.25)
    signal = watched.signal()
    assert signal.goodput == pytest.approx(140 * 0.225 / 40, abs=0.001)
    assert 3600 * signal.productive_gpu_hours == pytest.approx(2 * 140 * 0.225, abs=0.1)


@pytest.mark.parametrize(("tail_s", "has_ended", "span_s"), [(4, True, 20), (4, False, 23.5), (40, True, 59.5)])
def test_the_exit_after_the_last_step_does_not_count_but_a_hang_does(tail_s, has_ended, span_s):
    SteppingJob(CALM).play(watched := Watched(), 20).play(watched, tail_s, extra_s=1000)
    signal = watched.play(has_ended, Jobs(source="sched_switch"), Steps()).signal()
    assert (signal.steps.span_s, signal.goodput) == pytest.approx((span_s, 18 / span_s), abs=0.001)


def test_nor_does_the_exit_of_a_job_that_ends_between_two_ticks():
    SteppingJob(CALM).play(watched := Watched(), 20).play(watched, 4, extra_s=1000)
    watched.builder.end()
    assert watched.signal().goodput == 0.9


def test_an_excerpt_sums_the_histograms_of_each_job_and_rank(tmp_path):
    with Recorder(path := tmp_path / "a.rec") as recorder:
        SteppingJob(CALM).play(recorder, 100).play(recorder, 30, extra_s=0.25)
    (signal,) = read_excerpt(path).answer.signals.jobs
    assert list(signal.steps.times.values()) == list(signal.ranks[0].steps.times.values()) == [400, 60]


def in_lines(*rows):
    return profile(
        *((count, "", {"python": tuple(frames), "own_line": frames[-1]}) for count, *frames in rows), sees_python=True
    )


def test_a_wait_for_the_gpu_is_not_the_forward_pass_where_none_of_that_was_sampled_lately():
    jobs, player = job(rank(accelerators=("0000:18:00.0",)), waiting=()), Player()
    training = SteppingJob(jobs)
    training.trackers[70].builder.has_loader = False
    for line in ["Net.forward (app/net.py:9)"] + ["train (app/train.py:30)"] * 20:
        player.play(1, jobs, training.tick()[0], in_lines((30, line)))
    phases = player.answer().signals.jobs[0].steps.phases
    assert (phases.forward, phases.other) == (0, 0.3)


def test_the_lines_of_a_phase_take_no_more_than_the_phase():
    training, player, step = SteppingJob(CALM), Player(), "wrapper (optim/optimizer.py:500)"
    for _ in range(8):
        stacks = in_lines((30, step, "clip (app/a.py:1)"), (10, step, "decay (app/a.py:2)"))
        player.play(1, training.jobs, training.tick()[0], stacks)
    assert [line.share for line in player.answer().signals.jobs[0].steps.lines] == [0.075, 0.025]
