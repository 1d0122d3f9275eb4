"""Loop devices that are really slow, and really read."""

import json
import subprocess

import pytest

from stallwatch import Client
from support.command import only, undisturbed, wait_for
from support.marks import needs, needs_ebpf

pytestmark = [needs_ebpf, needs("losetup")]


def slow_disk(stage, iops):
    """A device whose backing store is throttled, for the readers in the cgroup that comes with it."""
    backing = stage.loop_device()
    disk, cgroup = stage.loop_device(backing), stage.cgroup("io")
    cgroup.limit_io(backing, "riops", iops)
    return disk, cgroup


def fio(stage, disk, cgroup, *options):
    join = f'echo $$ > {cgroup.folder}/cgroup.procs && exec "$@"'
    job = ["--name=read", f"--filename={disk}", "--rw=randread", "--direct=1", "--output-format=json", "--thread"]
    return stage.start("sh", "-c", join, "sh", "fio", *job, *options, stdout=subprocess.PIPE)


@needs("fio")
def test_waiting_in_io_getevents_counts_as_a_disk_wait(stage):
    disk, cgroup = slow_disk(stage, 40)
    job = fio(stage, disk, cgroup, "--ioengine=libaio", "--time_based", "--runtime=60")
    result = undisturbed("check", "--pid", job.pid, "--duration", 4)
    assert only(result, "storage-latency")["lost"]["share"] > 0.7


def test_a_slow_disk_that_only_others_use_is_quiet(stage):
    disk, cgroup = slow_disk(stage, 40)
    stage.workload("read_disk", disk, name="backup", cgroup=cgroup)
    assert undisturbed("check", "--pid", stage.workload("busy").pid, "--duration", 3)["verdicts"] == []


@needs("fio")
def test_the_histogram_agrees_with_fio(stage):
    # The throttle lets most reads through at once and holds some for long, so the tail is worth comparing.
    disk, cgroup = slow_disk(stage, 200)
    stage.daemon()
    with Client(stage.socket) as client, Client(stage.socket) as onlooker:
        client.begin()
        reader = fio(stage, disk, cgroup, "--ioengine=psync", "--number_ios=1000", "--lat_percentiles=1")
        theirs = json.loads(reader.communicate()[0])["jobs"][0]["read"]
        ticks = onlooker.follow()
        next(ticks)
        wait_for(lambda: not next(d for d in next(ticks).signals.disks if d.name == disk.name).iops)
        ours = next(signal for signal in client.end().signals.disks if signal.name == disk.name)
    issuer = ours.issuers[0]
    assert (issuer.pid, issuer.name, issuer.requests, issuer.size_bytes) == (
        reader.pid,
        "fio",
        1000,
        theirs["io_bytes"],
    )
    percentiles = {float(name): ns / 1e6 for name, ns in theirs["lat_ns"]["percentile"].items()}
    # A bucket is up to an eighth wide, and only fio counts the system call and its own wake-up.
    assert ours.read.p50_ms == pytest.approx(percentiles[50], rel=0.125, abs=0.2)
    assert ours.read.p99_ms == pytest.approx(percentiles[99], rel=0.125)
    assert ours.read.p999_ms == pytest.approx(percentiles[99.9], rel=0.125)
    assert ours.read.mean_ms == pytest.approx(theirs["lat_ns"]["mean"] / 1e6, rel=0.1)
