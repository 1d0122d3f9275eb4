"""Checks each verdict's cost against the truth: the share of its time that the job would have saved."""

import tempfile
from contextlib import closing
from pathlib import Path
from time import monotonic

from lab.rig import CORE, OTHER, Rig
from lab.scenarios.pytorch import trains as torch
from lab.scenarios.training import loader, on_a_store, on_fuse, on_loop, on_stacked_loop, ranks, trains
from stallwatch import Client
from support.command import wait_for

HEALTHY_S, FAULTY_S = 3, 10
ONE, PIPELINE, LOCKSTEP, PYTORCH = "one process", "a loader", "two ranks", "PyTorch"
POINTS = {ONE: 5, PIPELINE: 10, LOCKSTEP: 10, PYTORCH: 5}


def knob(name):
    return lambda rig, value: setattr(rig.panel, name, value)


def quota(rig, cpus):
    rig.cpu.add(rig.process)
    rig.cpu.limit_cpu(cpus)


def hogs(cpu):
    """Each strength adds to those before it."""
    return lambda rig, works: [rig.neighbour(work, name="greedy", cpus=[cpu]) for work in works]


def iops(device):
    return lambda rig, per_s: rig.io.limit_io(getattr(rig, device), "riops", per_s)


MORE = ["half_busy"], ["busy"], ["busy", "busy"]
# The shape, the case, the job, the fault, and its strengths.
FAULTS = {
    "quota": (ONE, "cpu-quota", trains(gpu_s=0.005), quota, (0.65, 0.45, 0.2)),
    "hogs": (ONE, "cpu-contention", trains(gpu_s=0.005), hogs(CORE), MORE),
    "io-limit": (ONE, "io-throttle", trains(on_loop, reads=20), iops("disk"), (700, 400, 150)),
    "slow-disk": (ONE, "storage-latency", trains(on_stacked_loop), iops("backing"), (30, 20, 8)),
    "collector": (ONE, "python-gc", trains(heap=2_000_000), knob("collect_every"), (15, 6, 2)),
    "fuse": (ONE, "remote-storage", trains(on_fuse), knob("server_s"), (0.004, 0.015, 0.06)),
    "object-store": (ONE, "remote-storage", trains(on_a_store), knob("server_s"), (0.004, 0.015, 0.06)),
    "transform": (PIPELINE, "input-bound", loader(), knob("transform_s"), (0.025, 0.04, 0.2)),
    "hogs-on-loader": (
        PIPELINE,
        "cpu-contention",
        loader(transform_s=0.015),
        hogs(OTHER),
        (["busy"], ["busy"], ["busy"] * 2),
    ),
    "disk-of-loader": (PIPELINE, "storage-latency", loader(on_stacked_loop, 0.004), iops("backing"), (40, 25, 10)),
    "extra-work": (LOCKSTEP, "straggler", ranks(), knob("extra_s"), (0.005, 0.015, 0.06)),
    "hogs-on-rank": (LOCKSTEP, "cpu-contention", ranks(), hogs(OTHER), MORE),
    "torch-one-worker": (PYTORCH, "input-bound", torch("python"), knob("transform_s"), (0.05, 0.09, 0.25)),
    "torch-no-workers": (PYTORCH, "input-bound", torch("python", workers=0), knob("transform_s"), (0.015, 0.04, 0.12)),
    "torch-four-workers": (
        PYTORCH,
        "input-bound",
        torch("python", workers=4, threads=""),
        knob("transform_s"),
        (0.03, 0.05, 0.08),
    ),
    "torch-late-rank": (PYTORCH, "straggler", torch("torchrun"), knob("extra_share"), (0.3, 0.8, 2.0)),
    "torch-quota": (PYTORCH, "cpu-quota", torch("python", workers=0), quota, (0.65, 0.45, 0.2)),
    "torch-page-faults": (
        PYTORCH,
        "kernel-hotspot",
        torch("python"),
        knob("mapped_from_bytes"),
        (3_000_000, 1_000_000, 131_072),
    ),
}
# Where the fault is in the job's own CPU time, the truth is this time of the job's, as a share of its wall time.
OWN_TIMES = {"torch-one-worker": "input_s", "torch-no-workers": "input_s", "torch-page-faults": "kernel_s"}
# It takes time to receive a batch from a worker, however early that is ready. The healthy run shows how much.
RECEIVES_BATCHES = {"torch-one-worker"}


def _each_step(panel, watch, own_time):
    """The wall time, the first rank's CPU time outside the collector, and the job's `own_time`."""

    def now():
        step = panel.steps
        wait_for(lambda: panel.steps > step, pause_s=0.001)
        return panel.steps, monotonic(), panel.cpu_s - panel.collector_s, getattr(panel, own_time)

    before, result, after = now(), watch(), now()
    steps, *times_s = (b - a for a, b in zip(before, after, strict=True))
    return *(time_s / steps for time_s in times_s), result


def _watched(rig, seconds, own_time):
    daemon = rig.daemon("--pid", rig.process.pid)
    with closing(Client(rig.socket)) as client:
        client.status()
        each = _each_step(rig.panel, lambda: client.check(seconds), own_time)
    daemon.terminate()
    daemon.wait()
    rig.run(f"rm -r {rig.folder}/state")
    return each


def measure(name, only=slice(None)):
    """Returns `[true share, the verdict's share or None, other stalls]` for each strength.

    This machine's speed drifts, so the healthy time is the faulty run's own CPU time plus the healthy run's waits.
    """
    shape, case, job, fault, strengths = FAULTS[name]
    rows, own_time = [], OWN_TIMES.get(name, "input_s")
    with tempfile.TemporaryDirectory(prefix="stallwatch-lab-") as folder, Rig(Path(folder), 0) as rig:
        if shape != PYTORCH:
            rig.keep_off_the_job()
        job(rig)
        # The waits of real ranks for each other vary from second to second.
        watch_s = FAULTY_S if name == "torch-late-rank" else HEALTHY_S
        healthy_s, healthy_cpu_s, healthy_own_s, _ = _watched(rig, watch_s, own_time)
        for strength in strengths[only]:
            fault(rig, strength)
            faulty_s, cpu_s, own_s, answer = _watched(rig, FAULTY_S * (2 if own_time == "kernel_s" else 1), own_time)
            shares = {verdict.case: verdict.lost.share for verdict in answer.verdicts if verdict.lost}
            own_s -= healthy_own_s if name in RECEIVES_BATCHES else 0.0
            truth = own_s / faulty_s if name in OWN_TIMES else 1 - (cpu_s + healthy_s - healthy_cpu_s) / faulty_s
            rows.append([round(truth, 3), shares.pop(case, None), sorted(shares)])
    return rows


def wrong(name, rows):
    apart = POINTS[FAULTS[name][0]] / 100
    off = [f"said {ours} of a true {truth}" for truth, ours, _ in rows if abs((ours or 0) - truth) > apart]
    return off + [f"also blamed {case}" for _, _, others in rows for case in others]
