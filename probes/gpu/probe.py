"""Reads the accelerators through their vendor's backend, and gives `Gpus` samples.

NVIDIA GPUs are read through NVML, and Gaudi cards from sysfs and through HLML. The libraries are called in a child
process, which ends during an operator's pause so that the driver is free.
"""

import time
from collections import defaultdict
from typing import Any

import msgspec

from stallwatch.probes.counters import Counters
from stallwatch.probes.devices.accelerators import PCI
from stallwatch.probes.devices.pci_identity import full_address
from stallwatch.probes.gpu.backend import Backend
from stallwatch.probes.gpu.child_client import ChildClient, Reply
from stallwatch.probes.gpu.gaudi.backend import GaudiBackend
from stallwatch.probes.gpu.nvidia.backend import NvidiaBackend
from stallwatch.probes.gpu.state import GpuState
from stallwatch.probes.gpu.tracking import StateDurations, XidHistory
from stallwatch.probes.probe import Absent, Context, Paused, Probe, Unavailable
from stallwatch.samples.devices import Gpu, Gpus, Hang, speed_of

# The last one that detects its cards is used. NVIDIA's is listed first, as it takes any node that has its library.
BACKENDS: tuple[type[Backend], ...] = (NvidiaBackend, GaudiBackend)
_ACCELERATORS = " or ".join(backend.vendor for backend in BACKENDS) + " accelerators"

REPLY_TIMEOUT_S = 0.25
REDETECT_S, RETRY_S = 60.0, 10.0
# While the driver does not answer, its last list of processes stays valid for this long.
USERS_VALID_S = 10.0
# The driver's thermal slowdown comes and goes while a GPU stays at its temperature limit.
THERMAL_BREAK_S = 10.0


def _lists_processes(row: dict[str, Any]) -> bool:
    """Tells whether a GPU's reading names its processes, for the whole card or for each of its MIG instances."""
    slices = row.get("slices")
    return row.get("pids") is not None or (slices is not None and all("pids" in part for part in slices))


def _gpus_by_pid(gpus: tuple[Gpu, ...]) -> dict[int, tuple[str, ...]]:
    """Returns the addresses of the GPUs that each process computes on, by PID."""
    users: defaultdict[int, tuple[str, ...]] = defaultdict(tuple)
    for gpu in gpus:
        for pid in {*(gpu.pids or ()), *(pid for part in gpu.slices or () for pid in part.pids)}:
            users[pid] += (gpu.address,)
    return dict(users)


class GpuProbe(Probe):
    """Reports each accelerator's activity, memory, clocks, links and health, or that the driver hangs."""

    name = "gpu"
    yields = Gpus
    deadline_s = 2.0

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._state = context.shared(GpuState)
        self._child: ChildClient | None = None
        self._start_at: float | None = None
        """When to start the next child, or None if none is due."""
        self._span_s = 0.0
        self._replays: Counters[str] = Counters()
        self._most_nvlinks: dict[str, int] = {}
        self._thermal_slowdowns, self._fabric_states = StateDurations(THERMAL_BREAK_S), StateDurations()
        self._xids = XidHistory()
        self._refuse_if_paused()
        self._backend = self._detect()
        self.loader, self.limit = self._backend.loader, self._backend.limit
        self._start_child()

    def _detect(self) -> Backend:
        for kind in reversed(BACKENDS):
            if (backend := kind(self.host)).detect():
                return backend
        why = self.lacking(_ACCELERATORS, PCI)
        raise type(why)(why.reason, why.enable, retry_s=REDETECT_S if self.host.live else 0)

    def _start_child(self) -> None:
        """Starts the child if the backend has a library. While an earlier child still lives, the start stays due."""
        if module := self._backend.library_module:
            self._start_at = self._start_at or time.monotonic()
            if self._state.reap_child():
                self._child, self._start_at = ChildClient(self.context, module), None
                self._child.request()  # it loads the library while the other probes start

    def _refuse_if_paused(self) -> None:
        if time.monotonic() < self._state.paused_until:
            self._state.reap_child()
            raise Paused("paused by an operator", "`stallwatch pause gpu --end`", retry_s=0.01)

    def read(self, span_s: float | None) -> Gpus | None:
        self._refuse_if_paused()
        if self._start_at and time.monotonic() >= self._start_at:
            self._start_child()
        reply = self._child.ask(REPLY_TIMEOUT_S) if self._child else Reply()
        if self._start_at and self._backend.needs_library:  # an earlier child was killed, and is stuck in the driver
            reply = Hang(seconds=round(time.monotonic() - self._start_at, 1), address="an earlier GPU", starting=True)
        self._span_s += span_s or 0.0  # a slow reading covers several ticks
        if sample := self._sample(reply):
            sample, self._span_s = msgspec.structs.replace(sample, span_s=self._span_s or None), 0.0
        return sample

    def close(self) -> None:
        self._state.users = None
        child, self._child = self._child, None
        if child:
            child.close()

    def _sample(self, reply: Reply | Hang) -> Gpus | None:
        """Returns the sample for the child's reply, or None for a hang of under a second."""
        source, paused_until = self._backend.source, self._state.paused_until
        resumed_s = round(time.monotonic() - paused_until, 1) if paused_until else None
        if isinstance(reply, Hang):
            self.limit = Unavailable(f"{source} has not answered for {reply.seconds:.0f} s", "see dmesg")
            if reply.seconds > USERS_VALID_S:
                self._state.users = None
            address = reply.address and (full_address(reply.address) or reply.address)
            hang = msgspec.structs.replace(reply, address=address)
            sample = Gpus(source=source, hang=hang, resumed_s=resumed_s, xids=self._xids.events())
            return sample if reply.seconds >= 1 else None
        if self._child:
            self.limit = None
        if reply.error:
            self._handle_error(reply.error, reply.code)
        rows = self._backend.complete({full_address(row["address"]) or row["address"]: row for row in reply.gpus or ()})
        if not rows:
            self.close()
            raise Unavailable(f"{source} lists no GPU", "give this container or cgroup the GPUs", retry_s=RETRY_S)
        replays = self._replays.advance({address: row.get("replays") for address, row in rows.items()})
        gpus = tuple(
            self._gpu(address, {"source": source} | row, replays.get(address)) for address, row in rows.items()
        )
        knows_users = not reply.unlisted and all(map(_lists_processes, rows.values()))
        self._state.users = _gpus_by_pid(gpus) if knows_users else None
        for address, row in rows.items():
            self._xids.add(address, row.get("xids", ()))
        return Gpus(
            source=source,
            gpus=gpus,
            driver=reply.driver,
            unlisted=reply.unlisted,
            resumed_s=resumed_s,
            xids=self._xids.events(),
            sees_xids=all("xids" in row for row in rows.values()),
        )

    def _handle_error(self, error: str, code: int | None) -> None:
        """Ends the child and raises `Unavailable`, unless the backend can do without its library for a while."""
        self._refuse_if_paused()  # a pause kills the child, which is no error
        self.close()
        if (why := self._backend.explain(error, code)) is None:
            raise Absent(f"no {_ACCELERATORS}", retry_s=REDETECT_S)
        if self._backend.needs_library:
            raise Unavailable(why.reason, why.enable, retry_s=RETRY_S)
        self.limit, self._start_at = why, time.monotonic() + REDETECT_S

    def _gpu(self, address: str, row: dict[str, Any], replays: int | None) -> Gpu:
        """Builds a `Gpu` from one reading, and adds the fields that depend on earlier readings."""
        if row.get("nvlinks") is not None:
            self._most_nvlinks[address] = max(self._most_nvlinks.get(address, 0), row["nvlinks"])
        link = {
            "speed_gts": speed_of(row.get("generation")),
            "max_speed_gts": speed_of(row.get("max_generation")),
            "width": row.get("width") or None,
            "max_width": row.get("max_width") or None,
        }
        reasons, fabric = row.get("reasons") or (), row.get("fabric")
        is_hot = "thermal slowdown" in reasons and "idle" not in reasons
        derived = {
            "link": link | {"source": self._backend.source} if any(link.values()) else None,
            "address": address,
            "replays": replays,
            "most_nvlinks": self._most_nvlinks.get(address),
            "thermal_slowdown_s": self._thermal_slowdowns.advance(address, "hot" if is_hot else None, self._span_s),
            "fabric_s": self._fabric_states.advance(address, None if fabric == "ready" else fabric, self._span_s),
        }
        return msgspec.convert(row | derived, Gpu)
