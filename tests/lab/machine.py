"""What a guest is made of, and QEMU's command line for it."""

from dataclasses import dataclass

ACCELERATOR_BUS = 0x80
SLOTS = 4
# Debian 11 has Linux 5.10, the oldest that stallwatch supports.
OLDEST_SUITE = "bullseye"


@dataclass(frozen=True)
class Machine:
    arch: str = "amd64"
    kernel: int = 0
    """Among the series that the distribution offers, oldest first: 0 is the oldest, and -1 the newest."""
    suite: str | None = None
    """The release of Debian that offers the kernel, if it is not this machine's."""
    cgroups: int = 2
    arguments: str = ""
    """For the kernel."""
    drives: str = ""
    """An NVMe drive for each letter, which is also its serial."""
    drive_options: str = ""
    iommu: bool = False
    """Its drives then hold no data, so that the IOMMU is much of what a request costs."""
    nodes: int = 1
    """With two, each has one CPU, and a PCI device lies on node 1."""
    node_mib: int = 1024
    big_bars: str = ""
    """Four slots behind a switch, for BARs of 32 GiB: `empty`, `filled`, or `cramped` with room for three."""
    systemd: bool = False
    bcc: bool = False

    @property
    def name(self):
        return f"{self.arch}.{self.suite or self.kernel}"


def qemu_arguments(machine, folder):
    """All but the disks that it boots from. Makes the drives' files in `folder`."""
    kernel_arguments = f"quiet panic=-1 lab_cgroups={machine.cgroups} {machine.arguments}"
    kernel_arguments += " lab_systemd=1" * machine.systemd
    if machine.arch == "arm64":
        board = "virt,gic-version=3" + ",iommu=smmuv3" * machine.iommu
        arguments = ["qemu-system-aarch64", "-machine", board, "-cpu", "neoverse-n1"]
        arguments += ["-append", f"console=ttyAMA0 {kernel_arguments}"]
    else:
        address_bits = ",phys-bits=37" * (machine.big_bars == "cramped")
        # Emulating the newest vector instructions is slow, and the ACPI timer far more so than the TSC.
        arguments = ["qemu-system-x86_64", "-machine", "q35", "-cpu", "Nehalem" + address_bits]
        arguments += ["-append", f"console=ttyS0 tsc=reliable no_timer_check {kernel_arguments}"]
        arguments += ["-device", "intel-iommu,intremap=off"] * machine.iommu
    arguments += ["-accel", "tcg,thread=multi", "-smp", "2,sockets=2", "-m", f"{machine.nodes * machine.node_mib}M"]
    arguments += ["-nodefaults", "-nic", "none", "-display", "none", "-no-reboot"]
    if machine.nodes > 1:
        for node in range(machine.nodes):
            arguments += ["-object", f"memory-backend-ram,id=ram{node},size={machine.node_mib}M"]
            arguments += ["-numa", f"node,nodeid={node},cpus={node},memdev=ram{node}"]
        arguments += ["-device", f"pxb-pcie,id=far,bus=pcie.0,bus_nr={ACCELERATOR_BUS},numa_node=1"]
        arguments += ["-device", "pcie-root-port,id=farslot,bus=far,chassis=9", "-device", "pci-testdev,bus=farslot"]
    if machine.big_bars:
        arguments += ["-global", "q35-pcihost.pci-hole64-size=256G"] * (machine.big_bars == "empty")
        arguments += ["-device", "pcie-root-port,id=rootport,bus=pcie.0,chassis=1"]
        arguments += ["-device", "x3130-upstream,id=switch,bus=rootport"]
        for slot in range(SLOTS):
            arguments += ["-device", f"xio3130-downstream,id=slot{slot},bus=switch,chassis=2,slot={slot}"]
            arguments += ["-device", f"pci-testdev,membar=32G,bus=slot{slot}"] * (machine.big_bars != "empty")
    for serial in machine.drives:
        with (folder / serial).open("wb") as file:
            file.truncate(2 << 30)
        store = "driver=null-co,read-zeroes=on" if machine.iommu else f"file={file.name},format=raw,cache=unsafe"
        device = f"nvme,id={serial},serial={serial},drive=drive-{serial},bus=pcie.0,{machine.drive_options}"
        arguments += ["-drive", f"if=none,id=drive-{serial},{store}", "-device", device.rstrip(",")]
    return [*arguments, "-msg", "timestamp=on", "-D", folder / "trace"]
