"""Replays the raw answers of NVML that `make test-gpu` saves, and tests that command's parts that need no GPU."""

import gzip
import json
import os
import subprocess
import sys
from statistics import mean

import msgspec
import pytest
from gpu import scenarios, table, tape, truth
from gpu.truth import Figures

from stallwatch.samples.devices import Gpu
from support import nvml
from support.command import PROJECT, shared

RECORD = """
import pathlib, sys
from gpu import tape
from support import nvml
folder = pathlib.Path(sys.argv[1])
driver = nvml.Driver(folder, folder / "state")
with tape.recording(folder / "nvml-test.json.gz", {"idle_by_events": 0.4}) as read:
    for busy in (50, 60, 70):
        driver.set(0, busy=busy, sm=busy - 10, pid=4711)
        read()
"""


def steady(gpu):
    """Throughput from counters depends on how fast they are read."""
    return {name: value for name, value in gpu.items() if not name.endswith("_per_s")}


def check_replay(path):
    saved, readings = tape.replay(path)
    for then, now in zip(saved["readings"], readings, strict=True):
        for old, new in zip(then, now, strict=True):
            assert steady(old).items() <= new.items()
            msgspec.convert(new, Gpu)
    used = [
        gpu["utilisation"] for gpus in readings for gpu in gpus if gpu.get("pids") and gpu["utilisation"] is not None
    ]
    if len(used) == len(readings) and saved["idle_by_events"] is not None:
        assert 1 - mean(used) == pytest.approx(saved["idle_by_events"], abs=0.1)
    return readings


@pytest.mark.parametrize(
    "path", sorted(tape.RECORDINGS.glob(tape.PATTERN)) or [None], ids=lambda path: path and path.name
)
def test_a_real_gpus_answers_are_read_as_they_were_and_agree_with_cuda_events(path):
    if path is None:
        pytest.skip("needs what `make test-gpu` saves on a GPU, in tests/gpu/recordings")
    check_replay(path)


def test_the_stand_ins_answers_are_replayed_with_no_library(tmp_path):
    env = nvml.Driver(nvml.build(tmp_path), tmp_path / "state").env
    env["PYTHONPATH"] = os.pathsep.join(filter(None, (str(PROJECT / "tests"), env.get("PYTHONPATH"))))
    subprocess.run([sys.executable, "-c", RECORD, tmp_path], env=env, check=True)
    readings = check_replay(tmp_path / "nvml-test.json.gz")
    assert [(first["utilisation"], second["utilisation"]) for first, second in readings] == [
        (0.5, 0.98),
        (0.6, 0.98),
        (0.7, 0.98),
    ]
    assert (readings[-1][0]["sm_active"], readings[-1][0]["pids"]) == (0.6, [4711])


def test_with_no_gpu_the_command_says_all_that_is_missing(tmp_path):
    env = nvml.Driver(nvml.build(tmp_path), tmp_path / "state")
    env.set(count=0)
    command = [sys.executable, "-m", "gpu", f"--results={tmp_path / 'results'}"]
    variables = env.env | {"GPU_PYTHON": str(tmp_path / "python")}
    done = subprocess.run(command, env=variables, cwd=PROJECT / "tests", capture_output=True, text=True)
    assert done.returncode == 2 and not (tmp_path / "results").exists()
    assert "lists no GPU" in done.stderr and f"{tmp_path}/python cannot be run" in done.stderr


def test_a_traces_idle_time_is_that_with_no_work_on_any_stream():
    work = ("kernel", 0, 30), ("gpu_memcpy", 20, 20), ("cuda_runtime", 40, 30), ("kernel", 80, 20), ("kernel", 85, 5)
    events = [{"ph": "X", "cat": kind, "ts": start, "dur": length} for kind, start, length in work]
    assert truth.by_trace({"traceEvents": events}, 2) == pytest.approx((50e-6, 0.4))
    assert truth.by_trace({"traceEvents": events[2:3]}, 2) == Figures()


def test_a_real_trace_is_read():
    trace = json.loads(gzip.decompress(shared("field/real/trace-mi300.json.gz").read_bytes()))
    assert truth.by_trace(trace, 1).idle == pytest.approx(0.03, abs=0.001)


def test_the_table_fails_a_wrong_figure_and_without_root_allows_an_unknown_one():
    right = table.Row("job", "input-bound", Figures(0.1, 0.5), 0.52, Figures(0.102, 0.5), verdicts={"input-bound": 0.5})
    assert table.faults(right, is_root=True) == []
    off = right._replace(ours=Figures(0.11, 0.4), verdicts={})
    assert table.faults(off, is_root=False) == ["our step time is off", "our idle share is off", "missed input-bound"]
    unknown = right._replace(ours=Figures(), verdicts={}, unchecked="no eBPF")
    assert table.faults(unknown, is_root=False) == []
    assert table.faults(unknown, is_root=True) == ["we saw no step", "missed input-bound: no eBPF"]
    assert table.faults(right._replace(case=None), is_root=True) == ["false alarm: input-bound"]


def test_a_program_fails_on_a_wrong_cost_an_early_alarm_or_the_wrong_words():
    scenario = scenarios.Scenario("resnet", (), {"input-bound": "augment"}, is_priced=True)
    right = scenarios.Result(scenario, 0.07, 0.069, 0.7, 0.72, (("input-bound", "busy in augment"),))
    assert scenarios.faults(right) == []
    wrong = right._replace(lost=0.46, early=("gpu-starved",), verdicts=(("input-bound", "busy in collate"),))
    assert scenarios.faults(wrong) == ["our cost is off", "false alarm: gpu-starved", "missed input-bound"]
