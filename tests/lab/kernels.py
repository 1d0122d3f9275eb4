"""Checks that the probes load on a kernel, and that what they count agrees with the kernel's own accounts."""

import re
import tempfile
import time
from pathlib import Path

from lab.machine import OLDEST_SUITE, Machine
from lab.rig import CORE, OTHER, Rig
from stallwatch import Client
from support.command import stallwatch, wait_for
from support.stage import CGROUPS

# The other probes with a BPF program wait for a job that needs them.
ALWAYS_ON_BPF = ("jobs", "block", "profile")
WATCH_S = 4
READS = 500  # few enough for each to be followed


def machines(series):
    return [
        Machine(arch, kernel, suite, cgroups, drives="a")
        for arch in ("amd64", "arm64")
        for suite, kernel in ((OLDEST_SUITE, 0), *((None, kernel) for kernel in range(series)))
        for cgroups in (1, 2)
    ]


def measure(in_guest):
    """Returns `[what, ours, theirs, how far apart they may be]` for each comparison."""
    with tempfile.TemporaryDirectory(prefix="stallwatch-lab-") as folder, Rig(Path(folder), 0) as rig:
        rig.keep_off_the_job()
        disk = rig.nvme() if in_guest else rig.loop_device()
        rig.daemon()
        with Client(rig.socket) as client:
            probes = client.status().probes
        on_bpf = sum("libbpf" in (probe.loader or "") for probe in probes if probe.name in ALWAYS_ON_BPF)
        broken = sum(probe.state == "failed" or probe.dropped > 0 for probe in probes)
        rows = [("probes on eBPF", on_bpf, len(ALWAYS_ON_BPF), 0), ("probes that fail or drop events", broken, 0, 0)]
        return [
            *rows,
            *_ledger(rig),
            *_quota(rig),
            *_profile(rig),
            *_waits(rig),
            *_requests(rig, disk),
            *_limits(rig, disk),
        ]


def _watch(rig, job, counters):
    """The job's answer, and how fast the kernel's counters rose meanwhile."""
    with Client(rig.socket) as client:
        client.track(pids=[job.pid])
        client.check()
        before, began = counters(), time.monotonic()
        answer = client.check(WATCH_S)
        rates = [(b - a) / (time.monotonic() - began) for a, b in zip(before, counters(), strict=True)]
    rig.stop(job)
    return answer, rates


def _schedstat(job):
    return lambda: [int(ns) / 1e9 for ns in Path(f"/proc/{job.pid}/schedstat").read_text().split()[:2]]


def _ledger(rig):
    hog, job = rig.neighbour("half_busy", cpus=[CORE]), rig.job("busy")
    answer, (running, waiting) = _watch(rig, job, _schedstat(job))
    rig.stop(hog)
    ledger = answer.signals.jobs[0].ledger
    return [("running", ledger.running, running, 0.1), ("waiting for a CPU", ledger.cpu_wait, waiting, 0.05)]


def _quota(rig):
    cgroup = rig.cgroup()
    cgroup.limit_cpu(0.3)
    name, scale = ("throttled_usec", 1e6) if cgroup.v2 else ("throttled_time", 1e9)

    def throttled():
        return [int((cgroup.folder / "cpu.stat").read_text().partition(name)[2].split()[0]) / scale]

    answer, (share,) = _watch(rig, rig.job("busy", cgroup=cgroup), throttled)
    return [("under a quota", answer.signals.jobs[0].ledger.quota, share, 0.08)]


def _profile(rig):
    job = rig.job("draw_random")
    done = stallwatch("flame", "--socket", rig.socket, "--pid", job.pid, "--format", "folded", "--duration", 2)
    rig.stop(job)
    rows = [(stack, int(us)) for stack, _, us in (line.rpartition(" ") for line in done.stdout.splitlines())]
    # An emulator delivers some ticks only once the call has returned.
    known = [(stack, us) for stack, us in rows if re.search(r"draw_random \(.*\[libc[^;]*($|;.*getrandom)", stack)]
    right, whole = sum(us for stack, us in known if "unknown" not in stack), sum(us for _, us in rows)
    in_kernel = sum(us for stack, us in known if "getrandom" in stack.partition("[libc")[2].partition(";")[2])
    return [
        ("samples on the known path", right / whole, 1.0, 0.1),
        ("of all, in its call", in_kernel / whole, 1.0, 0.4),
    ]


def _waits(rig):
    rig.panel.transform_s = 0.1
    job = rig.train(loader="process", loader_cpu=OTHER)
    answer, (running, waiting) = _watch(rig, job, _schedstat(job))
    fed = sum(one.share for one in answer.signals.jobs[0].details if one.name.startswith("one that is"))
    return [("waiting for a loader", fed, 1 - running - waiting, 0.08)]


def _requests(rig, disk):
    with Client(rig.socket) as client, Client(rig.socket) as onlooker:
        client.begin()
        reader = rig.job("read_some", disk, READS)
        reader.wait()
        ticks = onlooker.follow()
        next(ticks)
        wait_for(lambda: not any(one.iops for one in next(ticks).signals.disks if one.name == disk.name))
        (signal,) = [one for one in client.end().signals.disks if one.name == disk.name]
    return [("requests", sum(one.requests for one in signal.issuers if one.pid == reader.pid), READS, 0)]


def _told(rig, job, case, name):
    """A figure from the evidence of a verdict."""
    with Client(rig.socket) as client:
        client.track(pids=[job.pid])
        answers = client.follow()
        found = wait_for(
            lambda: [e.value for v in next(answers).verdicts for e in v.evidence if (v.case, e.name) == (case, name)]
        )
    rig.stop(job)
    return found[0]


def _limits(rig, disk):
    io = rig.cgroup("io")
    io.limit_io(disk, "riops", 100)
    yield (
        "reads a second under a limit",
        _told(rig, rig.job("read_disk", disk, cgroup=io), "io-throttle", "used"),
        100,
        20,
    )
    if io.v2 or (CGROUPS / "memory/memory.limit_in_bytes").exists():  # newer kernels may be built without it
        memory, data = rig.cgroup("memory"), rig.folder / "sparse"
        memory.limit_memory(50)
        rig.run(f"truncate -s 100M {data}")
        yield "memory limit", _told(rig, rig.job("touch_file", data, cgroup=memory), "memory-pressure", "limit"), 50, 0


def wrong(rows):
    return [f"{what}: {ours:g}, not {theirs:g}" for what, ours, theirs, apart in rows if abs(ours - theirs) > apart]
