"""Finds the names in a sample that a case may put into a sentence, and that tell whose node or job it is."""

from collections.abc import Iterator

from stallwatch.samples import OWN_THREADS, AnySample, Disks, Drives, IoLimits, Jobs, Memory, Mounts, Rank, Volumes
from stallwatch.samples.devices import Gpus
from stallwatch.samples.environment import Views
from stallwatch.samples.requests import ServerMetrics, Starts
from stallwatch.samples.steps import Steps
from stallwatch.schema.history import NameKind

Name = tuple[str, NameKind]


def _of_thread(thread: Rank) -> Iterator[Name]:
    yield thread.name, "process"
    yield from ((one.name, "process") for one in thread.holders if one.pid and not one.in_kernel)
    for wait in thread.waits:
        yield wait.server, "process" if wait.system == "FUSE" else "host"
        if wait.kind == "file system":
            yield wait.whom, "path"
        elif wait.kind == "thread" and wait.whom != OWN_THREADS:
            yield wait.whom, "process"


def names_in(sample: AnySample) -> Iterator[Name]:
    """Yields each private name in a sample with its kind, for redaction. A name may be empty."""
    if isinstance(sample, Jobs):
        for job in sample.jobs:
            yield from ((job.id, "job"), (job.name, "process"), (job.part_of or "", "job"))
            yield f"{job.namespace}/{job.pod}" if job.pod else "", "pod"
            yield from ((quota.cgroup, "path") for quota in job.quotas or ())
            yield from (name for thread in job.threads for name in _of_thread(thread))
    elif isinstance(sample, Steps):
        for steps in sample.jobs:
            yield from ((steps.id, "job"), (steps.checkpoint_folder or "", "path"))
    elif isinstance(sample, ServerMetrics):
        yield from ((reading.source, "host") for reading in sample.servers)
    elif isinstance(sample, Starts):
        yield from ((start.mount or "", "path") for start in sample.jobs)
    elif isinstance(sample, Disks):
        yield from ((one.name, "process") for disk in sample.disks for one in disk.issuers if not one.in_kernel)
        yield from ((one.name, "process") for one in sample.writers)
    elif isinstance(sample, IoLimits | Memory):
        yield from ((limit.cgroup, "path") for limit in sample.limits)
    elif isinstance(sample, Mounts):
        for mount in sample.mounts:
            yield from ((mount.path, "path"), (mount.server, "host"))
    elif isinstance(sample, Volumes):
        yield from ((volume.mount, "path") for volume in sample.volumes)
        yield from ((volume.device, "path") for volume in sample.volumes if "/" in volume.device)
    elif isinstance(sample, Drives):
        yield from ((drive.serial, "serial") for drive in sample.drives)
    elif isinstance(sample, Gpus):
        yield from ((gpu.uuid, "serial") for gpu in sample.gpus)
    elif isinstance(sample, Views):
        yield from ((one.topology.path, "path") for one in sample.collectives if one.topology)
        settings = (item for one in sample.collectives for item in one.settings.items())
        yield from ((seen.value, "path") for name, seen in settings if name.endswith("FILE") or "/" in seen.value)
