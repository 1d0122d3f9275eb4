"""Who may report a job's steps, and what the cases make of them. The jobs and their steps are simulated."""

import os

import msgspec
import pytest

from stallwatch import StallwatchError, wire
from stallwatch.analyzers.answer.builder import AnswerBuilder
from stallwatch.config import Config
from stallwatch.daemon.step_reports import StepReports
from stallwatch.probes.host import Host
from stallwatch.probes.probe import Context
from stallwatch.probes.processes.targets import Target, resolve_targets
from stallwatch.probes.steps.reported import MAX_PENDING, Inbox, Inboxes, ReportedSteps
from stallwatch.probes.steps.step import Step
from stallwatch.samples import Jobs, JobSteps, Quota, RankSteps, Steps
from support.samples import Player, job, rank

JOB = "slurm:8812"
CALM = job(rank(70), rank(71), lockstep=True)


class Reporting:
    """A job of two ranks that prints a line after every so many steps."""

    def __init__(self, every=1):
        self.inbox, inboxes = Inbox(Target(JOB, 69)), Inboxes(None)
        inboxes.by_job = {JOB: self.inbox}
        self.player, self._reported, self._every, self._ended = Player(), ReportedSteps(inboxes), every, 0.0
        self._period = AnswerBuilder(whole=True)

    def play(self, seconds, step_s, jobs=CALM, probed=()):
        for now in range(self.player.second + 1, self.player.second + 1 + seconds):
            while self._ended + self._every * step_s <= now:
                self._ended += self._every * step_s
                self.inbox.put(0, [Step(self._ended, self._every * step_s, count=self._every)])
            self.latest = self._reported.join(probed, jobs.jobs, frozenset(), now, 1.0)
            self._period.add(self.player.play(1, jobs, Steps(jobs=self.latest)).engine)
        return self

    def signal(self):
        return self._period.answer(self.player.engine, {}, 60).signals.jobs[0]


@pytest.mark.parametrize("every", [1, 40])
def test_a_steady_job_has_a_baseline_and_full_goodput(every):
    reporting = Reporting(every).play(309, 0.25)
    steps, outcome = reporting.signal().steps, reporting.player.outcome
    assert (steps.counted_by, steps.phases, steps.count) == ("output", None, 1236 // every * every)
    assert (steps.median_s, steps.baseline_s, steps.per_s) == pytest.approx((0.25, 0.25, 4), rel=0.01)
    assert reporting.signal().goodput > 0.99 and outcome("step-slowdown") == "ruled out"
    assert "does not show its checkpoints" in outcome("checkpoint-stall")


@pytest.mark.parametrize("every", [1, 40])
def test_a_slowdown_is_found_and_stays_open_between_lines(every):
    player = Reporting(every).play(300, 0.25).play(120, 0.375).player
    verdict = player.outcome("step-slowdown")
    assert (verdict.steps.before_s, verdict.steps.now_s) == pytest.approx((0.25, 0.375), rel=0.01)
    assert all(one.state == "open" for _, one in player.events)


def test_one_long_line_is_no_slowdown():
    assert not Reporting(100).play(500, 0.25).play(50, 0.5).play(100, 0.25).player.events


def test_a_hang_lowers_goodput():
    assert Reporting().play(60, 0.25).play(60, 1000).signal().goodput == pytest.approx(0.5, abs=0.02)


def test_a_loss_is_capped_by_the_slowdown():
    ranks = (rank(pid, running=0.5, quota=0.5) for pid in (70, 71))
    throttled = job(
        *ranks, lockstep=True, quotas=(Quota(cgroup="/job", limit_file="cpu.max", period_us=100_000, cpus=1.0),)
    )
    verdict = Reporting().play(60, 0.25).play(30, 0.3125, throttled).player.outcome("cpu-quota")
    assert verdict.lost.share == pytest.approx(0.2, abs=0.04)


def test_the_last_steps_count_though_the_job_has_ended():
    assert Reporting().play(5, 0.25).play(1, 0.25, Jobs()).signal().steps.count == 24


def test_uprobes_win_and_get_the_first_chance():
    watching, counting = ((JobSteps(JOB, (RankSteps(70, counted_by=by),)),) for by in (None, "optimizer"))
    assert Reporting().play(2, 0.25, probed=watching).latest == watching
    assert Reporting().play(9, 0.25, probed=counting).latest == counting
    assert Reporting().play(9, 0.25, probed=counting).play(1, 0.25, Jobs()).latest == ()
    assert Reporting().play(9, 0.25, probed=watching).signal().steps.count == 36


def test_a_flood_of_reports_is_summed():
    inbox = Inbox(Target(JOB, 69))
    inbox.put(0, (Step(n, 1.0) for n in range(5000)))
    _, steps = inbox.take()
    assert (len(steps), sum(step.count for step in steps)) == (MAX_PENDING, 5000)


def test_one_client_reports_for_a_job_that_it_has_named():
    context = Context(Host(), Config())
    (own,) = resolve_targets(context.host, [os.getpid()], [])
    first, second, report = StepReports(context), StepReports(context), wire.ReportSteps(own.id)
    with pytest.raises(StallwatchError, match="on this connection first"):
        first.add(report, [])
    with pytest.raises(StallwatchError, match="another process has its PID"):
        first.add(report, [Target(own.id, own.pid, own.started - 1)])
    first.add(report, [own])
    with pytest.raises(StallwatchError, match="another client"):
        second.add(report, [own])
    first.close()
    assert second.add(report, [own]) is context.shared(Inboxes).by_job[own.id]


@pytest.mark.parametrize(
    "runs", [[(0, 1.0)], [(1, 0.0)], [(1, float("nan"))], [(1, float("inf"))], [(1, 1.0, -1.0)], [(1, 1.0)] * 513]
)
def test_impossible_reports_do_not_decode(runs):
    request = wire.ReportSteps(JOB, tuple(wire.ReportedRun(*run) for run in runs))
    with pytest.raises(msgspec.ValidationError):
        msgspec.msgpack.decode(wire.encode(request)[4:], type=wire.Request)
