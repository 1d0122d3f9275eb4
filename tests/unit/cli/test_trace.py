"""`export -o FILE.json` on simulated samples: what the timeline holds, and that its slices nest as Perfetto needs."""

import gzip
import json
import sqlite3
from collections import defaultdict

import pytest
from msgspec.structs import replace

from stallwatch.samples import Baseline, JobSteps, Pace, Phases, RankSteps, StepRun, Steps
from support.command import assert_one_line, stallwatch
from support.history import CALM, THROTTLED, Recorder, at
from support.samples import START

BASELINE = Baseline(pace=Pace(mean_s=0.25, median_s=0.25), blocks=15, block_spread=0.01, step_spread=0.01, healthy=True)


def stepping(recorder, *runs, jobs=("slurm:8812",)):
    """Makes each tick's sample of two ranks. A run's `end` is given relative to the tick."""

    def make():
        made = tuple(replace(run, end=recorder.second + run.end) for run in runs)
        ranks = tuple(RankSteps(70 + n, n, counted_by="optimizer", runs=made, baseline=BASELINE) for n in (1, 0))
        return Steps(jobs=tuple(JobSteps(name, ranks) for name in jobs))

    return make


QUICK = StepRun(-0.25, 3, 0.75, Phases(0.03, 0.24, 0.42, 0.06)), StepRun(0, 1, 0.25, Phases(0.01, 0.08, 0.14, 0.02))
SLOW = (StepRun(0, 2, 1.0, Phases(0.52, 0.16, 0.28, 0.04)),)
SAVING = (StepRun(0, 1, 1.0, None, checkpoint_s=0.75),)


@pytest.fixture
def recording(tmp_path):
    with Recorder(path := tmp_path / "a.rec") as recorder:
        recorder.play(69, CALM, stepping(recorder, *QUICK)).play(1, CALM, stepping(recorder, *SAVING))
        recorder.play(70, THROTTLED, stepping(recorder, *SLOW)).play(30, CALM, stepping(recorder, *QUICK))
    return path


class Trace:
    """Reads a trace, and fails unless the slices of each track nest. Times are seconds since the recording began."""

    def __init__(self, source, *arguments, name="trace.json"):
        self.done = stallwatch("export", source, "-o", path := source.with_name(name), *arguments)
        assert self.done.returncode == 0, self.done.stderr
        self.text = (gzip.decompress if name.endswith(".gz") else bytes)(path.read_bytes()).decode()
        events = json.loads(self.text)["traceEvents"]
        names = {(one["pid"], one.get("tid")): one["args"]["name"] for one in events if one["ph"] == "M"}
        self.processes = [name for (_, tid), name in names.items() if tid is None]
        self.slices, self.counters, open_until = defaultdict(list), defaultdict(list), defaultdict(list)
        for one in (one for one in events if one["ph"] != "M"):
            second = round(one["ts"] / 1e6 - START, 3)
            if one["ph"] == "C":
                self.counters[one["name"]].append((second, one["args"]["ms"]))
                continue
            track, end = (one["pid"], one["tid"]), one["ts"] + one["dur"]
            stack = open_until[track] = [until for until in open_until[track] if until > one["ts"]]
            assert len(stack) == (one["cat"] == "phase") and all(end <= until for until in stack), one
            stack.append(end)
            self.slices[names[track]].append((one["name"], second, round(one["dur"] / 1e6, 3)))


def test_each_rank_has_its_steps_with_their_phases_inside_and_a_sum_says_so(recording):
    trace = Trace(recording)
    assert trace.processes == ["slurm:8812 (python)"] and "the steps of 1 job, 1 verdict" in trace.done.stderr
    assert list(trace.slices)[:2] == ["rank 0 (PID 70)", "rank 1 (PID 71)"]
    slices = trace.slices["rank 1 (PID 71)"]
    assert slices[:7] == [
        ("3 steps, summed", 0, 0.75),
        ("input", 0, 0.03),
        ("forward", 0.03, 0.24),
        ("backward", 0.27, 0.42),
        ("optimizer", 0.69, 0.06),
        ("step", 0.75, 0.25),
        ("input", 0.75, 0.01),
    ]
    assert [one for one in slices if 69 <= one[1] < 70] == [("step", 69, 1), ("checkpoint", 69.25, 0.75)]
    assert sum(length for name, _, length in slices if "step" in name) == 170


@pytest.mark.parametrize("only_digests", [False, True])
def test_the_counters_and_the_verdicts_need_only_digests(recording, only_digests):
    if only_digests:
        sqlite3.connect(recording).executescript("DELETE FROM details; UPDATE segments SET detail_bytes = 0").close()
    trace = Trace(recording, name="trace.json.gz")
    assert next((second, ms) for second, ms in trace.counters["step time"] if ms != 250) == (70, 500)
    assert max(second for second, ms in trace.counters["step time"] if ms == 500) == (130 if only_digests else 139)
    assert [ms for _, ms in trace.counters["baseline"]] == [250]
    ((name, start, length),) = trace.slices["cpu-quota"]
    assert name == "cpu-quota" and 70 <= start <= 71 and 140 <= start + length <= 142
    assert ("rank 0 (PID 70)" in trace.slices, "only digests" in trace.done.stderr) == (not only_digests, only_digests)


def test_a_range_cuts_the_steps_and_the_verdicts(recording):
    trace = Trace(recording, "--since", at(100), "--until", at(110))
    assert [start for name, start, _ in trace.slices["rank 0 (PID 70)"] if "step" in name] == list(range(99, 110))
    assert trace.slices["cpu-quota"] == [("cpu-quota", 100, 10)]


def test_overlapping_runs_a_clock_that_is_set_back_and_a_reboot_keep_the_order(tmp_path):
    too_long = StepRun(0, 2, 1.2, Phases(0.7, 0.7))
    with Recorder(path := tmp_path / "a.rec", second=1000) as recorder:
        recorder.play(10, CALM, stepping(recorder, too_long))
        recorder.offset_s = -3600
        recorder.play(10, CALM, stepping(recorder, *SLOW))
    with Recorder(path, boot="second") as recorder:
        recorder.play(10, CALM, stepping(recorder, *SLOW))
    trace = Trace(path)
    steps = [one for one in trace.slices["rank 0 (PID 70)"] if "step" in one[0]]
    assert [length for _, _, length in steps] == [1.2] + [1] * 29 and steps[19][1] == 1019
    assert "the clock was set back" in trace.done.stderr


def test_jobs_are_chosen_by_their_real_names_also_when_redacted(tmp_path):
    (first,) = THROTTLED.jobs
    both = replace(THROTTLED, jobs=(first, replace(first, id="slurm:9977", name="moonshot", user="alice", pids=(9,))))
    with Recorder(path := tmp_path / "a.rec") as recorder:
        recorder.play(20, both, stepping(recorder, *SLOW, jobs=("slurm:8812", "slurm:9977")))
    assert len(Trace(path).processes) == 2
    plain, hidden = Trace(path, "--job", "9977"), Trace(path, "--job", "9977", "--redact")
    assert plain.processes == ["slurm:9977 (moonshot, alice)"] == Trace(path, "--pid", "9").processes
    secrets = ("moonshot", "alice", ":9977", " 9977", "gpu-17")
    assert all(word in plain.text for word in secrets) and not any(word in hidden.text for word in secrets)
    assert hidden.slices == plain.slices and len(plain.slices["cpu-quota"]) == 1
    assert_one_line(stallwatch("export", path, "--job", "7", "-o", out := tmp_path / "b.json"), 1, "7 was no job")
    assert not out.exists()


def test_the_format_can_be_named_and_a_recording_takes_no_job(recording):
    assert Trace(recording, "--format", "timeline", name="trace").processes
    assert_one_line(stallwatch("export", recording, "--job", "8812", "-o", recording.with_name("b.rec")), 2, "timeline")


def test_a_tick_with_one_slow_step_weighs_as_one_step_in_a_digest(tmp_path):
    with Recorder(path := tmp_path / "a.rec") as recorder:
        recorder.play(9, CALM, stepping(recorder, StepRun(0, 11, 1.0))).play(
            1, CALM, stepping(recorder, StepRun(0, 1, 1.0))
        )
    sqlite3.connect(path).executescript("DELETE FROM details; UPDATE segments SET detail_bytes = 0").close()
    assert [ms for _, ms in Trace(path).counters["step time"]] == [100]
