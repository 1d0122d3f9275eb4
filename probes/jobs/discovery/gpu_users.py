"""Keeps track of which processes have an accelerator open, by the driver's list or by `/proc/PID/fd`."""

from collections.abc import Collection, Mapping

from stallwatch.probes.devices.accelerators import NVIDIA_PROC_DIR, device_addresses, held_devices
from stallwatch.probes.host import Host
from stallwatch.probes.jobs.discovery.backoff import Backoff
from stallwatch.probes.jobs.discovery.schedulers import SLURMSTEPD
from stallwatch.probes.processes.table import Process, ProcessTable
from stallwatch.probes.symbols.mappings import read_mappings

# These programs open every accelerator and compute on none. The kernel cuts names at 15 characters.
SYSTEM_PROGRAMS = (
    *("nvidia-persiste", "nvidia-smi", "nvidia-powerd", "nvidia-device-p", "nvidia-cuda-mps", "nvidia-imex"),
    *("nv-hostengine", "nv-fabricmanage", "dcgm", "gpu-feature-dis", "nvtop", "nvitop", "hl-smi", "Xorg", "stallwatch"),
    SLURMSTEPD,  # with GPU accounting
)
CUDA_LIBRARIES = ("libcuda.so", "libcudart", "libcublas", "libcufile", "libnccl", "libtorch_cuda")
# Listing descriptors is slow, so a working process is checked with a backoff, up to this many ticks. The second limit
# is for a node with no accelerator.
LONGEST_PAUSE_TICKS, LONGEST_PAUSE_WITHOUT_DEVICES = 16, 64
DEVICES_EVERY_TICKS = 60


def _computes(host: Host, pid: int, devices: frozenset[str]) -> bool:
    """Returns whether a process with these device files open may compute. A monitor opens NVIDIA's without CUDA."""
    if not any(device.startswith("/dev/nvidia") for device in devices):
        return True
    mappings = read_mappings(host, pid)
    return not mappings or any(mapping.name.startswith(CUDA_LIBRARIES) for mapping in mappings)


class GpuUsers:
    """Knows each accelerator's PCI address (`addresses`), and the accelerators that each process uses (`held`)."""

    def __init__(self) -> None:
        self.addresses: dict[str, str] = {}
        self.held: dict[Process, frozenset[str]] = {}
        self._backoffs: dict[Process, Backoff] = {}
        self._users: Mapping[int, tuple[str, ...]] = {}
        self._cards: list[str] = []
        self._ticks = 0

    def update(
        self, host: Host, table: ProcessTable, working: Collection[int], users: Mapping[int, tuple[str, ...]] | None
    ) -> None:
        """Brings both up to date. Call it once a tick.

        `users` is the driver's list, if there is one. It is preferred, since CUDA opens GPUs that it does not use.
        """
        self._users = users or {}
        had_none = not self.addresses
        # Reading NVIDIA's files calls into a driver that may hang, so they are read again only for other cards.
        if self._ticks % DEVICES_EVERY_TICKS == 0:
            cards = host.names(NVIDIA_PROC_DIR)
            if not (cards and self.addresses and cards == self._cards):
                self.addresses, self._cards = device_addresses(host), cards
        self._ticks += 1
        self._backoffs = {process: backoff for process, backoff in self._backoffs.items() if process.alive}
        self.held = {process: devices for process, devices in self.held.items() if process.alive}
        listed = (table.by_pid.get(pid) for pid in self._users)
        known = [one for one in listed if one and one.alive and not one.name.startswith(SYSTEM_PROGRAMS)]
        # A list with no process that we know is of another PID namespace, or has only MPS's server.
        if known or users == {}:
            self.held, self._backoffs = {process: frozenset(self._users[process.pid]) for process in known}, {}
            return
        everyone = not host.live or (had_none and self.addresses)
        longest = (LONGEST_PAUSE_TICKS if self.addresses else LONGEST_PAUSE_WITHOUT_DEVICES) if host.live else 1
        for pid in list(table.by_pid) if everyone else working:
            process = table.by_pid.get(pid)
            if process is None or process.in_kernel or not process.alive:
                continue
            backoff = self._backoffs.get(process) or self._backoffs.setdefault(process, Backoff())
            if self._ticks >= backoff.due:
                backoff.postpone(self._ticks, longest)
                devices = held_devices(host, pid)
                is_user = devices and table.refresh(host, pid) and not process.name.startswith(SYSTEM_PROGRAMS)
                if is_user and (process in self.held or _computes(host, pid, devices)):
                    self.held[process] = devices
                else:
                    self.held.pop(process, None)

    def accelerators(self, process: Process) -> tuple[str, ...]:
        """Returns the PCI addresses of a process's accelerators, or the device files where those are unknown."""
        return self._users.get(process.pid) or tuple(
            sorted(self.addresses.get(device, device) for device in self.held.get(process, ()))
        )
