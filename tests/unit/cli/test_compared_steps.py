"""Steps in `diff` and `fleet --job`, on simulated figures."""

import msgspec
import pytest
from msgspec.structs import replace

from stallwatch.analyzers.cluster.fleet import survey
from stallwatch.analyzers.cluster.node_answers import NodeAnswers
from stallwatch.analyzers.history.comparison import ComparedSide, compare
from stallwatch.cli.reports.changes import sections
from stallwatch.cli.reports.fleet import fleet_text
from stallwatch.schema.verdicts import Answer
from support.cluster import gpus, node, ranks, save
from support.command import stallwatch
from support.step_signals import steps, training, with_jobs

LATE = steps(input=135, backward=45)


def difference(a, b):
    return compare(ComparedSide("a", a), ComparedSide("b", b))


def test_a_diff_opens_with_the_steps_and_the_phase_that_grew():
    found = difference(training(steps(), goodput=0.95), training(steps(input=120, forward=97), goodput=0.69))
    assert found.summary.startswith(
        "Steps take a median of 412 ms in B, up from 300 ms in A; the phase that grew most is input, by 105 ms in the"
        " mean step. "
    )
    assert [change.name for change in found.changes] == ["median_s", "mean_s", "input", "goodput"]
    assert (found.host_changed, found.b.steps.median_s, found.b.goodput) == (False, 0.412, 0.69)
    assert {"forward phase: 90 ms in A, 97 ms in B", "goodput: 95% in A, 69% in B"} < set(sections(found)["Steps"])


def test_checkpoints_show_in_the_mean():
    summary = difference(training(steps(checkpoint=60)), training(steps(), name="new.py")).summary
    assert summary.startswith(
        "Steps take 300 ms on average in B, down from 360 ms in A; the phase that shrank most is checkpoint, by 60 ms"
        " (A runs train.py, and B new.py). "
    )


def test_like_steps_are_shown_and_are_no_change():
    found = difference(training(steps()), training(steps(input=20)))
    assert (found.changes, sections(found)["Steps"][0]) == ((), "median step: 300 ms in A, 305 ms in B")
    assert "Steps" not in found.summary


@pytest.mark.parametrize("other", [None, steps(input=200, counted_by="backward")])
def test_steps_of_one_side_or_of_another_kind_are_not_compared(other):
    found = difference(training(steps()), training(other))
    assert (found.changes, found.not_compared) == ((), ("steps",)) and "Steps" not in sections(found)


def stepping(*samples, usual=None, ledgers=True, **of_ranks):
    """A node whose ranks make the `usual` steps, but for those that are named, as in `r5`."""
    answer, usual = msgspec.convert(node(*samples), Answer, str_keys=True), usual or steps()
    (job,) = answer.signals.jobs
    own = [replace(one, rank=n, steps=of_ranks.get(f"r{n}", usual)) for n, one in enumerate(job.ranks)]
    if not ledgers:
        own, job = [replace(one, ledger=None) for one in own], replace(job, ledger=None)
    return with_jobs(answer, replace(job, steps=usual, ranks=tuple(own)))


def surveyed(usual, odd):
    return survey(NodeAnswers({"gpu1": usual, "gpu2": odd, "gpu3": usual, "gpu4": usual}), "8812")


def test_the_late_node_has_its_own_work_its_phase_and_its_rank(tmp_path):
    usual, odd = stepping(), stepping(ranks(waits=0.2), r5=LATE)
    found = surveyed(usual, odd)
    verdict = found.job.straggler
    assert (verdict.subject, verdict.ranks, found.job.phase) == ("gpu2", (5,), "input")
    assert verdict.summary.endswith(
        "its host is late; the input phase of rank 5 takes 120 ms a step longer than elsewhere"
    )
    assert [(one.name, one.value) for one in verdict.evidence[2:4]] == [
        ("own work in a step, there", 240),
        ("own work in a step, elsewhere", 120),
    ]
    assert "gpu2  300 ms  240 ms    135 ms  90 ms    45 ms     30 ms\n" in fleet_text(found)
    save(tmp_path, gpu1=msgspec.to_builtins(usual), gpu2=msgspec.to_builtins(odd))
    for form, cells in (("html", "<td>240 ms</td><td>135 ms</td>"), ("markdown", "| 240 ms | 135 ms |")):
        assert cells in stallwatch("report", tmp_path, "--job", 8812, "--format", form).stdout


def test_where_the_others_spin_the_wait_for_input_names_the_node():
    verdict = surveyed(stepping(ranks(waits=0.0)), stepping(ranks(waits=0.0), r5=LATE)).job.straggler
    assert (verdict.subject, verdict.ranks, verdict.lost.share) == ("gpu2", (5,), 0.4)
    assert not any("own work" in one.name for one in verdict.evidence)


def test_a_wait_for_input_that_the_gpu_hides_is_no_straggler():
    job = surveyed(stepping(ranks(waits=0.9)), stepping(ranks(waits=0.75), r5=steps(input=60, backward=120))).job
    assert (job.straggler, job.settled) == (None, True)


def test_a_slow_gpu_is_blamed_on_no_phase():
    job = surveyed(stepping(), stepping(gpus(sm_mhz=1500), usual=steps(forward=140, backward=115))).job
    assert (job.straggler.subject, job.phase, job.straggler.ranks) == ("gpu2", None, ())


@pytest.mark.parametrize(
    ("ledgers", "odd", "words"),
    [
        (True, steps(input=135), "steps take 420 ms on gpu2 and 300 ms elsewhere, so the nodes are not in lockstep"),
        (False, LATE, "input takes 45% of a step on gpu2 and 5.0% elsewhere, which the GPU's queue may hide"),
    ],
)
def test_steps_that_differ_with_no_sure_cause_leave_the_job_unsettled(ledgers, odd, words):
    job = surveyed(stepping(ledgers=ledgers), stepping(usual=odd, ledgers=ledgers)).job
    assert (job.straggler, job.settled) == (None, False) and words in job.summary
