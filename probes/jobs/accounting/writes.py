"""Reads from `/proc/PID/io` how much a rank and its loaders write to files, by which a checkpoint is told."""

from msgspec.structs import replace

from stallwatch.probes.host import Host
from stallwatch.probes.jobs.accounting.thread_samples import change
from stallwatch.samples import Loader, Rank

# Of the interval. A process that is waited for less than this is not read.
WAITED_SHARE = 0.1


class Writes:
    def __init__(self, host: Host) -> None:
        self._host = host
        self._before: dict[int, int | None] = {}
        self._now: dict[int, int | None] = {}

    def next_tick(self) -> None:
        self._before, self._now = self._now, {}

    def with_writes(self, ranks: tuple[Rank, ...], span_s: float) -> tuple[Rank, ...]:
        """Returns a job's ranks with `written_bytes`, for those that a verdict might blame."""
        least_s = WAITED_SHARE * span_s
        is_late = any(wait.kind == "rank" and wait.wait_s >= least_s for rank in ranks for wait in rank.waits)

        def of_loader(loader: Loader) -> Loader:
            return replace(loader, thread=self._read(loader.thread))

        described = []
        for rank in ranks:
            waits = sum(loader.waited_s for loader in rank.loaders) >= least_s > 0
            rank = replace(rank, loaders=tuple(map(of_loader, rank.loaders))) if waits else rank
            described.append(self._read(rank) if is_late or rank.accelerators else rank)
        return tuple(described)

    def _read(self, thread: Rank) -> Rank:
        if thread.pid not in self._now:
            self._now[thread.pid] = self._host.table(f"/proc/{thread.pid}/io").get("write_bytes")
        return replace(thread, written_bytes=change(self._before.get(thread.pid), self._now[thread.pid]))
