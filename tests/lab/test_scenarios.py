"""Plays the scenarios that need no guest. `make lab` plays the rest too."""

import os
import re

import pytest

from lab import kernels, loaders, trial
from lab.scenario import HERE
from lab.scenarios import SCENARIOS
from support.marks import needs_ebpf, needs_two_cpus

pytestmark = [needs_ebpf, needs_two_cpus]
SEED = int(os.environ.get("LAB_SEED", 1))
# A fault that starts late is watched before it does, which is its twin over again.
NAMES = [name for name, one in SCENARIOS.items() if one.machine is HERE and not re.search(r"^torch|\.twin$", name)]


def play(name, loader="auto"):
    return trial.Result(**trial.play(name, SEED, loader))


@pytest.mark.parametrize("name", NAMES)
def test_scenario(name):
    result = play(name)
    assert result.false_alarms == [], result
    assert result.named == bool(SCENARIOS[name].cases), result
    ends = {end.partition(":")[0] for end in result.ends.values()}
    assert result.named or ends == {"unchecked" if SCENARIOS[name].unchecked else "ruled out"}, result


@pytest.mark.parametrize(
    ("name", "loader", "expected"),
    [
        ("page-faults", "perf", "same case"),
        ("packet-flood", "procfs", "same case"),
        ("read-iops-limit", "procfs", "same case"),
        ("loop-queue-filled", "perf", "unchecked"),
    ],
)
def test_a_lesser_loader_never_rules_a_fault_out(name, loader, expected):
    result = play(name, loader)
    assert loaders.outcome(result) == expected, result


def test_the_probes_agree_with_this_kernel():
    assert kernels.wrong(kernels.measure(in_guest=False)) == []
