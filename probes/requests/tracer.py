"""Loads and attaches `requests.bpf.c`, tells it which endpoints to watch, and reads what it has counted on each."""

import itertools
import platform
from collections.abc import Set
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache

from stallwatch.probes.bpf import maps
from stallwatch.probes.bpf.loader import load_with_btf
from stallwatch.probes.bpf.program import BpfProgram
from stallwatch.probes.probe import Context, Unavailable
from stallwatch.util.step_times import bucket_of

MOST_ENDPOINTS = MOST_WORKERS = 1024
_BUCKET_BITS, _ROW_BUCKETS, _FILTER_BYTES = 7, 32, 1024  # as in `flights.h` and `requests.bpf.c`
# A request can begin only once the functions that end it are attached.
_PACKET_FUNCTIONS = ("on_send", "on_read", "on_arrive")


@dataclass
class PortReading:
    """Holds an endpoint's sums since it was first watched, and its histograms since the last reading."""

    sums: maps.PortSums
    times: dict[int, int] = field(default_factory=dict)
    first_byte_times: dict[int, int] = field(default_factory=dict)


@lru_cache(maxsize=64)
def _buckets(from_us: int) -> tuple[int, ...]:
    """Returns, for each bucket of a row of BPF's, the bucket of `util.step_times` that holds its middle."""
    width_us = 1 << max(0, from_us.bit_length() - _BUCKET_BITS)
    return tuple(bucket_of((from_us + (index + 0.5) * width_us) / 1e6) for index in range(_ROW_BUCKETS))


def _page_symbols() -> maps.PageSymbols:
    wanted = {b"vmemmap_base": 0, b"page_offset_base": 0}
    if platform.machine() == "x86_64":
        with suppress(OSError), open("/proc/kallsyms", "rb") as kallsyms:
            rows = (line.split() for line in kallsyms if line.endswith(b"_base\n"))
            wanted |= {name: int(address, 16) for address, _, name in rows if name in wanted}
    if not all(wanted.values()):
        enable = "boot Linux 6.12 or newer; on x86-64, an older one will do if /proc/kallsyms shows `vmemmap_base`"
        raise Unavailable("this kernel does not let BPF read TCP's segments", enable)
    return maps.PageSymbols(*wanted.values())


def _load(context: Context) -> BpfProgram:
    """Loads the functions that let the kernel copy from a packet, or else those that find its pages themselves."""
    with suppress(Unavailable):
        return load_with_btf(context, "requests", {}, ("on_state", *_PACKET_FUNCTIONS))
    symbols = _page_symbols()
    program = load_with_btf(context, "requests", {}, ("on_state", *(f"{name}_pages" for name in _PACKET_FUNCTIONS)))
    program.map(maps.PAGE_SYMBOLS).set(0, symbols)
    return program


class Tracer:
    """Is attached to the network's tracepoints only while it watches an endpoint.

    The program stays loaded in between, since some kernels take a second of CPU time to verify it.
    """

    def __init__(self, context: Context) -> None:
        self.program = program = _load(context)
        self._endpoints, self._ports = program.map(maps.ENDPOINTS), program.map(maps.PORTS)
        self._times, self._workers = program.map(maps.TIMES), program.map(maps.WORKERS)
        self._worker_pids: set[int] = set()
        self._numbers: dict[maps.Endpoint, int] = {}
        self._sums: dict[int, maps.PortSums] = {}
        self._unused_numbers = itertools.count(1)

    def watch(self, endpoints: Set[maps.Endpoint]) -> None:
        if endpoints == self._numbers.keys():
            return
        if not self._numbers:
            self._attach()
        ports = {endpoint.port % _FILTER_BYTES for endpoint in endpoints}
        self.program.map(maps.PORT_FILTER).set(0, maps.PortFilter(bytes(at in ports for at in range(_FILTER_BYTES))))
        for endpoint in self._numbers.keys() - endpoints:
            self._endpoints.delete(endpoint)
            self._ports.delete(self._numbers.pop(endpoint))
        for endpoint in itertools.islice(endpoints - self._numbers.keys(), MOST_ENDPOINTS - len(self._numbers)):
            self._numbers[endpoint] = number = next(self._unused_numbers)
            self._ports.set(number, maps.PortSums())
            self._endpoints.set(endpoint, number)
        if not endpoints:
            self.program.detach()

    def _attach(self) -> None:
        # Connections that closed while nothing was attached are still listed, and new sockets reuse their addresses.
        self.program.map(maps.CONNECTIONS).items(drain=True)
        for name in ("on_state", *_PACKET_FUNCTIONS):
            self.program.attach(name if name in self.program.functions else f"{name}_pages")

    def read(self) -> dict[maps.Endpoint, PortReading]:
        before, self._sums = self._sums, dict(self._ports.items())
        readings = {number: PortReading(sums) for number, sums in self._sums.items()}
        for key, row in self._times.items(drain=True) if self._sums != before else ():
            if reading := readings.get(key.port):
                times = reading.first_byte_times if key.is_first_byte else reading.times
                counts = memoryview(row.counts).cast("I").tolist()
                for bucket, count in itertools.compress(zip(_buckets(key.from_us), counts, strict=True), counts):
                    times[bucket] = times.get(bucket, 0) + count
        return {endpoint: readings[number] for endpoint, number in self._numbers.items() if number in readings}

    def read_workers(self, pids: Set[int]) -> dict[int, maps.WorkerSums]:
        """Returns the sums of these processes, each since it was first asked for."""
        for pid in self._worker_pids - pids:
            self._workers.delete(pid)
        self._worker_pids &= pids
        for pid in itertools.islice(pids - self._worker_pids, MOST_WORKERS - len(self._worker_pids)):
            self._workers.set(pid, maps.WorkerSums())
            self._worker_pids.add(pid)
        return dict(self._workers.items()) if pids else {}

    def close(self) -> None:
        self.program.close()
