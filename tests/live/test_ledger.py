"""The whole ledger, its costs, and what an ordinary user still gets."""

import json
import sys

import pytest

from lab import prices
from support.command import only, stallwatch
from support.marks import needs_ebpf, needs_root, needs_two_cpus
from support.stage import WORKLOADS, as_nobody


def run(stage, *options, seconds=6, prefix=()):
    out = stage.public / "out"
    out.mkdir(mode=0o777)
    out.chmod(0o777)
    job = ["timeout", seconds, sys.executable, WORKLOADS, "trainer", "trains", stage.panel_path, *options]
    done = stallwatch("run", "--json-out", out / "answer", "--", *job, prefix=prefix, input="")
    return json.loads((out / "answer").read_text()), done.stderr


@needs_ebpf
def test_run_prints_a_ledger_that_adds_up(stage):
    stage.panel.transform_s = 0.06
    result, text = run(stage, "loader=process", "gpu_s=0.02", seconds=5)
    (job,) = result["signals"]["jobs"]
    ledger = job["ledger"]
    assert sum(filter(None, ledger.values())) == pytest.approx(1, abs=0.01) and ledger["other"] < 0.25
    assert min(ledger["running"], ledger["asleep"], ledger["thread"]) > 0.15, ledger
    assert all(words in text for words in ("asleep by choice", "waiting on another thread", "one that is running"))


@needs_root
@needs_two_cpus
@pytest.mark.parametrize("loader", ["process", "thread"])
def test_an_ordinary_user_is_told_the_slow_function(stage, loader):
    stage.panel.transform_s = 0.1
    result, text = run(stage, f"loader={loader}", "step_s=0.005", "gpu_s=0.025", seconds=8, prefix=as_nobody())
    verdict = only(result, "input-bound")
    assert verdict["culprit"] == "augment" and verdict["lost"]["share"] == pytest.approx(0.7, abs=0.2), text
    assert result["signals"]["jobs"][0]["ledger"]["asleep"] > 0.1


@needs_ebpf
@needs_two_cpus
def test_the_cost_of_a_loader_s_slow_disk_is_true():
    assert prices.wrong("disk-of-loader", prices.measure("disk-of-loader", only=slice(1, 2))) == []
