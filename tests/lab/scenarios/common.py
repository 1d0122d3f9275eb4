"""The machines and jobs that several groups of scenarios use."""

from lab.machine import Machine

NODE = Machine(kernel=-1, drives="abc")
TWO_NODES = Machine(nodes=2, node_mib=768, cgroups=1, drives="a")


def computes(rig):
    rig.cpu = rig.cgroup()
    return rig.job("busy", cgroup=rig.cpu)


def reads(rig, disk, *pause_s):
    rig.disk, rig.io = disk, rig.cgroup("io")
    return rig.job("read_disk", disk, *pause_s, cgroup=rig.io)


def reads_loop(rig):
    return reads(rig, rig.loop_device())


def reads_nvme(rig):
    return reads(rig, rig.nvme())
