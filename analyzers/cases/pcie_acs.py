"""Detects ACS that sends the traffic between a GPU and its peer behind the same switch up to the root complex."""

from stallwatch.analyzers.case import CannotTell, Case, Finding, Limits, NotApplicable, Outcome, Page, fact
from stallwatch.analyzers.queries.topology import Topology, name_of, topology_of
from stallwatch.analyzers.window import Window
from stallwatch.samples.devices import Pci, PciDevice
from stallwatch.text import count, some_of

MAX_EVIDENCE = 4


def judge(window: Window, limits: Limits) -> Outcome:
    pci = window.require_latest(Pci)
    if pci.virtual:
        return NotApplicable()
    return window.per_latest(pci, "acs", lambda: _judge_tree(topology_of(window, pci)))


def _judge_tree(tree: Topology) -> Outcome:
    # A GPU that is handed to a guest needs ACS.
    gpus, unknown = [gpu for gpu in tree.having("gpu") if "vfio" not in gpu.driver], False
    if not gpus:
        return NotApplicable()
    # Traffic to a drive is direct only under GPUDirect Storage.
    for roles in (("gpu", "nic"), ("nvme",)):
        redirecting: dict[str, PciDevice] = {}
        pairs = []
        for gpu, peer in ((gpu, peer) for gpu in gpus for peer in tree.having(*roles) if peer is not gpu):
            ports = [port for port in tree.between(gpu, peer) or () if port.port != "upstream"]
            unknown |= any(port.redirects is None for port in ports)
            if found := {port.address: port for port in ports if port.redirects}:
                redirecting |= found
                pairs.append((gpu, peer))
        if pairs:
            return [_finding(sorted(redirecting.values(), key=lambda port: port.address), *pairs[0])]
    if not any(gpu.parent for gpu in gpus):
        return CannotTell("the bridges above the GPUs are not shown", "see `sudo lspci -vvv` of the whole host")
    if unknown:
        return CannotTell("the bridges' ACS settings cannot be read", "run as root, or see `sudo lspci -vvv`")
    return []


def _finding(ports: list[PciDevice], gpu: PciDevice, peer: PciDevice) -> Finding:
    addresses = [port.address for port in ports]
    return Finding(
        key="",
        subject=addresses[0],
        owner="node",
        culprit=some_of(addresses),
        advice=peer.role == "nvme",
        what=f"ACS on {count(len(ports), 'bridge')} sends peer traffic through the CPU, as between {name_of(gpu)} and"
        f" {name_of(peer)}",
        evidence=tuple(fact(f"ACS on {one.address}", "redirects", "", one.acs_source) for one in ports[:MAX_EVIDENCE]),
        remedy=f"Until the next boot: `for b in {' '.join(addresses)}; do sudo setpci -s $b ECAP_ACS+6.w=0000; done`."
        " For good, turn ACS off in the firmware, or boot with pci=disable_acs_redir= and these addresses, with"
        " semicolons between them. Devices behind the switch can then reach each other past the IOMMU, which is a"
        " security risk: not on a host that passes them to different guests.",
        verify=f"`sudo lspci -vvv -s {addresses[0]}` shows ReqRedir- and CmpltRedir- under ACSCtl.",
    )


CASE = Case(
    "pcie-acs",
    Limits,
    judge,
    Page(
        title="ACS redirects peer traffic",
        raised="A GPU shares a PCIe switch with another GPU or a NIC, but Access Control Services (ACS) sends their"
        " traffic through the CPU's root complex. A port between them has request redirect, completion redirect or"
        " egress control turned on. Between a GPU and an NVMe drive, it is a note.",
        quiet="ACS is turned on only in bridges that are not between the two devices, or their traffic goes through"
        " the root complex anyway. Virtual machines, and GPUs that are passed to one, need ACS and are left out.",
        cost="It is a risk: the time that it costs is not measured.",
        fix="Turn ACS off on the bridges that the verdict names. That gives up the isolation between those devices.",
        proof="simulated",
        proof_detail="Simulated sysfs trees with PCI configuration spaces. Real lspci dumps, with ACS only in other"
        " bridges, raise nothing.",
    ),
    of_node=True,
    tenant_safe=True,
    cause=lambda _: "ACS redirecting PCIe peer traffic",
)
