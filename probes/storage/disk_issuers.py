"""Finds the processes behind the write-back that the kernel issues in its own name, from `/proc/PID/io`."""

from collections.abc import Iterable
from functools import lru_cache

from stallwatch.probes.counters import Counters
from stallwatch.probes.probe import Context
from stallwatch.probes.process_io import ProcessIo
from stallwatch.probes.processes.table import EXITED_NAME, PF_KTHREAD, read_stat
from stallwatch.samples import Disk, Writer

# When the kernel writes back this much in a tick, writers are looked for during the next SEARCH_TICKS. Logs and
# journals write less.
WRITE_BACK_BYTES = 1 << 20
SEARCH_TICKS = 30
MAX_KNOWN = 4096


class IssuerFinder:
    """Tells kernel threads from processes among a disk's issuers, and finds who dirtied the pages that they write."""

    def __init__(self, context: Context) -> None:
        self._context, self._io = context, context.shared(ProcessIo)
        self.in_kernel = lru_cache(MAX_KNOWN)(self._read_in_kernel)
        self._written: Counters[int] = Counters()
        self._ticks_left = 0

    def _read_in_kernel(self, pid: int, name: str) -> bool:
        """Returns whether an issuer is a kernel thread. PID 0 is an interrupt on an idle CPU.

        `name` only tells a reused PID apart in the cache.
        """
        stat = read_stat(self._context.host, pid)
        return bool(stat.flags & PF_KTHREAD) if stat else not pid

    def writers(self, disks: Iterable[Disk]) -> tuple[Writer, ...]:
        """Returns the working processes that wrote to files in this tick, if there has been heavy write-back lately."""
        host = self._context.host
        by_kernel = (
            min(one.size_bytes, disk.writes.size_bytes) for disk in disks for one in disk.issuers if one.in_kernel
        )
        self._ticks_left = SEARCH_TICKS if sum(by_kernel) >= WRITE_BACK_BYTES else max(0, self._ticks_left - 1)
        pids = self._context.working_pids if self._ticks_left else ()
        rises = self._written.advance({pid: self._io.of(pid).get("write_bytes") for pid in pids})
        return tuple(
            Writer(pid=pid, name=host.text(f"/proc/{pid}/comm") or EXITED_NAME, size_bytes=rise)
            for pid, rise in rises.items()
            if rise
        )
