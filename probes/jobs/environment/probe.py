"""The probe itself. A job's paths may lead to a dead mount, so each look has a thread of its own."""

import json
import logging
import re
import threading
from dataclasses import dataclass

import msgspec

from stallwatch.probes.host import Host
from stallwatch.probes.jobs.environment import collectives, direct_storage
from stallwatch.probes.jobs.environment.process import RankProcess
from stallwatch.probes.probe import ChangeFilter, Context, Probe, Unavailable
from stallwatch.probes.sandbox.isolation import leave_descriptors
from stallwatch.probes.symbols.cache import SymbolCache
from stallwatch.samples import Job, Jobs
from stallwatch.samples.environment import Collectives, CuFile, DirectHost, SourcedValue, Views

log = logging.getLogger("stallwatch")

# Libraries are loaded late, so a job is looked at again after twice as many ticks each time.
LONGEST_PAUSE_TICKS = 128
PATIENCE_S = 0.3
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
class _Look:
    pid: int
    due: int = 0
    pause: int = 1
    thread: threading.Thread | None = None
    found: _Found | None = None

    def take(self, host: Host, job: Job, environ_address: int | None) -> None:
        if host.live:
            leave_descriptors()
        try:
            process = RankProcess(host, self.pid, environ_address)
            if process.readable:
                self.found = _as_unicode((collectives.describe(process, job), direct_storage.describe(process, job)))
        except Exception:  # one job's files must not blind us to the others'
            log.debug("cannot look into job %s", job.id, exc_info=True)


def _as_unicode(found: _Found) -> _Found:
    """The names of a job's files may be any bytes, which neither the store nor the socket can carry."""
    text = json.dumps(msgspec.to_builtins(found), ensure_ascii=False)
    return msgspec.json.decode(text.encode(errors="replace"), type=_Found)


class ViewsProbe(Probe):
    name = "job-view"
    yields = Views
    needs = (Jobs,)
    loader = "procfs"
    deadline_s = 2.0

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._looks: dict[str, _Look] = {}
        self._threads: list[threading.Thread] = []
        self._repeats, self._ticks = ChangeFilter(self.host), 0
        self._offer = DirectHost(peermem=False)
        self._direct_io = direct_storage.DirectIo()

    def read(self, span_s: float | None) -> Views | None:
        jobs = [job for job in self.jobs if job.ranks and job.origin != "busiest"]
        if not jobs and not self.host.live:
            raise Unavailable("the tree shows no job", "copy /proc/PID of its ranks, or give `analyze` its log")
        self._ticks += 1
        self._looks = {job.id: self._look(job) for job in jobs}
        found = [look.found for look in self._looks.values() if look.found]
        sample = Views(
            source="/proc",
            collectives=tuple(view for view, _ in found if view),
            cufile=self._direct_io.confirm(self.host, [view for _, view in found if view]),
            host=self._offer,
            unread_jobs=tuple(name for name, look in self._looks.items() if not look.found),
        )
        return sample if self._repeats.changed(sample) else None

    def _reads_memory(self, job: Job) -> bool:
        """The reader of symbols is a child process, which is started for this only where a job has accelerators."""
        return self.host.live and bool(self.context.shared_if_made(SymbolCache) or job.gpus)

    def _look(self, job: Job) -> _Look:
        look = self._looks.get(job.id)
        if look is None or (look.pid not in job.pids and not (look.thread and look.thread.is_alive())):
            look = _Look(job.ranks[0].pid, found=look.found if look else None)
        if (look.thread and look.thread.is_alive()) or (self.host.live and self._ticks < look.due):
            return look
        self._threads = [thread for thread in self._threads if thread.is_alive()]
        if len(self._threads) < MAX_THREADS:
            look.pid, look.due, look.pause = (
                job.ranks[0].pid,
                self._ticks + look.pause,
                min(2 * look.pause, LONGEST_PAUSE_TICKS),
            )
            address = self.context.shared(SymbolCache).environ_address(look.pid) if self._reads_memory(job) else None
            look.thread = threading.Thread(
                target=look.take, args=(self.host, job, address), name="job view", daemon=True
            )
            look.thread.start()
            look.thread.join(PATIENCE_S / (1 + len(self._threads)) if self.host.live else None)
            self._threads.append(look.thread)
            if not look.found or look.found[0]:
                self._offer = _offer(self.host)
        return look


def _offer(host: Host) -> DirectHost:
    version, release = host.text(NVIDIA_VERSION), host.text("/proc/sys/kernel/osrelease") or ""
    no_dma_buf, numbers = None, re.match(r"(\d{1,3})\.(\d{1,3})", release)
    if version and "Open Kernel Module" not in version:
        no_dma_buf = SourcedValue(value="NVIDIA's proprietary module has no dma-buf", source=NVIDIA_VERSION)
    elif numbers and tuple(map(int, numbers.groups())) < FIRST_DMA_BUF_KERNEL and ".el" not in release:  # backports
        no_dma_buf = SourcedValue(
            value=f"Linux {numbers[0]} has no dma-buf for RDMA", source="/proc/sys/kernel/osrelease"
        )
    named = collectives.parse_conf(host.text(collectives.SYSTEM_CONF) or "", collectives.SYSTEM_CONF).get(
        "NCCL_TOPO_FILE"
    )
    default = SourcedValue(value=collectives.DEFAULT_TOPOLOGY, source="the host")
    return DirectHost(
        peermem=any(map(host.exists, _PEERMEM)),
        no_dma_buf=no_dma_buf if host.exists("/sys/module") else None,
        topology=next((one for one in (named, default) if one and one.value and host.exists(one.value)), None),
    )
