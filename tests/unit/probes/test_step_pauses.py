"""Which pauses between two marks are checkpoints."""

import pytest

from stallwatch.probes.bpf.maps import Mark
from stallwatch.probes.steps.boundaries import OPTIMIZER_STEP
from stallwatch.probes.steps.step import StepBuilder
from stallwatch.text import MIB

BLANK = dict.fromkeys(Mark.__struct_fields__, 0) | {"kind": OPTIMIZER_STEP}


def step_with_a_pause_of_6_s(**counts):
    end = Mark(**BLANK | {"at_ns": 7 * 10**9, "backward_ns": 10**9, "checkpoint_ns": 6 * 10**9, "passes": 1} | counts)
    return StepBuilder().build(((0, Mark(**BLANK)), (1, end)), sees_ranges=True)


@pytest.mark.parametrize("counts", [{"saved_bytes": 600 * MIB}, {"saved_bytes": MIB, "torch_saves": 1}])
def test_a_large_write_or_a_slow_torch_save_is_a_checkpoint(counts):
    step = step_with_a_pause_of_6_s(**counts)
    assert (step.checkpoint_s, step.saved_bytes) == (6, counts["saved_bytes"])


@pytest.mark.parametrize(("in_forward", "phases"), [(1, (0, 6, 1, 0, 0)), (0, (0, 0, 1, 0, 6))])
def test_a_compiler_that_fills_its_cache_saves_no_checkpoint(in_forward, phases):
    step = step_with_a_pause_of_6_s(saved_bytes=2 * MIB, saves_in_forward=in_forward)
    assert (step.checkpoint_s, step.saved_bytes, step.phases) == (0, 0, phases)
