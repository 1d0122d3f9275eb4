"""Real PyTorch jobs, under each launcher. The daemon starts first, and has to find them by itself."""

import time
from functools import cache, partial
from itertools import islice

from lab.scenario import HERE, Scenario
from lab.scenarios.training import on_stacked_loop, slow_disk
from stallwatch import Client
from support.launchers import LAUNCHERS, launch


@cache
def trains(launcher, source=lambda rig: "", **options):
    def job(rig):
        launched = launch(rig, launcher, source=source(rig), **options).wait_for_steps()
        rig.process, rig.panel, rig.io, rig.cpu = launched.process, launched.panel, launched.cgroup, rig.cgroup()
        return rig.process

    return job


def slow_transform(rig):
    rig.panel.transform_s = rig.draw("transform_s", 0.08, 0.2)


def three_with_a_baseline(rig):
    """A new baseline is still being refined, and would take in a mild fault. So this one has been there for 20 s."""
    trains("torchrun-3")(rig)
    ticks = 0
    with Client(rig.socket, timeout_s=120) as client:
        for answer in islice(client.follow(), 120):
            ticks += any(job.steps and job.steps.baseline_s for job in answer.signals.jobs or ())
            if ticks == 20:
                return rig.process
    raise AssertionError("the job got no baseline")


def step_s(panel, seconds=3):
    before = panel.steps
    time.sleep(seconds)
    return seconds / (panel.steps - before)


def mildly_slowed_rank(rig):
    """Adds work until the steps take 12% longer. Where ranks share CPUs, the same work costs from 5% to 15%."""
    usual_s = step_s(rig.panel)
    rig.panel.extra_share = rig.draw("extra_share", 0.3, 0.35)
    while step_s(rig.panel) < 1.12 * usual_s:
        rig.panel.extra_share += 0.08
    return "log_metrics"


def slowed_rank(rig, ranks):
    """Three ranks that share two CPUs, and have no baseline yet, need more extra work: 32% makes a gap of only 11%."""
    rig.panel.extra_share = rig.draw("extra_share", *((0.3, 0.5) if ranks == 2 else (0.6, 1.0)))
    return "log_metrics"


def fresh_tensors(rig):
    rig.panel.mapped_from_bytes = 3_000_000


def evaluation(rig):
    rig.panel.transform_s, rig.panel.evaluates = 0.015, 1


def checkpoint(rig):
    rig.panel.saves = 1


def noisy_neighbours(rig):
    for _ in range(4):
        rig.neighbour("busy", name="greedy", cpus=None)
    return "torch_job.py", "greedy"


def of_one(name, job, *rest, **options):
    return Scenario(name, HERE, job, *rest, found=(0,), **options)


def of_two(name, job, *rest, **options):
    return Scenario(name, HERE, job, *rest, found=(0, 1), **options)


def late_rank(name, job):
    found = (0, 1, 2) if name in ("torch-torchrun-3", "torch-elastic") else (0, 1)
    late = {"ranks": found[-1:], "words": (f"rank {found[-1]} (PID",)}
    change = partial(slowed_rank, ranks=len(found))
    return Scenario(name, HERE, job, change, "straggler", "stall", found=found, **late, watch_s=20)


ALONE, TORCHRUN = trains("python"), trains("torchrun")
SLOW_TRANSFORM = {"change": slow_transform, "verdict": "input-bound", "kind": "stall", "function": "random_crop"}
SCENARIOS = [
    *(late_rank(f"torch-{launcher}", trains(launcher)) for launcher in LAUNCHERS if launcher != "python"),
    late_rank("torch-torchrun-in-a-container", trains("torchrun", container=True)),
    late_rank("torch-lightning-in-a-container", trains("lightning", container=True)),
    Scenario(
        "torch-mild-of-three",
        HERE,
        three_with_a_baseline,
        mildly_slowed_rank,
        "straggler",
        "stall",
        found=(0, 1, 2),
        ranks=(2,),
        watch_s=30,
    ),
    of_two("torch-slow-transform", TORCHRUN, **SLOW_TRANSFORM),
    of_two("torch-slow-disk", trains("torchrun", on_stacked_loop), slow_disk, "storage-latency", "stall"),
    of_two("torch-rank-0-saves", TORCHRUN, checkpoint, like="straggler", unchecked=True),
    of_two(
        "torch-a-thread-for-every-core",
        trains("spawn", threads=2, workers=0),
        None,
        "cpu-contention",
        "stall",
        advice=("OMP_NUM_THREADS=1",),
    ),
    of_one("torch-one-worker", ALONE, **SLOW_TRANSFORM, words=("1 loader,",), advice=("num_workers=2",)),
    of_one("torch-no-workers", trains("python", workers=0), **SLOW_TRANSFORM, advice=("num_workers=1",)),
    of_one(
        "torch-four-workers",
        trains("python", workers=4, threads=""),
        **SLOW_TRANSFORM,
        words=("its own loaders",),
        advice=("more workers would not help",),
    ),
    of_one("torch-page-faults", ALONE, fresh_tensors, "kernel-hotspot", "stall", advice=("MALLOC_TRIM_THRESHOLD_=1",)),
    of_one("torch-noisy-neighbours", ALONE, noisy_neighbours, "cpu-contention", "stall"),
    of_one("torch-evaluates", ALONE, evaluation, like="input-bound", unchecked=True),
    of_one("torch-saves", ALONE, checkpoint, like="input-bound", unchecked=True),
]
