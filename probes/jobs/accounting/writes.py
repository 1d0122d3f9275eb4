"""Reads from `/proc/PID/io` how much a rank and its data loaders write to files, which reveals a checkpoint."""

from msgspec.structs import replace

from stallwatch.probes.jobs.accounting.thread_samples import difference
from stallwatch.probes.process_io import ProcessIo
from stallwatch.samples import Loader, Rank

# A process that is waited for less than this share of the tick is not read.
WAITED_SHARE = 0.1


class WriteCounter:
    """Counts the bytes that processes write in each tick, and reads each process at most once a tick."""

    def __init__(self, io: ProcessIo) -> None:
        self._io = io
        self._before: dict[int, int | None] = {}
        self._now: dict[int, int | None] = {}

    def next_tick(self) -> None:
        self._before, self._now = self._now, {}

    def with_writes(self, ranks: tuple[Rank, ...], span_s: float) -> tuple[Rank, ...]:
        """Returns a job's ranks with `written_bytes`, for those that a verdict might blame."""
        min_wait_s = WAITED_SHARE * span_s
        has_straggler = any(wait.kind == "rank" and wait.wait_s >= min_wait_s for rank in ranks for wait in rank.waits)

        def of_loader(loader: Loader) -> Loader:
            return replace(loader, thread=self._read(loader.thread))

        described = []
        for rank in ranks:
            waits_for_loaders = sum(loader.waited_s for loader in rank.loaders) >= min_wait_s > 0
            rank = replace(rank, loaders=tuple(map(of_loader, rank.loaders))) if waits_for_loaders else rank
            described.append(self._read(rank) if has_straggler or rank.accelerators else rank)
        return tuple(described)

    def _read(self, thread: Rank) -> Rank:
        if thread.pid not in self._now:
            self._now[thread.pid] = self._io.of(thread.pid).get("write_bytes")
        return replace(thread, written_bytes=difference(self._before.get(thread.pid), self._now[thread.pid]))
