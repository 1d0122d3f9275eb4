"""Detects a PCIe link to a GPU, NIC or drive that runs under what both its ends can do, or takes errors."""

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from msgspec.structs import replace

from stallwatch.analyzers.case import CannotTell, Case, Finding, Limits, NotApplicable, Outcome, Page, fact, lacks
from stallwatch.analyzers.queries.gpus import gpu_at, is_loaded, past_readings, recent_readings, title
from stallwatch.analyzers.queries.kernel_log.device_roles import UNKNOWN, device_words, role_at
from stallwatch.analyzers.queries.topology import Topology, name_of, topology_of
from stallwatch.analyzers.window import Window
from stallwatch.config import Count
from stallwatch.samples.devices import Gpu, Gpus, KernelLog, Pci, PciDevice, PcieLink
from stallwatch.schema.verdicts import Evidence
from stallwatch.text import link_text, some_of

# On these the GPU's path to the host is NVLink-C2C, and PCIe only serves its management.
C2C_NAMES, C2C_DEVICES = ("GH200", "GB200", "GB300", "GB10"), (0x2342, 0x2348, 0x2941, 0x31C2, 0x2E12)
IDLE = CannotTell("an idle GPU's link is slow, as it may be to save power", "see `nvidia-smi -q` under load", idle=True)
UNKNOWN_SLOT = CannotTell("a GPU's link is narrower than the card, and its slot is unknown", "see lspci -vvv")
# Four lanes at 5 GT/s carry no job's traffic.
MANAGEMENT_GTS = 20
AFTER_PAUSE_S = 5.0
RESEAT = "Have the card, its riser and its cable reseated, and see that the firmware does not limit or split the slot."


class LinkLimits(Limits, frozen=True):
    """Sets how many errors and replays a link may have in the last minute."""

    # At PCIe's allowed error rate, Gen5 x16 corrects about 30 a minute. Ten times this limit warrant a drain.
    min_corrected: Count = 100
    # This counts uncorrected errors, or any that the kernel logged, which it does sparingly.
    min_errors: Count = 10
    min_replays: Count = 100


class Hop(NamedTuple):
    """Describes one PCIe link on the way to a GPU, NIC or drive."""

    subject: str
    """The address of its lower end."""
    place: str
    link: PcieLink
    """Its maximum speed and width are the lower ones of its two ends."""
    ends: tuple[PciDevice, ...] = ()
    """The GPUs, NICs and drives that it leads to."""
    kind: object = None
    """Hops of one kind are siblings."""

    @property
    def slow(self) -> bool:
        return bool(self.link.speed_gts and self.link.speed_gts < (self.link.max_speed_gts or 0))

    @property
    def narrow(self) -> bool:
        return bool(self.link.width and self.link.width < (self.link.max_width or 0))


def judge(window: Window, limits: LinkLimits) -> Outcome:
    pci, gpus, missing = window.latest(Pci), window.latest(Gpus), window.missing(Gpus)
    if missing and missing.planned:  # a reset takes links down
        return CannotTell(missing.reason, missing.enable)
    # A guest's ports are emulated, so their speeds mean nothing.
    hops = window.per_latest(pci, "hops", lambda: _hops(topology_of(window, pci))) if pci and not pci.virtual else []
    cards = [gpu for gpu in gpus.gpus if gpu.link and not any(name in gpu.name for name in C2C_NAMES)] if gpus else []
    findings, unsure = {one.subject: one for one in _error_findings(window, pci, cards, limits)}, None
    by_subject: dict[str, Hop] = {}
    bus_is_healthy = not hops or window.per_latest(
        pci, "sound", lambda: not any(hop.slow or hop.narrow for hop in hops)
    )
    if not (bus_is_healthy and all(_is_at_its_best(gpu.link) for gpu in cards)):
        by_subject = {hop.subject: hop for hop in hops}
        by_subject |= {gpu.address: _hop_from_driver(window, gpu, cards, by_subject.get(gpu.address)) for gpu in cards}
    for hop in by_subject.values():
        if not (hop.slow or hop.narrow):
            continue
        if hop.slow and not _would_be_at_speed(window, hop):
            unsure = IDLE
        else:
            findings[hop.subject] = _degraded_finding(hop, [one for one in by_subject.values() if one.kind == hop.kind])
    if findings:
        return list(findings.values())
    if cards and not window.recent(Gpus):
        return lacks(window, Gpus)
    if any(hop.link.max_width is None and hop.link.width != _card_width(hop, cards) for hop in by_subject.values()):
        unsure = unsure or UNKNOWN_SLOT
    return unsure or ([] if hops or cards else _no_links(window.require_latest(Pci)))


def _is_at_its_best(link: PcieLink | None) -> bool:
    if not (link and link.max_speed_gts and link.max_width):
        return False
    return link.speed_gts == link.max_speed_gts and link.width == link.max_width


def _card_width(hop: Hop, cards: list[Gpu]) -> int | None:
    return next((gpu.link.max_width for gpu in cards if gpu.address == hop.subject and gpu.link), hop.link.width)


def _no_links(pci: Pci) -> CannotTell | NotApplicable:
    if not pci.devices or (pci.virtual and not any(device.role == "gpu" for device in pci.devices)):
        return NotApplicable()
    return CannotTell("no link shows both its ends", "see `sudo lspci -vvv` of the whole host")


def _hops(tree: Topology) -> list[Hop]:
    """Returns each link of the tree that leads to a GPU, NIC or drive, and whose best speed or width is known."""
    ends: defaultdict[tuple[str, str], list[PciDevice]] = defaultdict(list)
    for device in tree.having("gpu", "nic", "nvme"):
        if not device.lost and not (device.role == "gpu" and device.device in C2C_DEVICES):
            for port, far in tree.hops(device):
                ends[port.address, far.address[:-5]].append(device)  # a card's functions share it
    hops = []
    for (port_address, _), devices in ends.items():
        port = tree.by_address[port_address]
        far = next(far for above, far in tree.hops(devices[0]) if above is port)
        if not (port.link and far.link):
            continue
        speeds, widths = (port.link.max_speed_gts, far.link.max_speed_gts), (port.link.max_width, far.link.max_width)
        link = replace(
            far.link,
            max_speed_gts=min(filter(None, speeds)) if all(speeds) else None,
            max_width=min(filter(None, widths)) if all(widths) else None,
        )
        leads_to = name_of(far)
        if far.role == "bridge":
            leads_to = f"the switch {far.address}, above {some_of(map(name_of, devices), 2)}"
        if link.max_speed_gts or link.max_width:
            kind = far.vendor, far.device or far.name, link.max_width, link.max_speed_gts
            hops.append(Hop(far.address, f"from {port.address} to {leads_to}", link, tuple(devices), kind))
    return hops


def _hop_from_driver(window: Window, gpu: Gpu, cards: list[Gpu], by_bus: Hop | None) -> Hop:
    """Returns a GPU's link as its driver sees it, which reads link and load at once but not the slot's width."""
    readings = [one.link for one in recent_readings(window, gpu.address) if one.link]
    link = gpu.link or PcieLink()
    best = replace(
        link,
        speed_gts=max((one.speed_gts or 0 for one in readings), default=0) or None,
        width=max((one.width or 0 for one in readings), default=0) or link.width,
    )
    if by_bus:
        most = min(filter(None, (link.max_speed_gts, by_bus.link.max_speed_gts)), default=None)
        return by_bus._replace(link=replace(best, max_speed_gts=most, max_width=by_bus.link.max_width))
    widths = Counter(one.link.width or 0 for one in cards if one.name == gpu.name and one.link)
    # A lone wider one may have the board's only wide slot.
    slot = max(widths) if widths[max(widths)] > 1 or max(widths) == link.max_width == link.width else None
    return Hop(gpu.address, f"of {title(gpu)}", replace(best, max_width=slot), kind=gpu.name)


def _would_be_at_speed(window: Window, hop: Hop) -> bool:
    """Tells whether a link should be at full speed. An idle GPU slows its own, and that of a switch on the card."""
    if any(end.role != "gpu" for end in hop.ends):
        return True
    if (readings := recent_readings(window, hop.subject)) and readings[-1].link:
        return all(map(is_loaded, readings))
    # The bus is read less often than the GPU.
    samples = window.last(Gpus, window.ticks_s(10)) if window.recent(Gpus) else []
    series = ([gpu_at(sample, end.address) for sample in samples] for end in hop.ends)
    return any(past and all(gpu and is_loaded(gpu) for gpu in past) for past in series)


def _degraded_finding(hop: Hop, siblings: list[Hop]) -> Finding:
    link = hop.link
    now, most = link_text(link.speed_gts, link.width), link_text(link.max_speed_gts, link.max_width)
    alike = len(siblings) > 1 and all((one.narrow, one.slow or hop.narrow) == (hop.narrow, True) for one in siblings)
    for_drives = bool(hop.ends) and all(end.role == "nvme" for end in hop.ends)
    # A slot can have fewer lanes than its port: a lone drive's often has, and without `ends` ours is only guessed.
    by_wiring = not hop.slow and (not hop.ends or (for_drives and len(siblings) == 1))
    finding = _finding(
        hop.subject,
        f"The PCIe link {hop.place} runs at {now}, and could do {most}",
        (fact("link", now, "", link.source), fact("both ends can do", most, "", link.source)),
        inconclusive=alike or by_wiring,
    )
    return dataclasses.replace(finding, advice=bool(hop.ends) and all(map(_is_for_management, hop.ends)))


def _is_for_management(device: PciDevice) -> bool:
    link = device.link or PcieLink()
    return device.role == "nic" and 0 < (link.max_speed_gts or 0) * (link.max_width or 0) <= MANAGEMENT_GTS


def _devices_with_errors(window: Window) -> list[tuple[float, PciDevice]]:
    return [(sample.clock, device) for sample in window.series(Pci) for device in sample.devices if device.errors]


def _error_findings(window: Window, pci: Pci | None, cards: list[Gpu], limits: LinkLimits) -> Iterator[Finding]:
    """Yields the findings for lost devices, AER counters, a GPU's replays, and errors in a copied kernel log."""
    rises: defaultdict[str, list[dict[str, int]]] = defaultdict(list)
    gpus = window.latest(Gpus)
    # A reading just after a pause holds the errors of the reset.
    since = gpus.clock - gpus.resumed_s + AFTER_PAUSE_S if gpus and gpus.resumed_s is not None else -1.0
    for clock, device in window.per_latest(pci, "erring", lambda: _devices_with_errors(window)):
        if device.errors and clock > since:
            rises[device.address].append(device.errors)
    known = topology_of(window, pci).by_address if pci else {}
    fallen = window.per_latest(pci, "lost", lambda: [one for one in known.values() if one.lost and one.role != "gpu"])
    for device in fallen:
        lost = fact("its configuration space", "all ones", "", device.source)
        yield _finding(device.address, f"{name_of(device)} has fallen off the bus", (lost,), inconclusive=True)
    for address, readings in rises.items():
        counts = sum(map(Counter, readings), Counter[str]())
        many = counts["correctable"] >= limits.min_corrected or counts["nonfatal"] >= limits.min_errors
        if address in known and ((many and (window.snapshots or len(readings) > 1)) or counts["fatal"]):
            source = f"{known[address].source}/aer_dev_"
            evidence = tuple(fact(f"{kind} errors", n, "", source + kind) for kind, n in counts.items())
            mild = counts.total() == counts["correctable"] < 10 * limits.min_corrected
            what = f"The PCIe link of {name_of(known[address])} takes errors"
            yield _finding(address, what, evidence, inconclusive=mild)
    replaying = {gpu.address for sample in window.series(Gpus) for gpu in sample.gpus if gpu.replays}
    for gpu in (gpu for gpu in cards if gpu.address in replaying):
        replays = [reading.replays or 0 for reading in past_readings(window, gpu.address)]
        if sum(replays) >= limits.min_replays and sum(map(bool, replays)) > 2:
            evidence = (fact("replays", sum(replays), "", gpu.source),)
            what = f"The PCIe link of {title(gpu)} has to send again and again"
            yield _finding(gpu.address, what, evidence, inconclusive=sum(replays) < 10 * limits.min_replays)
    log = window.latest(KernelLog) if window.snapshots else None
    for event in log.events if log else ():
        many = event.kind in ("correctable", "nonfatal") and event.count >= limits.min_errors
        if many and not event.before_restart and (role := role_at(window, event.address)) != "other":
            evidence = (fact(f"{event.kind} errors logged", event.count, "", event.source),)
            what = f"The PCIe link of {device_words(role, event.address)} has logged errors"
            what += "" if role else f"; {UNKNOWN}"
            yield dataclasses.replace(_finding(event.address, what, evidence, inconclusive=True), advice=not role)


def _finding(subject: str, what: str, evidence: tuple[Evidence, ...], *, inconclusive: bool = False) -> Finding:
    return Finding(
        subject=subject,
        owner="node",
        culprit=subject,
        inconclusive=inconclusive,
        what=what,
        evidence=evidence,
        remedy=f"{RESEAT} A cold boot trains the link anew.",
        verify=f"`sudo lspci -vv -s {subject}` shows LnkSta at its best under load, and no new errors.",
    )


CASE = Case(
    "pcie-link",
    LinkLimits,
    judge,
    Page(
        title="A PCIe link is slow or takes errors",
        raised="A PCIe link on the way to a GPU, a NIC or an NVMe drive runs slower or narrower than both of its ends"
        " can. Or its counts of errors or replays keep rising."
        "\nThat warrants a drain, with three exceptions. All links of its kind are equally slow, or a single drive's"
        " link is only narrow: both may be by design. Or there are under 1,000 corrected errors or replays a minute. A"
        " slow link to a management NIC is only a note."
        "\nIn a kernel log, it is raised for a fatal or contained PCIe error, a slot that goes down, or many corrected"
        " errors. A fatal error warrants a drain if the recovery failed. A PCIe failure in DCGM's diagnostics is a"
        " risk.",
        quiet="A GPU lowers its link speed when it is idle, or a fast card sits in a slower or unknown slot. Ports"
        " inside a switch, the emulated ports of a virtual machine, and GPUs that reach the host over NVLink-C2C are"
        " left out."
        "\nError counts that no longer rise, a stray corrected error, and errors of other devices such as a Wi-Fi card"
        " raise nothing.",
        cost="It is a risk: the time that it costs is not measured.",
        fix="Reseat the device that the verdict names, or correct its slot's settings.",
        proof="simulated",
        proof_detail="Simulated sysfs trees and a stand-in for NVML. Real lspci dumps, whose links are marked as"
        " downgraded but are healthy, raise nothing.",
        incidents=(
            "A GPU trained for 3.5 hours with its link at Gen2, and read as 100% busy throughout"
            " (local-inference-lab/rtx6kpro#88).",
        ),
    ),
    of_node=True,
    tenant_safe=True,
    lowers=("sm",),
    breaks=("gpu", "network", "storage"),
    cause=lambda one: f"a slow or faulty PCIe link ({one.subject})",
)
