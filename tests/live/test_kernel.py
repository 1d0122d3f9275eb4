"""The profiler, on work whose kernel path is known, and the maps that the kernel makes for us."""

import re
import xml.etree.ElementTree as ElementTree
from contextlib import closing
from pathlib import Path

import pytest

from stallwatch.daemon.history.reader import open_history
from stallwatch.probes.bpf import libbpf
from stallwatch.samples import Profile
from support.command import answer, assert_one_line, only, stallwatch, wait_for
from support.marks import needs_ebpf

pytestmark = needs_ebpf


def share_of(folded, frame):
    rows = [line.rpartition(" ") for line in folded.splitlines()]
    return sum(int(weight) for stack, _, weight in rows if frame in stack) / sum(int(weight) for _, _, weight in rows)


def test_flame_shows_the_path_that_the_job_burns_and_no_other_process(stage):
    stage.workload("busy", name="bystander")
    job = stage.workload("copy", "/dev/urandom")
    folded = stallwatch("flame", "--pid", job.pid, "--format", "folded", "--duration", 2).stdout
    assert share_of(folded, ";vfs_read;get_random_bytes_user") + share_of(folded, ";vfs_read;urandom_read") > 0.7
    assert share_of(folded, "trainer;") == 1
    assert "ffff" not in folded, "a kernel address left the daemon"


def test_flame_from_the_daemon_is_an_svg(stage):
    stage.workload("copy", "/dev/urandom")
    stage.daemon()
    picture = stage.folder / "kernel.svg"
    assert stallwatch("flame", "--socket", stage.socket, "--duration", 2, "-o", picture).returncode == 0
    names = {element.get("data-name", "") for element in ElementTree.parse(picture).iter()}
    assert {"trainer", "vfs_read"} <= names


def test_flame_says_why_it_has_no_profile(stage):
    assert_one_line(stallwatch("flame", "--config", stage.config("ebpf = false")), 1, "turned off", "ebpf = true")


def test_filling_memory_at_start_up_is_no_hotspot(stage):
    stage.daemon("--config", stage.config("interval_s = 0.2\n[profile]\nhz = 199"))
    job = stage.workload("fill_memory")
    result = answer("check", "--socket", stage.socket, "--pid", job.pid, "--duration", 1.2)
    assert result["signals"]["kernel"]["share"] > 0.25, "the control did not fault"
    assert "kernel-hotspot" in result["ruled_out"]


def test_a_verdict_raises_the_sampling_rate_for_a_while(stage):
    job = stage.workload("churn_memory")
    stage.daemon("--pid", job.pid, "--config", stage.config("interval_s = 0.5\n[profile]\nburst_s = 2"))
    assert only(answer("check", "--socket", stage.socket, "--duration", 4), "kernel-hotspot")

    def profiles():
        with open_history(stage.folder / "state") as history:
            ticks = [tick for segment in history.segments for tick in history.ticks(segment)]
        return [sample for tick in ticks for sample in tick.frame.samples if isinstance(sample, Profile)]

    seen = wait_for(lambda: (found := profiles()) and found[-1].hz < max(p.hz for p in found) and found)
    counts = {
        hz: max(sum(stack.count for stack in p.stacks if stack.pid == job.pid) for p in seen if p.hz == hz)
        for hz in (seen[0].hz, max(p.hz for p in seen))
    }
    low, high = counts.values()
    assert high > 2 * low


@pytest.mark.parametrize(("cpus", "is_split"), [(1, False), (256, True)])
def test_a_small_lru_map_is_split_among_many_cpus_and_keeps_its_entries(monkeypatch, cpus, is_split):
    monkeypatch.setattr("os.cpu_count", lambda: cpus)
    with closing(libbpf.load("steps", {})) as program:
        details = Path(f"/proc/self/fdinfo/{program.maps['steppers']}").read_text()
    assert ("map_flags:\t0x2\n" in details) is is_split
    assert int(re.search(r"max_entries:\t(\d+)", details)[1]) >= 512
