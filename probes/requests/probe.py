"""Gives the `Requests` sample: each server's HTTP requests, timed from their arrival to their reply's last byte.

It reads TCP's tracepoints through `requests.bpf.c`, which is attached only while a job that does not train listens.
"""

import time
from collections.abc import Sequence
from itertools import chain

from stallwatch.probes.bpf import maps
from stallwatch.probes.bpf.loader import require_bpf
from stallwatch.probes.probe import Context, Probe
from stallwatch.probes.requests.listeners import Listener, Listeners
from stallwatch.probes.requests.tally import JobTally
from stallwatch.probes.requests.tracer import PortReading, Tracer
from stallwatch.samples import Job, Jobs, Steps
from stallwatch.samples.requests import Requests

# A job's endpoints are watched for so long after it was last found.
KEEP_GONE_S = 30.0


class RequestsProbe(Probe):
    """Watches the endpoints of the jobs that listen. With no such job, nothing is attached to their packets."""

    name = "requests"
    yields = Requests
    needs = (Jobs,)
    loader = "ebpf, libbpf"
    deadline_s = 2.0  # the tick that meets the first listener loads the program

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        require_bpf(context, "libbpf")
        self._listeners: Listeners | None = None
        self._tracer: Tracer | None = None
        self._tallies: dict[str, JobTally] = {}
        self._trainers: set[str] = set()
        self._steppers: set[str] = set()

    def read(self, span_s: float | None) -> Requests:
        now = time.monotonic()
        self._note_steps()
        jobs = [job for job in self.jobs if job.id not in self._trainers]
        self._follow(jobs, now)
        readings, now_ns = self._read_endpoints(), time.monotonic_ns()
        self._read_workers(now)
        described = {job_id: tally.describe(readings, now_ns, span_s or 0.0) for job_id, tally in self._tallies.items()}
        return Requests(source="tcp", jobs=tuple(filter(None, (described.get(job.id) for job in jobs))))

    def close(self) -> None:
        self.context.publish(Requests())  # other probes must not go on taking these jobs for servers
        if self._tracer:
            self._tracer.close()
        if self._listeners:
            self._listeners.close()

    def _note_steps(self) -> None:
        """Notes the jobs that make steps, and those that train. The steps probe's last sample is recent enough."""
        ids, steps = {job.id for job in self.jobs}, self.context.latest(Steps)
        for job in steps.jobs if steps else ():
            if kinds := {rank.counted_by for rank in job.ranks if rank.counted_by}:
                self._steppers.add(job.id)
                if kinds - {"executions"}:  # a server on JAX makes those too
                    self._trainers.add(job.id)
        self._steppers &= ids
        self._trainers &= ids

    def _follow(self, jobs: Sequence[Job], now: float) -> None:
        """Keeps a tally for each job that listens, or has."""
        if jobs and not self._listeners:
            self._listeners = Listeners(self.context)
        found = self._listeners.of(jobs, now) if jobs and self._listeners else {}
        holders: dict[maps.Endpoint, list[Listener]] = {}
        for listener in chain.from_iterable(found.values()):
            holders.setdefault(listener.endpoint, []).append(listener)
        for job in jobs:
            if job.id in found or job.id in self._tallies:
                self._tallies[job.id] = tally = self._tallies.get(job.id) or JobTally(job.id)
                tally.update(found.get(job.id, ()), now)
                tally.has_peers = job.collective or job.id in self._steppers
                same = (one for endpoint in tally.listeners for one in holders.get(endpoint, ()))
                tally.shared_ports = {one.endpoint.port for one in same if one.pid not in job.pids}
        for job_id, tally in list(self._tallies.items()):
            if now - tally.seen > KEEP_GONE_S or job_id in self._trainers:
                del self._tallies[job_id]

    def _read_workers(self, now: float) -> None:
        pids = {pid for tally in self._tallies.values() for pid in tally.worker_pids}
        sums = self._tracer.read_workers(pids) if self._tracer else {}
        for tally in self._tallies.values():
            tally.workers.update({pid: sums[pid] for pid in tally.worker_pids & sums.keys()}, now)

    def _read_endpoints(self) -> dict[maps.Endpoint, PortReading]:
        endpoints = {endpoint for tally in self._tallies.values() for endpoint in tally.listeners}
        if not endpoints:
            if self._tracer:
                self._tracer.watch(endpoints)
            return {}
        self._tracer = tracer = self._tracer or Tracer(self.context)
        tracer.watch(endpoints)
        self.dropped = tracer.program.dropped()
        return tracer.read()
