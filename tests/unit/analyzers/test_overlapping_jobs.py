"""While a client names processes of a job that the daemon has found, their fault counts once."""

import pytest
from msgspec.structs import replace

from stallwatch.analyzers.answer.builder import AnswerBuilder
from stallwatch.config import Config
from stallwatch.daemon.history.excerpt import read_excerpt
from stallwatch.daemon.node import Node
from stallwatch.probes.host import Tree
from stallwatch.probes.probe import Context
from stallwatch.samples import Jobs
from stallwatch.schema.verdicts import Silence
from support.command import stallwatch
from support.history import Recorder
from support.metrics import Metered
from support.samples import Player, frame, job, rank

LOST = 'lost_seconds_total{case="cpu-quota",silenced="false"}'
NOBODY = Jobs()


def throttled(name, origin, *pids, share=0.5):
    ranks = (rank(pid, running=1 - share, quota=share, accelerators=(f"gpu{pid}",)) for pid in pids)
    return replace(job(*ranks).jobs[0], id=name, origin=origin)


FOUND, NAMED = throttled("slurm:8812", "accelerator", 70, 80), throttled("pid:70", "named", 70)
ONLY_FOUND, ONLY_NAMED, BOTH = Jobs(jobs=(FOUND,)), Jobs(jobs=(NAMED,)), Jobs(jobs=(NAMED, FOUND))


@pytest.mark.parametrize(
    "acts",
    [[(10, ONLY_FOUND), (10, BOTH), (10, ONLY_FOUND)], [(30, BOTH)], [(2, ONLY_NAMED), (28, BOTH)]],
    ids=["a check of a running job", "both at once", "run, whose job is found a moment later"],
)
def test_the_metrics_count_it_once(acts):
    player = Metered()
    for seconds, sample in acts:
        for _ in range(seconds):
            series = player.play(1, sample).series()
            assert sum(value for name, value in series.items() if name.startswith("verdicts_open")) <= 1
    assert (series[LOST], series["job_seconds_total"], series["jobs"]) == (15, 30, 1)


@pytest.mark.parametrize(
    ("acts", "told"),
    [
        ([(10, ONLY_FOUND), (10, BOTH), (20, ONLY_FOUND)], ["slurm:8812"]),
        ([(30, BOTH)], ["slurm:8812"]),
        ([(2, ONLY_NAMED), (28, BOTH)], ["pid:70"]),
        ([(5, ONLY_NAMED), (10, BOTH), (30, ONLY_FOUND)], ["pid:70", "slurm:8812"]),
        ([(30, Jobs(jobs=(NAMED, throttled("slurm:8812", "accelerator", 70, 80, share=0))))], ["pid:70"]),
    ],
)
def test_the_journal_has_one_verdict_at_a_time_and_closes_each(tmp_path, acts, told):
    node, journal = Node(Context(Tree(str(tmp_path)), Config()), None, prune=False), []
    samples = (sample for seconds, sample in (*acts, (20, NOBODY)) for _ in range(seconds))
    for second, sample in enumerate(samples, 1):
        journal += node.news_among(node.step(frame(second, sample)))
    assert [(one.job, one.state) for one in journal] == [(name, state) for name in told for state in ("open", "closed")]


def test_jobs_with_no_process_in_common_each_count():
    player = Metered().play(10, Jobs(jobs=(throttled("pid:5", "named", 5), FOUND)))
    assert (player.series()[LOST], len(player.answer().verdicts)) == (10, 2)


def test_each_client_gets_the_verdict_on_the_job_that_it_asked_for():
    engine = Player().play(10, BOTH).engine
    for wanted, told in (((), ["slurm:8812"]), (["pid:70"], ["pid:70"]), (["slurm:8812"], ["slurm:8812"])):
        assert [one.job for one in AnswerBuilder(wanted).add(engine).answer(engine, {}, 5).verdicts] == told


def test_a_silence_of_the_job_holds_for_its_named_part():
    player = Player()
    player.silences = [Silence(id="s", reason="known", until="2100-01-01T00:00:00Z", job="8812")]
    assert player.play(10, BOTH).answer().exit_status() == 0


def test_a_report_counts_it_once_and_the_history_keeps_both(tmp_path):
    with Recorder(path := tmp_path / "job.rec") as recorder:
        recorder.play(20, BOTH)
    assert [one.job for one in read_excerpt(path).answer.verdicts] == ["slurm:8812"]
    assert [one.job for one in read_excerpt(path, wanted=["pid:70"]).answer.verdicts] == ["pid:70"]
    assert "lost by the job: 10 s" in stallwatch("report", path).stdout
