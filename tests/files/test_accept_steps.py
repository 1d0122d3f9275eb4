"""The gate on the steps in simulated recordings and saved answers."""

import json
import sys

import pytest
from msgspec.structs import replace

from stallwatch.cli.offline.recorded_steps import steady_step_s, step_run
from stallwatch.cli.offline.results import read_runs
from stallwatch.cli.options import Scope
from stallwatch.cli.render import to_json
from stallwatch.cli.result_source import ResultSource
from stallwatch.config import Config
from stallwatch.errors import StallwatchError
from stallwatch.probes.files.results.step_times import steady_time
from stallwatch.probes.files.results.training import TrainingLog
from stallwatch.util.step_times import bucket_of
from support.command import answer, assert_one_line, stallwatch
from support.step_signals import recording, stall, steps, training, with_jobs


def saved(path, one):
    path.write_text(to_json(one))
    return path


def log(path, step_s):
    path.write_text("".join(f"step {n} step_time: {step_s}\n" for n in range(50)))
    return path


@pytest.mark.parametrize(
    "times",
    [[5.0, 0.6] + [0.3] * 98, [0.3] * 50 + [30.0] + [0.3] * 50, ([0.3] * 4 + [1.5]) * 40, [0.4] * 10 + [0.3] * 90],
    ids=["a slow start", "one pause", "a stall that returns", "a long warm-up"],
)
def test_steps_in_order_give_what_a_log_of_them_would(times):
    assert steady_step_s([{bucket_of(one): 1} for one in times]) == pytest.approx(steady_time(times), rel=0.006)


def test_steps_in_no_order_lose_a_slow_start_and_keep_a_stall_that_returns():
    usual, slow = bucket_of(0.3), bucket_of(1.5)
    assert steady_step_s([{usual: 98, slow: 2}]) == pytest.approx(0.3, rel=0.006)
    assert steady_step_s([{usual: 800, slow: 200}]) == pytest.approx(0.54, rel=0.015)


def test_a_saved_answer_is_compared_with_a_log_and_its_stall_explains_the_gap(tmp_path):
    slow = replace(training(steps(forward=190)), verdicts=(stall(),))
    found = answer("accept", "--reference", log(tmp_path / "good.log", 0.3), saved(tmp_path / "slow.json", slow))
    (outcome,) = found["acceptance"]["outcomes"]
    assert (found["status"], outcome["name"], outcome["ratio"]) == (3, "step time", pytest.approx(0.75, abs=0.005))
    assert found["acceptance"]["unexplained"] == 0 and found["host"] == "gpu-17"


def test_a_reference_from_an_answer_has_format_1_and_judges_a_log(tmp_path):
    good = replace(training(steps()), configuration={"kernel": "6.8.0"})
    stallwatch("accept", "--save", tmp_path / "ref.json", saved(tmp_path / "good.json", good))
    kept = json.loads((tmp_path / "ref.json").read_text())
    assert (kept["stallwatch_reference"], kept["host"], kept["configuration"]) == (1, "gpu-17", {"kernel": "6.8.0"})
    assert stallwatch("accept", "--reference", tmp_path / "ref.json", log(tmp_path / "new.log", 0.305)).returncode == 0


def test_recordings_are_repeats_and_lose_their_warm_up(tmp_path):
    runs = [recording(tmp_path / f"{count}.rec", (4, 2), (16, count)) for count in (5, 4)]
    found = answer("accept", "--reference", log(tmp_path / "good.log", 0.225), *runs)
    (outcome,) = found["acceptance"]["outcomes"]
    assert (found["status"], outcome["runs"], outcome["measured"]) == (0, 2, pytest.approx(0.225, rel=0.006))


@pytest.mark.parametrize(("printed", "step_s"), [("step_time: 0.5\n" * 20, 0.5), ("done\n", 0.3)], ids=["own", "seen"])
def test_a_command_is_judged_by_its_steps_only_if_it_prints_no_figure(tmp_path, monkeypatch, printed, step_s):
    (output := tmp_path / "output").write_text(printed)
    monkeypatch.setattr("stallwatch.cli.benchmark.run_benchmark", lambda *_: ([str(output)], [training(steps())]))
    runs = ResultSource((), [sys.executable], 1, False, None, Scope()).read(Config(), TrainingLog)
    assert runs.measures[0].values == (pytest.approx(step_s, rel=0.006),)


def test_backward_passes_are_not_compared_with_an_optimizers_steps(tmp_path):
    good, own = (saved(tmp_path / mark, training(steps(counted_by=mark))) for mark in ("optimizer", "backward"))
    assert_one_line(stallwatch("accept", "--reference", good, own), 1, "unlike runs", "backward")


def test_a_log_that_ends_in_an_answer_is_still_a_log(tmp_path):
    path = log(tmp_path / "run.log", 0.5)
    path.write_text(path.read_text() + to_json(training(steps())))
    assert read_runs([str(path)], Config()).measures[0].values == (pytest.approx(0.5),)


def test_another_jobs_stall_explains_nothing():
    _, seen = step_run("a", replace(training(steps()), verdicts=(stall(job="pid:9"),)))
    assert [(one.kind, one.lost) for one in seen.verdicts] == [("note", None)]


def two_jobs():
    (job,) = (one := training(steps())).signals.jobs
    return with_jobs(one, job, replace(job, id="pid:9"))


@pytest.mark.parametrize(
    ("given", "words"),
    [
        (training(None, steps_unknown="eBPF needs root"), "it shows no job's steps: eBPF needs root"),
        (training(steps(3)), "it has 3 steps of slurm:8812, and 5 are needed"),
        (training(steps(times={1: -4})), "it has 0 steps"),
        (two_jobs(), "several jobs, slurm:8812, pid:9"),
    ],
)
def test_what_is_refused(given, words):
    with pytest.raises(StallwatchError, match=words):
        step_run("a.json", given)
