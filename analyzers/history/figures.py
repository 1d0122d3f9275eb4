"""Extracts the few figures of each tick that a timeline draws."""

from collections.abc import Collection, Iterator
from statistics import fmean, harmonic_mean

from stallwatch.analyzers.answer.signals import busy_cpu_mhz
from stallwatch.analyzers.answer.usage import BUSY_SHARE
from stallwatch.samples import Clocks, CpuLoad, Disks, Frame, Jobs, Nics, Pressure, Profile, Raid, Rdma
from stallwatch.samples.devices import Gpus
from stallwatch.samples.requests import Requests
from stallwatch.samples.steps import JobSteps, Steps

Figure = tuple[str, str, float]
"""Its name, which is part of the stored format; its subject; its value."""
STEP_MS, BASELINE_MS = "step_ms", "baseline_ms"


def _of_jobs(sample: Jobs, servers: Collection[str]) -> Iterator[Figure]:
    """Yields each job's shares. A server waits for the network and for its own threads whenever it is idle."""
    for job in sample.jobs:
        ledgers = [rank.ledger for rank in job.ranks if rank.ledger]
        if wall_s := sum(one.wall_s for one in ledgers):
            by_choice = ("accelerator", "sleep", *(("network", "thread", "rank") if job.id in servers else ()))
            waits_s = sum(w.wait_s for rank in job.ranks for w in rank.waits if w.kind not in by_choice)
            held_s = sum(one.cpu_wait_s + one.quota_s + (one.disk_s or 0) + (one.memory_s or 0) for one in ledgers)
            yield "held_up", job.id, min(1.0, (held_s + waits_s) / wall_s)
            yield "running", job.id, sum(one.running_s for one in ledgers) / wall_s


def _of_gpus(sample: Gpus) -> Iterator[Figure]:
    for name in ("utilisation", "sm_active"):
        if values := [value for gpu in sample.gpus if (value := getattr(gpu, name)) is not None]:
            yield name, "", fmean(values)
    if clocks := [gpu.sm_mhz for gpu in sample.gpus if gpu.sm_mhz and (gpu.utilisation or 0) >= BUSY_SHARE]:
        yield "sm_mhz", "", min(clocks)


def _of_disks(sample: Disks, span_s: float) -> Iterator[Figure]:
    for disk in (disk for disk in sample.disks if disk.requests):
        yield "disk_ms", disk.name, 1000 * disk.latency_s / disk.requests
        yield "disk_mb_per_s", disk.name, disk.size_bytes / span_s / 1e6
    yield from (("disk_mb_per_s", name, 0.0) for name in sample.idle)


def _of_ports(sample: Rdma | Nics, span_s: float) -> Iterator[Figure]:
    sizes = [port.sent_bytes for port in (sample.ports if isinstance(sample, Rdma) else sample.nics)]
    if known := [size for size in sizes if size is not None]:
        yield "sent_gbit_per_s", "RDMA" if isinstance(sample, Rdma) else "NICs", 8 * sum(known) / span_s / 1e9
    for port in sample.ports if isinstance(sample, Rdma) else ():
        if port.events is not None:
            yield "port_events_per_s", port.name, sum(port.events.values()) / span_s


def _of_host(frame: Frame) -> Iterator[Figure]:
    load = next((sample for sample in frame.samples if isinstance(sample, CpuLoad)), None)
    servers = {job.id for sample in frame.samples if isinstance(sample, Requests) for job in sample.jobs}
    for sample in frame.samples:
        if isinstance(sample, Jobs):
            yield from _of_jobs(sample, servers)
        elif isinstance(sample, Gpus):
            yield from _of_gpus(sample)
        elif isinstance(sample, CpuLoad) and sample.busy:
            yield "cpu_busy", "", fmean(sample.busy)
            yield "steal", "", fmean(sample.steal)
        elif isinstance(sample, Clocks) and load and (rates := busy_cpu_mhz(sample, load)):
            yield "cpu_mhz", "", fmean(rates)
        elif isinstance(sample, Profile) and (total := sum(stack.count for stack in sample.stacks)):
            yield "kernel", "", sum(stack.count for stack in sample.stacks if stack.frames) / total
        elif isinstance(sample, Pressure) and "memory" in sample.some:
            yield "memory_pressure", "", sample.some["memory"]
        elif isinstance(sample, Raid):
            yield from (("rebuilt", one.name, one.done_share) for one in sample.arrays if one.done_share is not None)
        elif isinstance(sample, Disks) and sample.span_s:
            yield from _of_disks(sample, sample.span_s)
        elif isinstance(sample, Rdma | Nics) and sample.span_s:
            yield from _of_ports(sample, sample.span_s)


def step_figures(job: JobSteps) -> Iterator[tuple[Figure, float]]:
    """Yields the mean time of the steps that a job finished in one tick, and that of its baseline, each with a weight.

    The first weighs as much as it has steps, or a tick with one slow step would count like one with fifty quick ones.
    """
    runs = [run for rank in job.ranks for run in rank.runs]
    if steps := sum(run.count for run in runs):
        yield (STEP_MS, job.id, 1000 * sum(run.training_s for run in runs) / steps), steps
    baselines = [rank.baseline.pace.mean_s if rank.baseline else 0.0 for rank in job.ranks if rank.counted_by]
    if baselines and min(baselines) > 0:
        yield (BASELINE_MS, job.id, 1000 * harmonic_mean(baselines)), 1  # a quicker rank makes more of the steps


def weighted_figures(frame: Frame) -> Iterator[tuple[Figure, float]]:
    """Yields every figure of a tick, with its weight in a mean over several ticks."""
    yield from ((figure, 1) for figure in _of_host(frame))
    for job in (job for sample in frame.samples if isinstance(sample, Steps) for job in sample.jobs):
        yield from step_figures(job)
