"""Turns the running sums of a job's endpoints into its requests of one interval."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from msgspec.structs import replace

from stallwatch.probes.bpf import maps
from stallwatch.probes.requests.listeners import Listener
from stallwatch.probes.requests.tracer import PortReading
from stallwatch.probes.requests.workers import Workers, workers_among
from stallwatch.samples.requests import JobRequests

# The figures are unknown while more than this share of the recent requests could not be timed.
MOST_UNTIMED_SHARE = 0.1
RECENT_S = 30.0
_PLAIN_HTTP = "let a proxy in front of it pass plain HTTP/1.1 on, or use --server-metrics"
# The reason and the remedy for each counter of `PortSums` that holds requests which could not be timed.
OBSTACLES = {
    "tls": ("its requests are encrypted (TLS)", _PLAIN_HTTP),
    "http2": ("its requests come over HTTP/2 or gRPC", _PLAIN_HTTP),
    "upgraded": ("its requests come over WebSocket", "use --server-metrics"),
    "pipelined": ("its clients send requests without waiting for the replies", "use --server-metrics"),
    "unseen": ("its requests or replies cannot be followed to their end", "use --server-metrics"),
}
_COUNTS = ("started", "abandoned", "streamed", "request_bytes", "reply_bytes")
_RUNNING = (*_COUNTS, "total_ns", "client_ns", "busy_ns", "flight_ns", *OBSTACLES)
_SHARED = ("another job listens on the same port", "give each server a port of its own")


def _until(now_ns: int, sums: maps.PortSums) -> maps.PortSums:
    """Adds the time that the requests now in flight have spent since their number last changed."""
    passed_ns = max(0, now_ns - sums.changed_ns) if sums.in_flight else 0
    return replace(sums, busy_ns=sums.busy_ns + passed_ns, flight_ns=sums.flight_ns + passed_ns * sums.in_flight)


def _merged(histograms: Iterable[dict[int, int]]) -> dict[int, int]:
    filled = list(filter(None, histograms))
    if len(filled) == 1:
        return filled[0]
    merged: Counter[int] = Counter()
    for histogram in filled:
        merged.update(histogram)
    return dict(merged)


class JobTally:
    """Follows one job that listens."""

    def __init__(self, job_id: str) -> None:
        self.id, self.seen = job_id, 0.0
        self.listeners: dict[maps.Endpoint, Listener] = {}
        self.has_peers = False
        """It is a part of a computation, so that calls by gRPC come from the other parts."""
        self.shared_ports: set[int] = set()
        """Those on which another job listens too."""
        self.worker_pids: set[int] = set()
        self.workers = Workers()
        self._pids: set[tuple[maps.Endpoint, int]] = set()
        self._proxies: dict[maps.Endpoint, set[maps.Endpoint]] = {}
        """For an endpoint, the job's other ones whose process has connected to it."""
        self._before: dict[maps.Endpoint, maps.PortSums] = {}
        self._recent = dict.fromkeys(("started", *OBSTACLES), 0.0)
        self._ports: set[int] = set()
        self._obstacle: str | None = None

    def update(self, listeners: Sequence[Listener], now: float) -> None:
        """Takes the job's present listeners. One that has closed stays until its last requests have ended."""
        ending = {one: self.listeners[one] for one, sums in self._before.items() if sums.in_flight}
        self.listeners, self.seen = ending | {listener.endpoint: listener for listener in listeners}, now
        self._before = {one: sums for one, sums in self._before.items() if one in self.listeners}
        self._proxies = {one: fronts for one, fronts in self._proxies.items() if one in self.listeners}
        self._pids = {(listener.endpoint, listener.pid) for listener in listeners}
        self.worker_pids = workers_among(listeners)

    def describe(self, readings: Mapping[maps.Endpoint, PortReading], now_ns: int, span_s: float) -> JobRequests | None:
        """Returns the requests since the last call, or None until the job's first request."""
        own = self._once_each({one: readings[one] for one in self.listeners if one in readings})
        rises = dict.fromkeys(_RUNNING, 0)
        for endpoint, reading in own.items():
            sums = _until(now_ns, reading.sums)
            before, self._before[endpoint] = self._before.get(endpoint, sums), sums
            if sums == before:
                continue
            if self.has_peers or self.listeners[endpoint].is_ray_worker:
                sums = replace(sums, http2=0)
            for name in _RUNNING:
                if (rise := getattr(sums, name) - getattr(before, name)) > 0:
                    rises[name] += rise
                    self._ports.add(endpoint.port)
        if not self._ports:
            return None
        ports = tuple(sorted(self._ports))
        if self._ports & self.shared_ports:
            return JobRequests(id=self.id, ports=ports, reason=_SHARED[0], enable=_SHARED[1])
        if obstacle := self._find_obstacle(rises, span_s):
            return JobRequests(id=self.id, ports=ports, reason=OBSTACLES[obstacle][0], enable=OBSTACLES[obstacle][1])
        times = _merged(reading.times for reading in own.values())
        all_sums = [reading.sums for reading in own.values()]
        silent_since_ns = max(sums.silent_since_ns for sums in all_sums) if any(s.owed for s in all_sums) else now_ns
        return JobRequests(
            id=self.id,
            ports=ports,
            started=rises["started"],
            count=sum(times.values()),
            times=times,
            total_s=rises["total_ns"] / 1e9,
            client_s=rises["client_ns"] / 1e9,
            first_byte_times=_merged(reading.first_byte_times for reading in own.values()),
            reply_bytes=rises["reply_bytes"],
            request_bytes=rises["request_bytes"],
            in_flight=sum(sums.in_flight for sums in all_sums),
            busy_s=min(rises["busy_ns"] / 1e9, span_s),
            flight_s=rises["flight_ns"] / 1e9,
            silent_s=max(0, now_ns - silent_since_ns) / 1e9,
            streamed=rises["streamed"],
            abandoned=rises["abandoned"],
            workers=self.workers.pids,
            silent_workers=self.workers.silent(now_ns / 1e9),
        )

    def _once_each(self, own: dict[maps.Endpoint, PortReading]) -> dict[maps.Endpoint, PortReading]:
        """Leaves out one side of a proxy within the job: the inner, unless the outer times far fewer requests."""
        twice = set()
        for inner, reading in own.items():
            if caller := reading.sums.caller:
                fronts = {one for one, pid in self._pids if pid == caller and one.port != inner.port}
                self._proxies[inner] = self._proxies.get(inner, set()) | fronts
            if reading.sums.started and (fronts := self._proxies.get(inner, set()) & own.keys()):
                sees_most = 2 * sum(own[one].sums.started for one in fronts) >= reading.sums.started
                twice |= {inner} if sees_most else fronts
        for endpoint in twice:
            self._before[endpoint] = own[endpoint].sums
            self._ports.discard(endpoint.port)
        return {one: reading for one, reading in own.items() if one not in twice}

    def _find_obstacle(self, rises: Mapping[str, int], span_s: float) -> str | None:
        """Weighs the untimed requests against the timed. With neither, the last answer stands."""
        if any(rises[name] for name in self._recent):
            kept = math.exp(-span_s / RECENT_S)
            self._recent = recent = {name: count * kept + rises[name] for name, count in self._recent.items()}
            is_obstructed = sum(recent[name] for name in OBSTACLES) > MOST_UNTIMED_SHARE * recent["started"]
            self._obstacle = max(OBSTACLES, key=recent.__getitem__) if is_obstructed else None
        return self._obstacle
