"""Defines the samples of accelerators, the PCI tree, and the kernel's messages on them.

The rules in the docstring of `stallwatch.samples` hold here too.
"""

from collections.abc import Collection
from typing import Literal

from stallwatch.samples.matches import Match
from stallwatch.samples.records import Record, Sample

SPEEDS_GTS = (2.5, 5.0, 8.0, 16.0, 32.0, 64.0, 128.0)
"""By PCIe generation, from the first."""


def speed_of(generation: float | None) -> float | None:
    """Returns the GT/s of a PCIe generation, or None for an unknown one."""
    return SPEEDS_GTS[int(generation) - 1] if generation and 1 <= generation <= len(SPEEDS_GTS) else None


class PcieLink(Record, frozen=True):
    """Holds a PCIe link's current and highest speed and width."""

    speed_gts: float | None = None
    width: int | None = None
    max_speed_gts: float | None = None
    max_width: int | None = None
    source: str = ""


EventKind = Literal["xid", "switch xid", "lost", "start failed", "out of memory", "correctable", "nonfatal", "fatal"]


class DeviceEvent(Record, frozen=True):
    """Counts the messages of one kind on one device. The text and source are those of the first."""

    kind: EventKind
    address: str
    source: str
    code: int | None = None
    count: int = 1
    text: str = ""
    nonfatal: bool = False
    """This kind of message says when it is fatal, and this one does not say so."""
    age_s: float | None = None
    """The age of the latest message."""
    before_restart: bool = False
    """The driver or the node has been started again since the latest one."""
    time: int | None = None
    """The time of the latest message in a file, as `log_times.py` counts it."""


# Accelerators

Reason = Literal[
    "idle", "power cap", "hardware slowdown", "thermal slowdown", "hardware thermal slowdown", "power brake"
]


class Slice(Record, frozen=True):
    """Describes one MIG instance."""

    name: str
    memory_bytes: int | None = None
    used_bytes: int | None = None
    sm_active: float | None = None
    pids: tuple[int, ...] = ()


class Gpu(Record, frozen=True):
    """Holds one reading of an accelerator of any make. Shares run from 0 to 1."""

    address: str
    """Its PCI address; `GPU 3` where only its index is known."""
    source: str = ""
    lines: dict[str, int] = {}
    """By field, its line in the file `source`."""
    index: int | None = None
    name: str = ""
    uuid: str = ""
    make: Literal["nvidia", "gaudi", "amd"] = "nvidia"
    utilisation: float | None = None
    """The share of the time in which any kernel ran, even one that only waits."""
    sm_active: float | None = None
    tensor_active: float | None = None
    memory_active: float | None = None
    """The share of the memory's bandwidth in use where that is known, or else the share of the time."""
    memory_bytes: int | None = None
    used_bytes: int | None = None
    free_bytes: int | None = None
    bar1_bytes: int | None = None
    sm_mhz: int | None = None
    max_sm_mhz: int | None = None
    reasons: tuple[Reason, ...] | None = None
    """Why its clocks are held down."""
    thermal_slowdown_s: float | None = None
    """How long the software's thermal slowdown has lasted, short breaks aside. Only a live probe knows it."""
    temperature_c: float | None = None
    power_w: float | None = None
    limit_w: float | None = None
    default_limit_w: float | None = None
    link: PcieLink | None = None
    """The highest speed is that of card and slot together; the highest width is the card's alone."""
    replays: int | None = None
    pcie_bytes_per_s: float | None = None
    nvlink_bytes_per_s: float | None = None
    nvlinks: int | None = None
    """The number of NVLinks that are up."""
    most_nvlinks: int | None = None
    """The most NVLinks that were up at any time since we began to watch."""
    uncorrected_errors: int | None = None
    """Uncorrected memory errors since the driver was loaded or the card reset."""
    beyond_repair: str | None = None
    """The damage that its memory can no longer repair; empty if there is none."""
    remap_pending: bool | None = None
    fabric: str | None = None
    """`ready`, `not started` or `in progress`; or `error`, `degraded` or `unhealthy`, which details may follow."""
    fabric_s: float | None = None
    """How long a fabric that is not ready has been in that state. Only a live probe knows it."""
    recovery: str | None = None
    """What the driver asks to have done; empty where it says that nothing is needed."""
    status: str | None = None
    """The status of a Gaudi that is out of order; empty for a healthy one."""
    lost: str | None = None
    """The error with which it cannot be reached."""
    lost_code: int | None = None
    """NVML's number for that error."""
    pids: tuple[int, ...] | None = None
    slices: tuple[Slice, ...] | None = None
    """None unless MIG is on."""

    def serves_only(self, pids: Collection[int]) -> bool:
        """Tells whether its activity is that of these processes alone: it is not split, and no other job is on it."""
        return self.slices is None and {pid in pids for pid in self.pids or ()} != {True, False}

    def cite(self, field: str) -> str:
        """Returns where a field was read: the source, with the line if that is known."""
        return f"{self.source}:{self.lines[field]}" if field in self.lines else self.source


class Hang(Record, frozen=True):
    """Describes a call into the driver that has not returned."""

    seconds: float
    address: str | None = None
    """None while the library starts."""
    starting: bool = False
    """The call may have to start or stop a GPU, which takes seconds where persistence mode is off."""


class Gpus(Sample, frozen=True):
    """Holds one reading of all the node's accelerators."""

    gpus: tuple[Gpu, ...] = ()
    driver: str = ""
    hang: Hang | None = None
    unlisted: int = 0
    """GPUs that the driver counts, and that a file leaves out or we may not open."""
    resumed_s: float | None = None
    """The time since an operator's pause ended."""
    xids: tuple[DeviceEvent, ...] = ()
    """The Xids that NVML has delivered since we began to watch. They have no text."""
    sees_xids: bool = False
    """NVML delivers the Xids of every GPU."""


# PCI

Role = Literal["gpu", "nic", "nvme", "bridge", "other"]
Port = Literal["root", "upstream", "downstream", "legacy"]


class Bar(Record, frozen=True):
    """Describes a memory BAR of a PCI function. ROMs and the BARs of its virtual functions are left out."""

    index: int
    size_bytes: int | None = None
    largest_bytes: int | None = None
    """The largest size that it can be resized to."""
    assigned: bool = True
    prefetchable: bool = True
    source: str = ""


class PciDevice(Record, frozen=True):
    """Describes one PCI function: its place in the tree, its link, its BARs and its errors."""

    address: str
    source: str = ""
    role: Role = "other"
    vendor: int | None = None
    device: int | None = None
    name: str = ""
    """What its users call it: `mlx5_0`, `nvme2`, or else its model."""
    driver: str = ""
    parent: str | None = None
    port: Port | None = None
    """The kind of port, for a bridge."""
    numa_node: int | None = None
    link: PcieLink | None = None
    bars: tuple[Bar, ...] = ()
    window_bytes: int | None = None
    """A bridge's prefetchable window."""
    redirects: bool | None = None
    """ACS sends peer traffic up to the root complex."""
    acs_source: str = ""
    errors: dict[str, int] | None = None
    """The AER counts that rose: `correctable`, `nonfatal` and `fatal`."""
    lost: bool = False
    """Its configuration space reads as all ones."""


class Pci(Sample, frozen=True):
    """Lists accelerators, NICs, NVMe drives and the bridges above them.

    The live probe sends it on a change, and once a minute.
    """

    devices: tuple[PciDevice, ...] = ()
    others: tuple[str, ...] = ()
    """On a live node, the functions behind bridges that are of no known role. The kernel's log may know better."""
    virtual: bool = False


# Kernel messages

Cmdqv = Literal["absent", "present", "present, use unseen", "off", "in use"]


class KernelLog(Sample, frozen=True):
    """Sums up the kernel's messages so far. The live probe sends it on a change, and once a minute."""

    events: tuple[DeviceEvent, ...] = ()
    devices: tuple[PciDevice, ...] = ()
    """The devices as the latest boot left them."""
    host_windows: dict[str, int] = {}
    """By root bus, as `0000:00`, the bytes of its largest memory window."""
    virtual: bool = False
    has_boot: bool = False
    boot_time: int | None = None
    has_driver_start: bool = False
    cmdqv: Cmdqv | None = None
    matches: tuple[Match, ...] = ()
    roles: dict[str, Role] = {}
    """By address, what the devices with faults are for, where a file's other messages show it."""
