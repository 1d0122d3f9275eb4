"""Packets and disk interrupts that land on the job's CPU."""

from pathlib import Path

from lab.machine import Machine
from lab.rig import CORE, OTHER
from lab.scenario import HERE, Scenario
from lab.scenarios.common import computes, reads_nvme

# The kernel lets the interrupt be moved only if the drive has just one.
THREADED = Machine(drives="a", drive_options="max_ioqpairs=1,msix_qsize=1", arguments="nvme.use_threaded_interrupts=1")
FAR_MAC, FAR_ADDRESS = "02:00:00:00:00:02", "192.0.2.2"


def networked(rig):
    """Its packets go from `out` to `in`, in a namespace with no way out, and are dropped there."""
    rig.namespaces("--net", "--mount")
    rig.run(f"""
        mount -t sysfs none /mnt
        ip link add out0 type veth peer name in0 address {FAR_MAC}
        ip address add 192.0.2.1/24 dev out0
        ip link set out0 up gso_max_segs 1
        ip link set in0 up
        ip link set lo up
        ip neighbour add {FAR_ADDRESS} lladdr {FAR_MAC} dev out0
    """)
    return computes(rig)


def flood(cpu):
    def change(rig):
        rig.run(f"echo {1 << cpu:x} > /mnt/class/net/in0/queues/rx-0/rps_cpus")
        rig.neighbour("send_packets", FAR_ADDRESS, rig.draw("batch", 16, 64), prefix=rig.prefix)
        return "in0"

    return change


def talks_to_itself(rig):
    networked(rig)
    rig.stop(rig.process)
    return rig.job("send_packets", "127.0.0.1", 1, prefix=rig.prefix)


def disk_interrupts(cpu):
    def change(rig):
        disk, controller = rig.nvme(), rig.controller("a").name
        line = next(Path("/proc/irq").glob(f"*/{controller}q1")).parent
        rig.set(line / "smp_affinity_list", cpu)
        for _ in range(rig.draw("readers", 1, 2)):
            rig.neighbour("read_disk", disk)
        return controller

    return change


SCENARIOS = [
    Scenario("packet-flood", HERE, networked, flood(CORE), "irq-saturation", "stall"),
    Scenario("packet-flood-elsewhere", HERE, networked, flood(OTHER), like="irq-saturation"),
    Scenario("own-packets", HERE, talks_to_itself, like="irq-saturation"),
    Scenario("disk-interrupts", THREADED, computes, disk_interrupts(CORE), "irq-saturation", "stall"),
    Scenario("disk-interrupts-elsewhere", THREADED, computes, disk_interrupts(OTHER), like="irq-saturation"),
    Scenario("own-disk-interrupts", THREADED, reads_nvme, like="irq-saturation"),
]
