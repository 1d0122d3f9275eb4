"""The order of a tick follows from what each probe needs."""

import pytest

from stallwatch.config import Config
from stallwatch.probes.cpu.pressure import PressureProbe
from stallwatch.probes.host import Tree
from stallwatch.probes.probe import Context
from stallwatch.probes.registry import PROBES, in_tick_order
from stallwatch.samples import Jobs


def test_a_probe_runs_after_those_that_it_needs_wherever_it_is_listed():
    order = in_tick_order(*reversed(PROBES))
    assert len(order) == len(PROBES)
    for index, probe in enumerate(order):
        assert set(probe.needs) <= {earlier.yields for earlier in order[:index]}


def test_a_probe_cannot_read_a_sample_that_it_did_not_declare(tmp_path):
    with pytest.raises(AssertionError, match="Jobs is not in the needs"):
        PressureProbe(Context(Tree(str(tmp_path)), Config())).latest(Jobs)
