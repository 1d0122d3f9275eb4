"""Plays the faults that need no guest. `make lab` plays the rest too."""

import os
import re

import pytest

from lab import loaders, trial
from lab.scenario import HERE
from lab.scenarios import SCENARIOS
from support.marks import needs_ebpf, needs_two_cpus

pytestmark = [needs_ebpf, needs_two_cpus]
SEED = int(os.environ.get("LAB_SEED", 1))
# The first is slow by its nature. The second's flood of requests makes many a hypervisor steal the job's CPU.
LEFT_OUT = re.compile(r"every-20-s|other-loop-filled|^torch|^steps|^server")
FAULTS = [one for one in SCENARIOS.values() if one.machine is HERE and one.cases and not LEFT_OUT.search(one.name)]
# The first fault of each case. `live/test_cpu_cases.py` has those of three cases, and the PyTorch tests have
# the faults of two more. A look-alike has to be watched for a while, so most are left to `make lab`.
FIRST = {one.cases: one.name for one in reversed(FAULTS)}
for case in ("cpu-quota", "cpu-contention", "cpu-affinity", "input-bound", "straggler"):
    del FIRST[(case,)]
NAMES = [one.name for one in FAULTS if one.name in FIRST.values()] + ["light-neighbour"]
# The commonest launchers. `live/test_pytorch.py` has a slow DataLoader.
NAMES += ["torch-torchrun-in-a-container", "torch-lightning"]


def play(name, loader="auto"):
    result = trial.Result(**trial.play(name, SEED, loader, quick=True))
    if result.disturbed:
        pytest.skip("the hypervisor or other work held up the job in every play, which is a fault of its own")
    return result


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
        ("slow-transform", "procfs", "same case"),
    ],
)
def test_a_lesser_loader_never_rules_a_fault_out(name, loader, expected):
    result = play(name, loader)
    assert loaders.outcome(result) == expected, result
