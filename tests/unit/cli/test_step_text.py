"""How `check`, `run` and Slurm's summary tell of steps, on simulated figures."""

import click
import pytest
from msgspec.structs import replace

from stallwatch.analyzers.answer.tenant_view import for_owner
from stallwatch.cli.commands.slurm import summary_text
from stallwatch.cli.render import answer_text, to_json, verdict_text
from stallwatch.cli.step_text import change_sentence, step_lines, steps_line
from stallwatch.schema.steps import StepChange
from stallwatch.schema.verdicts import iso_time
from stallwatch.util.times import local_time
from support.samples import START
from support.step_signals import LINES, SLOWER, stall, steps, training, with_jobs

SINCE, UNTIL = (local_time(START + seconds, "%H:%M") for seconds in (0, 600))


def one_job(signal, **fields):
    return training(signal, **fields).signals.jobs[0]


def unwrapped(text):
    return " ".join(click.unstyle(text).split())


@pytest.mark.parametrize(
    ("change", "fields", "sentence"),
    [
        (
            SLOWER,
            {},
            f"Steps take 412 ms, up from 300 ms since {SINCE}. Rank 5 waits 105 ms a step more for input."
            " 9.0% of its time is unexplained. That has cost 14 GPU-hours.",
        ),
        (
            replace(SLOWER, phase="backward", ranks=(2, 3), unexplained_share=0.0),
            {"until": iso_time(START + 600), "gpu_hours": 1.0},
            f"Steps took 412 ms, up from 300 ms, between {SINCE} and {UNTIL}."
            " Ranks 2, 3 spent 105 ms a step more in the backward pass. That cost 1 GPU-hour.",
        ),
        (StepChange(now_s=1.25), {"gpu_hours": None}, "Steps take 1.25 s."),
        (
            StepChange(now_s=0.302, before_s=0.3),
            {"gpu_hours": None},
            "Steps take 302 ms, against a baseline of 300 ms.",
        ),
        (None, {}, None),
    ],
)
def test_the_sentence_has_only_what_is_known(change, fields, sentence):
    assert change_sentence(stall(change, since=iso_time(START), **fields)) == sentence


@pytest.mark.parametrize(
    ("remarks", "kept"),
    [
        ("; {}", ""),
        ("; {}, it has eased", "; it has eased"),
        ("; rank 5 holds up the others, {}", "; rank 5 holds up the others"),
        ("; rank 5 holds up the others, {}, it has eased", "; rank 5 holds up the others, it has eased"),
    ],
)
def test_a_verdict_gives_the_step_time_once(remarks, kept):
    summary = "Job 1 is throttled" + remarks.format("steps take 412 ms, up from 300 ms")
    text = unwrapped(verdict_text(stall(summary=summary)))
    assert f"what Job 1 is throttled{kept} steps Steps take 412 ms" in text and text.count("412 ms") == 1


@pytest.mark.parametrize(
    ("signal", "line"),
    [
        (steps(), "100 steps of 300 ms, 3.33 a second, p99 330 ms, baseline 300 ms"),
        (steps(1, forward=29790, baseline_s=None), "1 step of 30 s, 2 a minute"),
        (steps(0, forward=29790, baseline_s=None, idle_s=20), "the latest step took 30 s"),
        (steps(0, baseline_s=None, idle_s=20), "the latest step took 300 ms; no step in the last 20 s"),
        (
            steps(1, baseline_s=None, counted_by="output"),
            "1 step of 300 ms, 3.33 a second; counted by the job's output",
        ),
        (None, None),
    ],
)
def test_a_jobs_line(signal, line):
    assert steps_line(one_job(signal)) == line


def test_a_healthy_answer_says_where_a_steps_time_goes():
    text = unwrapped(answer_text(training(steps(input=115, lines=LINES), goodput=0.71)))
    assert (
        text.startswith("No stall or risk")
        and (
            "Steps 100 steps of 400 ms, 2.5 a second, p99 440 ms, baseline 300 ms, goodput 71%"
            " - 29% input, 115 ms a step: 27% in read_shard (app/data.py:12), 1.0% in main (app/train.py:40)"
            " - 22% forward, 90 ms a step - 41% backward, 165 ms a step: 40% in step (app/train.py:52)"
            " - 7.5% optimizer, 30 ms a step Jobs"
        )
        in text
    )


def test_a_job_without_steps_says_why_or_nothing():
    assert list(step_lines([one_job(None, steps_unknown="eBPF needs root")])) == ["unknown: eBPF needs root"]
    assert "Steps" not in answer_text(training(None))
    *_, last = step_lines([one_job(steps(phases=None), steps_unknown="the library is stripped")])
    assert last == "phases unknown: the library is stripped"


def test_many_jobs_are_kept_short_with_the_stalled_one_first():
    one = one_job(steps(lines=LINES))
    jobs = [replace(one, id=f"pid:{n}", lost_s=float(n == 20)) for n in range(30)]
    jobs += [replace(one, id=f"pid:{n}", steps=None, steps_unknown="no period") for n in range(30, 40)]
    lines = list(step_lines(jobs))
    assert lines[0].startswith("pid:20 (train.py): 100 steps") and "read_shard" in lines[1] and len(lines) == 21
    assert lines[-3:] == [
        "- 5.0% input, 30% forward, 55% backward, 10% optimizer",
        "and 22 more jobs, which --json lists",
        "unknown for pid:30, pid:31, pid:32, pid:33 and 6 more: no period",
    ]


def test_the_owner_of_a_slurm_job_gets_its_steps_and_nothing_of_others():
    whole = training(steps(input=127, lines=LINES), goodput=0.7, steps_unknown="/home/secret/libtorch_cpu.so is bad")
    (own,) = whole.signals.jobs
    lines = (replace(LINES[0], function="secret (secret.py:1)"),)
    other = replace(own, id="slurm:555", steps=steps(forward=777, lines=lines))
    theirs = replace(SLOWER, now_s=0.987, functions=("secret (secret.py:1)",))
    verdicts = (stall(case="cpu-contention"), stall(theirs, job="slurm:555"), stall(theirs, job=None, owner="node"))
    told = for_owner(replace(with_jobs(whole, own, other), verdicts=verdicts), "slurm:8812")
    text = unwrapped(summary_text(told, "8812"))
    for words in (
        "Steps take 412 ms, up from 300 ms",
        "100 steps of 412 ms",
        "goodput 70%",
        "31% input, 127 ms a step",
    ):
        assert words in text
    assert not any(word in text + to_json(told) for word in ("secret", "987"))
