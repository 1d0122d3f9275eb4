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

MOST_ENDPOINTS = 1024
_BUCKET_BITS = 7  # as in `flights.h`
# A request can begin only once the functions that end it are attached.
_PACKET_FUNCTIONS = ("on_send", "on_read", "on_arrive")


@dataclass
class PortReading:
    """Holds an endpoint's sums since it was first watched, and its histograms since the last reading."""

    sums: maps.PortSums
    times: dict[int, int] = field(default_factory=dict)
    first_byte_times: dict[int, int] = field(default_factory=dict)


@lru_cache(maxsize=2048)
def _bucket(from_us: int) -> int:
    """Returns the bucket of `util.step_times` that holds the middle of one of BPF's."""
    return bucket_of((from_us + (1 << max(0, from_us.bit_length() - _BUCKET_BITS)) / 2) / 1e6)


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
    """Stays attached to the network's tracepoints until it is closed."""

    def __init__(self, context: Context) -> None:
        self.program = program = _load(context)
        self._endpoints, self._ports = program.map(maps.ENDPOINTS), program.map(maps.PORTS)
        self._times = program.map(maps.TIMES)
        self._numbers: dict[maps.Endpoint, int] = {}
        self._unused_numbers = itertools.count(1)
        self.attach()

    def attach(self) -> None:
        for name in ("on_state", *_PACKET_FUNCTIONS):
            self.program.attach(name if name in self.program.functions else f"{name}_pages")

    def watch(self, endpoints: Set[maps.Endpoint]) -> None:
        for endpoint in self._numbers.keys() - endpoints:
            self._endpoints.delete(endpoint)
            self._ports.delete(self._numbers.pop(endpoint))
        for endpoint in itertools.islice(endpoints - self._numbers.keys(), MOST_ENDPOINTS - len(self._numbers)):
            self._numbers[endpoint] = number = next(self._unused_numbers)
            self._ports.set(number, maps.PortSums())
            self._endpoints.set(endpoint, number)

    def read(self) -> dict[maps.Endpoint, PortReading]:
        readings = {number: PortReading(sums) for number, sums in self._ports.items()}
        for key, count in self._times.items(drain=True):
            if count and (reading := readings.get(key.port)):
                times, bucket = reading.first_byte_times if key.is_first_byte else reading.times, _bucket(key.from_us)
                times[bucket] = times.get(bucket, 0) + count
        return {endpoint: readings[number] for endpoint, number in self._numbers.items() if number in readings}

    def close(self) -> None:
        self.program.close()
