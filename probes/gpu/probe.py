"""The probe itself: makes samples of the child's readings, and lets go of the driver during a pause."""

import importlib.util
import os
import time
from collections import defaultdict
from typing import Any

import msgspec

from stallwatch.probes.counters import Counters
from stallwatch.probes.devices.accelerators import NVIDIA, PCI, nvidia_gpus
from stallwatch.probes.devices.pci_identity import full_address
from stallwatch.probes.gpu.gaudi import Gaudi, gaudi_folders
from stallwatch.probes.gpu.helper import Helper, Reply
from stallwatch.probes.gpu.state import GpuState
from stallwatch.probes.gpu.tracking import Durations, XidHistory
from stallwatch.probes.host import Host
from stallwatch.probes.probe import Absent, Context, Paused, Probe, Unavailable
from stallwatch.samples.devices import Gpu, Gpus, Hang, speed_of

LIBRARY = "libnvidia-ml.so.1"
PATIENCE_S = 0.25
LOOK_AGAIN_S, RETRY_S = 60.0, 10.0
# While the driver does not answer, its last list of processes holds for this long.
USERS_HOLD_S = 10.0
# The driver's thermal slowdown comes and goes while a GPU stays at its temperature limit.
THERMAL_BREAK_S = 10.0
_ADVICE = {
    4: "let this user open /dev/nvidia*",
    9: "load the nvidia module",
    12: f"install the driver's {LIBRARY}, or mount it into this container",
    18: "finish the driver's upgrade: reload the module, or reboot",
}


def _has_library(host: Host) -> bool:
    """Finding that out by trying costs a Python's start."""
    folders = (*os.environ.get("LD_LIBRARY_PATH", "").split(":"), "/usr/lib", "/usr/lib64")
    folders += (f"/usr/lib/{os.uname().machine}-linux-gnu",)
    listed = LIBRARY.encode() in (host.data("/etc/ld.so.cache") or b"")
    return listed or any(host.exists(f"{folder}/{LIBRARY}") for folder in folders if folder)


def _lists_processes(row: dict[str, Any]) -> bool:
    """Tells whether a GPU's reading names its processes, for the whole card or for each of its MIG instances."""
    slices = row.get("slices")
    return row.get("pids") is not None or (slices is not None and all("pids" in part for part in slices))


def _users(gpus: tuple[Gpu, ...]) -> dict[int, tuple[str, ...]]:
    """Returns the addresses of the GPUs that each process computes on, by PID."""
    users: defaultdict[int, tuple[str, ...]] = defaultdict(tuple)
    for gpu in gpus:
        for pid in {*(gpu.pids or ()), *(pid for part in gpu.slices or () for pid in part.pids)}:
            users[pid] += (gpu.address,)
    return dict(users)


class GpuProbe(Probe):
    name = "gpu"
    yields = Gpus
    deadline_s = 2.0

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._state = context.shared(GpuState)
        self._helper: Helper | None = None
        self._start_at: float | None = None
        """For a child that is still to be started."""
        self._span_s = 0.0
        self._replays: Counters[str] = Counters()
        self._most_nvlinks: dict[str, int] = {}
        self._thermal_slowdowns, self._fabric_states = Durations(THERMAL_BREAK_S), Durations()
        self._xids = XidHistory()
        self._refuse_if_paused()
        host = self.host
        self._gaudis = [Gaudi(host, folder, index) for index, folder in enumerate(gaudi_folders(host))]
        if self._gaudis:
            if host.live and importlib.util.find_spec("pyhlml"):
                self._start("gaudi", "sysfs, hlml")
            elif host.live:
                self.limit = Unavailable("no utilisation, memory or power", "install Intel's habana-pyhlml")
        elif host.live and _has_library(host):
            self._start("nvidia", "nvml")
        elif not host.live and (nvidia_gpus(host) or host.names(NVIDIA)):
            raise Unavailable("a copied tree has no NVML", "give `stallwatch analyze` the output of `nvidia-smi -q`")
        elif nvidia_gpus(host):
            raise Unavailable(f"no {LIBRARY}", _ADVICE[12])
        else:
            why = self.lacking("NVIDIA or Gaudi accelerators", PCI)
            raise type(why)(why.reason, why.enable, retry_s=LOOK_AGAIN_S if host.live else 0)

    def _start(self, make: str, loader: str) -> None:
        self._make, self.loader, self._start_at = make, loader, time.monotonic()
        if self._state.reap_child():
            self._helper, self._start_at = Helper(self.context, make), None
            self._helper.request()  # it starts while the other probes do

    def _refuse_if_paused(self) -> None:
        if time.monotonic() < self._state.paused_until:
            self._state.reap_child()
            raise Paused("paused by an operator", "`stallwatch pause gpu --end`", retry_s=0.01)

    def read(self, span_s: float | None) -> Gpus | None:
        self._refuse_if_paused()
        if self._start_at and time.monotonic() >= self._start_at and self._state.reap_child():
            self._start(self._make, self.loader)
        reply = self._helper.ask(PATIENCE_S) if self._helper else Reply()
        if self._start_at and not self._gaudis:  # an earlier child has been killed, and cannot leave the driver
            reply = Hang(seconds=round(time.monotonic() - self._start_at, 1), address="an earlier GPU", starting=True)
        self._span_s += span_s or 0.0  # a slow reading covers several ticks
        if sample := self._sample(reply):
            sample, self._span_s = msgspec.structs.replace(sample, span_s=self._span_s or None), 0.0
        return sample

    def close(self) -> None:
        self._state.users = None
        helper, self._helper = self._helper, None
        if helper:
            helper.close()

    def _sample(self, reply: Reply | Hang) -> Gpus | None:
        source, paused_until = "HLML" if self._gaudis else "NVML", self._state.paused_until
        resumed_s = round(time.monotonic() - paused_until, 1) if paused_until else None
        if isinstance(reply, Hang):
            self.limit = Unavailable(f"{source} has not answered for {reply.seconds:.0f} s", "see dmesg")
            if reply.seconds > USERS_HOLD_S:
                self._state.users = None
            address = reply.address and (full_address(reply.address) or reply.address)
            hang = msgspec.structs.replace(reply, address=address)
            sample = Gpus(source=source, hang=hang, resumed_s=resumed_s, xids=self._xids.events())
            return sample if reply.seconds >= 1 else None
        if self._helper:
            self.limit = None
        if reply.error:
            self._refuse_if_paused()  # which is what ended the child
            self.close()
            if self._gaudis:
                self.limit, self._start_at = Unavailable(f"HLML: {reply.error}"), time.monotonic() + LOOK_AGAIN_S
            elif reply.code in (9, 12) and self.host.exists(PCI) and not nvidia_gpus(self.host):
                raise Absent("no NVIDIA or Gaudi accelerators", retry_s=LOOK_AGAIN_S)
            else:
                raise Unavailable(f"NVML: {reply.error}", _ADVICE.get(reply.code or 0), retry_s=RETRY_S)
        rows = {full_address(row["address"]) or row["address"]: row for row in reply.gpus or ()}
        if self._gaudis:
            cards = (gaudi.read() for gaudi in self._gaudis)
            rows = {card.address: rows.get(card.address, {}) | msgspec.to_builtins(card) for card in cards}
        elif not rows:
            self.close()
            raise Unavailable("NVML lists no GPU", "give this container or cgroup the GPUs", retry_s=RETRY_S)
        replays = self._replays.advance({address: row.get("replays") for address, row in rows.items()})
        gpus = tuple(
            self._gpu(address, {"source": source} | row, replays.get(address)) for address, row in rows.items()
        )
        complete = not reply.unlisted and all(map(_lists_processes, rows.values()))
        self._state.users = _users(gpus) if complete else None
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

    def _gpu(self, address: str, row: dict[str, Any], replays: int | None) -> Gpu:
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
        known = {
            "address": address,
            "replays": replays,
            "most_nvlinks": self._most_nvlinks.get(address),
            "thermal_slowdown_s": self._thermal_slowdowns.advance(address, "hot" if is_hot else None, self._span_s),
            "fabric_s": self._fabric_states.advance(address, None if fabric == "ready" else fabric, self._span_s),
        }
        return msgspec.convert(row | known | {"link": link | {"source": "NVML"} if any(link.values()) else None}, Gpu)
