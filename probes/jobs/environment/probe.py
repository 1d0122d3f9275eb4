"""Gives the `Views` sample: how each job's NCCL, HCCL and cuFile are set up.

It reads `/proc/PID/{environ,mem,maps,fd,root}` of a job's first rank, and what the host offers for GPUDirect.
"""

import json
import logging
import re
import threading
from dataclasses import dataclass, field

import msgspec

from stallwatch.probes.host import Host
from stallwatch.probes.jobs.discovery.backoff import Backoff
from stallwatch.probes.jobs.environment import collectives, direct_storage
from stallwatch.probes.jobs.environment.process import RankProcess
from stallwatch.probes.probe import ChangeFilter, Context, Probe, Unavailable
from stallwatch.probes.sandbox.isolation import leave_descriptors, run_briefly
from stallwatch.probes.symbols.cache import SymbolCache
from stallwatch.samples import Job, Jobs
from stallwatch.samples.environment import Collectives, CuFile, DirectHost, SourcedValue, Views

log = logging.getLogger("stallwatch")

# Libraries are loaded late, so a job is inspected again with a backoff, up to this many ticks.
LONGEST_PAUSE_TICKS = 128
INSPECT_TIMEOUT_S = 0.3
MAX_THREADS = 16
_PEERMEM = (
    "/sys/module/nvidia_peermem",
    "/sys/module/nv_peer_mem",
    *(f"/sys/kernel/mm/memory_peers/{name}" for name in ("nv_mem", "nv_mem_nc", "nvidia-peermem")),
)
NVIDIA_VERSION = "/proc/driver/nvidia/version"
FIRST_DMA_BUF_KERNEL = (5, 12)

_Found = tuple[Collectives | None, CuFile | None]


@dataclass
class _Inspection:
    """Holds the latest result of inspecting one job, and the thread that may still be at it."""

    pid: int
    backoff: Backoff = field(default_factory=Backoff)
    thread: threading.Thread | None = None
    found: _Found | None = None

    @property
    def is_running(self) -> bool:
        return self.thread is not None and self.thread.is_alive()

    def run(self, host: Host, job: Job, environ_address: int | None) -> None:
        if host.live:
            leave_descriptors()
        try:
            process = RankProcess(host, self.pid, environ_address)
            if process.readable:
                self.found = _as_unicode((collectives.describe(process, job), direct_storage.describe(process, job)))
        except Exception:  # an error in one job must not hide the others
            log.debug("cannot look into job %s", job.id, exc_info=True)


def _as_unicode(found: _Found) -> _Found:
    """Replaces what is not valid Unicode. A job's file names may be any bytes, which the store and socket refuse."""
    text = json.dumps(msgspec.to_builtins(found), ensure_ascii=False)
    return msgspec.json.decode(text.encode(errors="replace"), type=_Found)


class EnvironmentProbe(Probe):
    """Inspects each job on a thread of its own, since a job's paths may lead to a dead mount."""

    name = "job-view"
    yields = Views
    needs = (Jobs,)
    loader = "procfs"
    deadline_s = 2.0

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._inspections: dict[str, _Inspection] = {}
        self._threads: list[threading.Thread] = []
        self._changes, self._ticks = ChangeFilter(self.host), 0
        self._direct_host = DirectHost(peermem=False)
        self._direct_io = direct_storage.DirectIo()

    def read(self, span_s: float | None) -> Views | None:
        jobs = [job for job in self.jobs if job.ranks and job.origin != "busiest"]
        if not jobs and not self.host.live:
            raise Unavailable("the tree shows no job", "copy /proc/PID of its ranks, or give `analyze` its log")
        self._ticks += 1
        self._inspections = {job.id: self._inspect(job) for job in jobs}
        found = [inspection.found for inspection in self._inspections.values() if inspection.found]
        sample = Views(
            source="/proc",
            collectives=tuple(view for view, _ in found if view),
            cufile=self._direct_io.confirm(self.host, [view for _, view in found if view]),
            host=self._direct_host,
            unread_jobs=tuple(name for name, inspection in self._inspections.items() if not inspection.found),
        )
        return sample if self._changes.changed(sample) else None

    def _environ_address(self, job: Job) -> int | None:
        """Returns where the first rank's current environment lies in its memory, if it is to be read from there.

        That needs the symbolizer's child process, which is started for this alone only if the job has accelerators.
        """
        if self.host.live and (self.context.shared_if_made(SymbolCache) or job.gpus):
            return self.context.shared(SymbolCache).environ_address(job.ranks[0].pid)
        return None

    def _inspect(self, job: Job) -> _Inspection:
        """Returns a job's inspection, after running it again if it is due."""
        inspection = self._inspections.get(job.id)
        if inspection is None or (inspection.pid not in job.pids and not inspection.is_running):
            inspection = _Inspection(job.ranks[0].pid, found=inspection.found if inspection else None)
        if inspection.is_running or (self.host.live and self._ticks < inspection.backoff.due):
            return inspection
        self._threads = [thread for thread in self._threads if thread.is_alive()]
        if len(self._threads) < MAX_THREADS:
            inspection.pid = job.ranks[0].pid
            inspection.backoff.postpone(self._ticks, LONGEST_PAUSE_TICKS)
            address = self._environ_address(job)
            timeout_s = INSPECT_TIMEOUT_S / (1 + len(self._threads)) if self.host.live else None
            inspection.thread = run_briefly("job view", timeout_s, inspection.run, self.host, job, address)
            self._threads.append(inspection.thread)
            if not inspection.found or inspection.found[0]:
                self._direct_host = _read_direct_host(self.host)
        return inspection


def _read_direct_host(host: Host) -> DirectHost:
    """Reads what the host offers for GPUDirect RDMA: a peer memory module, dma-buf, and a topology file."""
    version, release = host.text(NVIDIA_VERSION), host.text("/proc/sys/kernel/osrelease") or ""
    no_dma_buf, numbers = None, re.match(r"(\d{1,3})\.(\d{1,3})", release)
    if version and "Open Kernel Module" not in version:
        no_dma_buf = SourcedValue(value="NVIDIA's proprietary module has no dma-buf", source=NVIDIA_VERSION)
    elif numbers and tuple(map(int, numbers.groups())) < FIRST_DMA_BUF_KERNEL and ".el" not in release:  # backports
        no_dma_buf = SourcedValue(
            value=f"Linux {numbers[0]} has no dma-buf for RDMA", source="/proc/sys/kernel/osrelease"
        )
    settings = collectives.parse_conf(host.text(collectives.SYSTEM_CONF) or "", collectives.SYSTEM_CONF)
    named = settings.get("NCCL_TOPO_FILE")
    default = SourcedValue(value=collectives.DEFAULT_TOPOLOGY, source="the host")
    return DirectHost(
        peermem=any(map(host.exists, _PEERMEM)),
        no_dma_buf=no_dma_buf if host.exists("/sys/module") else None,
        topology=next((one for one in (named, default) if one and one.value and host.exists(one.value)), None),
    )
