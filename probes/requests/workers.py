"""Finds the workers of a server that have stopped answering while others go on.

Workers are processes that listen on one endpoint, as under `uvicorn --workers` or gunicorn.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from stallwatch.probes.bpf import maps
from stallwatch.probes.requests.listeners import Listener
from stallwatch.samples.requests import OPENING_SEGMENTS, SilentWorker

LEAST_SILENCE_S = 4.0
# If a new request waits for so long with no answer from any worker, all of the server is silent.
WHOLE_SILENCE_S = 15.0


def workers_among(listeners: Iterable[Listener]) -> set[int]:
    """Returns the processes that share an endpoint with another."""
    by_endpoint: defaultdict[maps.Endpoint, set[int]] = defaultdict(set)
    for listener in listeners:
        by_endpoint[listener.endpoint].add(listener.pid)
    return {pid for pids in by_endpoint.values() if len(pids) > 1 for pid in pids}


@dataclass
class _Worker:
    """Follows one worker."""

    sums: maps.WorkerSums
    answered_at: float = -math.inf
    silent_since: float | None = None
    given_up: int = 0
    """The requests that were abandoned in this silence. A worker that hangs may take no others."""

    def update(self, sums: maps.WorkerSums, now: float) -> None:
        before, self.sums = self.sums, sums
        streams = sums.streamed - before.streamed > OPENING_SEGMENTS * (sums.started - before.started)
        if streams or sums.finished > before.finished:
            self.answered_at, self.silent_since, self.given_up = now, None, 0
        else:
            self.given_up += sums.abandoned - before.abandoned
        self.silent_since = (self.silent_since or now) if self.waiting else None

    @property
    def waiting(self) -> int:
        return max(0, self.sums.owed) + self.given_up


class Workers:
    """Follows the workers of one server. A process that only holds the socket, as a supervisor does, is none."""

    def __init__(self) -> None:
        self._workers: dict[int, _Worker] = {}
        self._asked_at: float | None = None
        """When the first request came since any worker answered."""

    @property
    def pids(self) -> tuple[int, ...]:
        return tuple(self._workers)

    def update(self, sums: Mapping[int, maps.WorkerSums], now: float) -> None:
        """Takes the present sums of the server's processes, by PID."""
        self._workers = {pid: self._workers.get(pid) or _Worker(maps.WorkerSums()) for pid in sums if sums[pid].started}
        has_arrivals = any(sums[pid].started > worker.sums.started for pid, worker in self._workers.items())
        for pid, worker in self._workers.items():
            worker.update(sums[pid], now)
        if any(worker.answered_at == now for worker in self._workers.values()):
            self._asked_at = None
        elif has_arrivals:
            self._asked_at = self._asked_at or now

    def silent(self, now: float) -> tuple[SilentWorker, ...]:
        """Returns those whose requests wait, if a worker that is not silent has answered since."""
        if self._asked_at and now - self._asked_at > WHOLE_SILENCE_S:
            return ()
        since = {pid: one.silent_since or now for pid, one in self._workers.items()}
        silent = {pid: start for pid, start in since.items() if now - start >= LEAST_SILENCE_S}
        answered_at = max((one.answered_at for pid, one in self._workers.items() if pid not in silent), default=0.0)
        return tuple(
            SilentWorker(pid, round(now - start, 2), self._workers[pid].waiting, self._workers[pid].sums.started)
            for pid, start in silent.items()
            if start < answered_at
        )
