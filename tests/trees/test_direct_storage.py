"""`gds-fallback` is ruled out only where direct I/O is seen. The trees are simulated."""

import pytest

from support.command import unchecked
from support.trees import check, process

STATS = "proc/driver/nvidia-fs/stats"


def cufile_job(pid=70):
    files = {
        f"proc/{pid}/environ": b"CUFILE_LOGGING_LEVEL=ERROR\0",
        f"proc/{pid}/fd/5": "-> /dev/nvidia-fs0",
        f"proc/{pid}/root/etc/hostname": "node",
    }
    return lambda step: process(pid, gpus=[pid - 70])(step) | files


def counters(rise=None, in_flight=0):
    """With no `rise` the totals are off, as they are by default."""

    def files(step):
        totals = "" if rise is None else f"n={500 + rise * step} ok={500 + rise * step} "
        lines = (
            f"Reads\t\t\t\t: {totals}err=0 io_state_err=0",
            f"Mmap\t\t\t\t: n={step} ok={step} err=0 munmap=0",
            f"Ops\t\t\t\t: Read={in_flight} Write=0 BatchIO=0",
        )
        return {STATS: "\n".join(lines)}

    return files


@pytest.mark.parametrize("stats", [counters(), counters(rise=0)])
def test_an_open_driver_proves_nothing(tmp_path, stats):
    entry = unchecked(check(tmp_path, cufile_job(), stats))["gds-fallback"]
    assert "direct path" in entry["reason"] and "rw_stats_enabled" in entry["enable"]


@pytest.mark.parametrize("stats", [counters(rise=900), counters(in_flight=3)])
def test_io_in_the_driver_rules_it_out(tmp_path, stats):
    assert "gds-fallback" in check(tmp_path, cufile_job(), stats)["ruled_out"]


def test_the_nodes_counters_do_not_tell_two_jobs_apart(tmp_path):
    result = check(tmp_path, cufile_job(70), cufile_job(71), counters(rise=900))
    assert len(result["signals"]["jobs"]) == 2 and "gds-fallback" in unchecked(result)
