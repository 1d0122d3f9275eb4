"""Detects an accelerator whose memory BAR has no address, or is smaller than it could be."""

from collections import defaultdict

from msgspec.structs import replace

from stallwatch.analyzers.case import CannotTell, Case, Finding, Limits, NotApplicable, Outcome, Page, fact, lacks
from stallwatch.analyzers.queries.gpus import gpu_at
from stallwatch.analyzers.queries.topology import Topology
from stallwatch.analyzers.window import Window
from stallwatch.samples.devices import Bar, Gpus, KernelLog, Pci, PciDevice
from stallwatch.text import size, some_of

NVIDIA = 0x10DE
# A BAR that can be no larger than this belongs to an integrated GPU.
BUILT_IN_BYTES = 1 << 30
_FIRMWARE = "In the firmware, turn on Above 4G Decoding and Resizable BAR, turn off CSM, and raise the high MMIO size."
_GUEST = (
    "Give the guest a larger 64-bit window: pciPassthru.use64bitMMIO and 64bitMMIOSizeGB in VMware; pci-hole64-size or"
    " OVMF's X-PciMmio64Mb, and enough physical address bits, in QEMU."
)
_NOCRS = "pci=nocrs is the last resort: it discards the firmware's windows, and can leave the node unable to boot."


def judge(window: Window, limits: Limits) -> Outcome:
    pci, log, gpus = window.latest(Pci), window.latest(KernelLog), window.latest(Gpus)
    listed = next((sample for sample in reversed(window.series(Gpus)) if sample.gpus), None)
    memory = {gpu.address: gpu.memory_bytes for gpu in listed.gpus if gpu.memory_bytes} if listed else {}
    missing = window.missing(Gpus)
    if not (window.snapshots or listed) and (missing is None or missing.planned or missing.passing):
        # A BAR that covers the memory is large enough.
        return CannotTell("the GPUs' memory is not known yet", idle=True, probe_down=True)
    if pci is None and log is None:
        return _without_pci(window, gpus)
    key = CASE.id, log and log.clock, *memory.values()
    return window.per_latest(pci or log, key, lambda: _judge_tree(window, memory))


def _without_pci(window: Window, gpus: Gpus | None) -> Outcome:
    if gpus and gpus.gpus and all((gpu.bar1_bytes or 0) >= (gpu.memory_bytes or float("inf")) for gpu in gpus.gpus):
        return []
    return CannotTell("the GPUs are not in the PCI tree that is in sight") if window.latest(Pci) else lacks(window, Pci)


def _devices(pci: Pci | None, log: KernelLog | None, *, live: bool) -> list[PciDevice]:
    """Returns the devices of the current tree, with the unassigned BARs that only the kernel's log shows."""
    devices = {device.address: device for device in pci.devices} if pci else {}
    for logged in log.devices if log else ():
        now = devices.get(logged.address)
        unplugged = live and pci and logged.role != "bridge" and logged.address not in pci.others
        if now is None and not unplugged:
            devices[logged.address] = logged
        elif now:
            bars = {bar.index: bar for bar in now.bars}
            for bar in logged.bars:
                if not bar.assigned and not (bar.index in bars and bars[bar.index].assigned):
                    bars[bar.index] = replace(bar, largest_bytes=bars.get(bar.index, bar).largest_bytes)
            devices[now.address] = replace(now, bars=tuple(bars.values()), parent=now.parent or logged.parent)
    return list(devices.values())


def _wanted_bytes(bar: Bar, memory_bytes: int | None) -> int:
    """Returns the size that a BAR should have: enough to cover the memory, as far as it can be resized."""
    covering = 1 << (memory_bytes - 1).bit_length() if memory_bytes else bar.largest_bytes or 0
    return max(bar.size_bytes or 0, min(bar.largest_bytes or 0, covering))


def _main_bar(device: PciDevice) -> Bar | None:
    """Returns the BAR that maps the device's memory. Another may be resizable too, such as AMD's doorbells."""
    return max(
        device.bars, key=lambda bar: (max(bar.largest_bytes or 0, bar.size_bytes or 0), not bar.assigned), default=None
    )


def _faulty_bar(device: PciDevice, memory_bytes: int | None) -> Bar | None:
    main = _main_bar(device)
    if main is None or device.lost:
        return None
    wanted = _wanted_bytes(main, memory_bytes)
    if not main.assigned or (main.size_bytes and main.size_bytes < wanted > BUILT_IN_BYTES):
        return main
    return next((bar for bar in device.bars if not bar.assigned), None)


def _judge_tree(window: Window, memory: dict[str, int]) -> Outcome:
    pci, log, gpus = window.latest(Pci), window.latest(KernelLog), window.latest(Gpus)
    tree = Topology(_devices(pci, log, live=not window.snapshots))
    cards = tree.having("gpu")
    by_port: defaultdict[str, list[tuple[PciDevice, Bar]]] = defaultdict(list)
    for card in cards:
        if bar := _faulty_bar(card, memory.get(card.address)):
            by_port[tree.chain(card)[0].address].append((card, bar))
    if by_port:
        virtual = bool((pci and pci.virtual) or (log and log.virtual))
        return [_finding(tree, faulty, memory, log, virtual) for faulty in by_port.values()]
    if not cards:
        return NotApplicable() if (pci or (log and log.has_boot)) and not gpus else _without_pci(window, gpus)

    def is_settled(card: PciDevice) -> bool:
        bar, gpu = _main_bar(card), gpu_at(gpus, card.address)
        covers = gpu and max(gpu.bar1_bytes or 0, (bar and bar.size_bytes) or 0) >= (gpu.memory_bytes or float("inf"))
        return bool(covers or (bar and (bar.largest_bytes or card.redirects is not None)))

    if all(map(is_settled, cards)):
        return []
    return CannotTell("no BAR lacks an address, but their largest sizes are unknown", "see `sudo lspci -vvv`")


def _window_bytes(cards: list[PciDevice], memory: dict[str, int]) -> tuple[int, int]:
    """Returns the window that cards need for their large BARs, and the one that they need for all BARs.

    For its small BARs, the kernel rounds each card up by half.
    """
    large = whole = 0
    for card in cards:
        if main := _main_bar(card):
            wanted = _wanted_bytes(main, memory.get(card.address))
            large += wanted
            has_small_bars = any(bar.prefetchable and bar is not main for bar in card.bars)
            whole += wanted + (wanted // 2 if has_small_bars else 0)
    return large, whole


def _realloc_advice(host_bytes: int | None, need: int) -> str:
    """Advises on pci=realloc. Without room, the kernel gives up the windows that it had, and more cards lose BARs."""
    if not (host_bytes and need):
        return (
            "Boot with pci=realloc only if `sudo dmesg | grep 'root bus resource'` shows a window with that much room."
        )
    if host_bytes >= need:
        return f"Or boot with pci=realloc: the host's window of {size(host_bytes)} has room."
    return (
        f"The host's window has {size(host_bytes)} of the {size(need)} that its cards need, so do not let the kernel"
        " reallocate: more cards would lose their BARs."
    )


def _resize_advice(card: PciDevice, bar: Bar, wanted: int) -> str:
    if not bar.assigned:
        return ""
    file = f"/sys/bus/pci/devices/{card.address}/resource{bar.index}_resize"
    by_driver = ", or load it with NVreg_EnableResizableBar=1" if card.vendor == NVIDIA else ""
    return f"Given the window, unbind the driver and `echo {wanted.bit_length() - 21} > {file}`{by_driver}."


def _finding(
    tree: Topology, faulty: list[tuple[PciDevice, Bar]], memory: dict[str, int], log: KernelLog | None, virtual: bool
) -> Finding:
    card, bar = faulty[0]
    top, cards = tree.chain(card)[0], tree.having("gpu")
    behind = [other for other in cards if tree.chain(other)[0] is top]
    wanted, (large, whole) = _wanted_bytes(bar, memory.get(card.address)), _window_bytes(behind, memory)
    host_bytes = log.host_windows.get(tree.root_bus(card)) if log else None
    host_need = _window_bytes([other for other in cards if tree.root_bus(other) == tree.root_bus(card)], memory)[1]

    state = f"is {size(bar.size_bytes or 0)} and could be {size(wanted)}" if bar.assigned else "has no address"
    evidence = [fact(f"BAR {bar.index}", size(bar.size_bytes or 0) if bar.assigned else "unassigned", "", bar.source)]
    evidence += [fact("it needs", size(wanted), "", bar.source)] if wanted else []
    need = ""
    if large:
        users = f"the {len(behind)} cards behind it" if len(behind) > 1 else "the card"
        bridge = f"Bridge {top.address}" if top is not card else "The bridge above it"
        need = f"{bridge} needs a window of {size(large)} for {users}"
        need += f", or up to {size(whole)} with the smaller BARs. " if whole > large else ". "
        evidence.append(fact("window needed", size(large), "", bar.source))
    if top.window_bytes is not None:
        present = size(top.window_bytes) if top.window_bytes else "none"
        evidence.append(fact(f"window of {top.address}", present, "", top.source))
    if host_bytes and log:
        evidence.append(fact("the host's window", size(host_bytes), "", log.source))
    settings = _GUEST if virtual else _FIRMWARE
    steps = [settings, _realloc_advice(host_bytes, host_need), _resize_advice(card, bar, wanted), _NOCRS]
    return Finding(
        key=top.address,
        subject=card.address,
        owner="node",
        culprit=top.address if top is not card else None,
        what=f"BAR {bar.index} of {some_of(one.address for one, _ in faulty)} {state}",
        evidence=tuple(evidence),
        remedy=need + " ".join(filter(None, steps)),
        verify=f"`lspci -vv -s {card.address}` shows Region {bar.index} with an address"
        + (f" and {size(wanted)}." if wanted else "."),
    )


CASE = Case(
    "small-bar",
    Limits,
    judge,
    Page(
        title="An accelerator's BAR is unassigned or small",
        raised="A BAR is the address range through which the CPU and other devices reach a card's memory. The case is"
        " raised if a memory BAR of an accelerator has no address. It is also raised if the card's largest BAR could"
        " be larger, unless it is known to cover the card's memory already."
        "\nAny device that asks for 4 GiB or more counts as an accelerator. The verdict names the bridge above the"
        " card, and the size of the address window that all cards behind it need.",
        quiet="The card offers no larger BAR, or the kernel assigned the BAR after a first failure. I/O windows, ROMs"
        " and the BARs of virtual functions are ignored.",
        cost="It is a risk. The driver refuses a card whose BAR has no address. A small BAR limits how much of the"
        " card's memory the CPU and other devices can map.",
        fix="Check the firmware's settings, then resize the BAR. Use pci=realloc only if the host's window has room, "
        "and pci=nocrs as a last resort.",
        proof="lab",
        proof_detail="Four emulated 32 GiB BARs behind a switch, with a host window that is too small, with a bridge"
        " window that is too small, and with enough room. Also the lspci dump of a real card whose BAR is 256 MB and"
        " could be 4 GB.",
        incidents=(
            "Four 32 GB BARs behind one switch fell back to 256 MB each, because there was no 128 GB window for them"
            " (a press report).",
        ),
    ),
    of_node=True,
    tenant_safe=True,
    cause=lambda one: f"a small or unassigned PCI BAR ({one.subject})",
)
