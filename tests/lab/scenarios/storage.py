"""Slow disks, crowded queues and I/O limits."""

import os

import psutil

from lab.rig import OTHER
from lab.scenario import HERE, Scenario
from lab.scenarios.common import NODE, TWO_NODES, computes, reads, reads_loop, reads_nvme


def reads_stacked_loop(rig, *pause_s):
    rig.backing = rig.loop_device()
    return reads(rig, rig.loop_device(rig.backing), *pause_s)


def reads_modest_loop(rig):
    """The limit lies under the device, so all who use it from that cgroup share one slow queue."""
    job = reads_stacked_loop(rig, 0.0005)  # so that alone it stays under the limit, however fast the machine is
    rig.io.limit_io(rig.backing, "riops", 2500)
    return job


def writes_loop(rig):
    rig.disk, rig.io = rig.loop_device(), rig.cgroup("io")
    return rig.job("write_disk", rig.disk, cgroup=rig.io)


def reads_nvme_deeply(rig):
    rig.disk = rig.nvme()
    return rig.job("read_deep", rig.disk, rig.draw("depth", 4, 16))


def reads_modest_nvme(rig):
    """The emulator's drive has no limit of its own but the host's CPU, and so no queue to fill."""
    rig.cap_drive("a", iops=3000, bps=80_000_000)
    return reads_nvme(rig)


def slow_backing(rig):
    rig.io.limit_io(rig.backing, "riops", rig.draw("iops", 20, 60))
    return rig.disk.name


def slow_drive(rig):
    rig.cap_drive("a", iops=rig.draw("iops", 30, 200))
    return rig.disk.name


def slow_drive_of_others(rig):
    rig.cap_drive("b", iops=rig.draw("iops", 30, 200))
    rig.neighbour("read_disk", rig.nvme("b"))


def limit(unit, low, high, scale=1):
    def change(rig):
        rig.io.limit_io(rig.disk, unit, scale * rig.draw(unit, low, high))
        return rig.disk.name, rig.io.folder.name

    return change


def limit_elsewhere(rig):
    rig.io.limit_io(rig.loop_device(), "riops", rig.draw("riops", 20, 200))


def deep_reader(disk=lambda rig: rig.disk):
    def change(rig):
        reader = rig.neighbour("read_deep", disk(rig), rig.draw("depth", 16, 64), cgroup=rig.io)
        return f"neighbour (PID {reader.pid})"

    return change


def other_loop(rig):
    backing = rig.loop_device()
    rig.io.limit_io(backing, "riops", 2500)
    return rig.loop_device(backing)


def light_reader(rig):
    rig.neighbour("read_disk", rig.disk, rig.draw("pause_s", 0.01, 0.05))


def buffered_writer(rig):
    # The kernel's flushing and reclaim would take the job's CPU too, which is a second fault.
    for thread in psutil.Process(2).children():
        if thread.name().startswith("kswapd"):
            os.sched_setaffinity(thread.pid, {OTHER})  # it ends with the guest
    rig.set("/sys/bus/workqueue/devices/writeback/cpumask", f"{1 << OTHER:x}")
    return f"neighbour (PID {rig.neighbour('dirty_pages', rig.disk, rig.draw('mib', 600, 1500)).pid})"


SCENARIOS = [
    Scenario("loop-turns-slow", HERE, reads_stacked_loop, slow_backing, "storage-latency", "stall"),
    Scenario("nvme-turns-slow", NODE, reads_nvme, slow_drive, "storage-latency", "stall"),
    Scenario("nvme-slow-from-the-start", NODE, reads_nvme, slow_drive, "storage-latency", "stall", early=True),
    Scenario("nvme-slow-under-aio", NODE, reads_nvme_deeply, slow_drive, "storage-latency", "stall"),
    Scenario("slow-nvme-of-others", NODE, computes, slow_drive_of_others, like="storage-latency"),
    Scenario("loop-queue-filled", HERE, reads_modest_loop, deep_reader(), "storage-contention", "stall"),
    Scenario(
        "other-loop-filled",
        HERE,
        reads_loop,
        deep_reader(other_loop),
        like="storage-contention",
    ),
    Scenario("light-neighbour", HERE, reads_loop, light_reader, like="storage-contention"),
    Scenario("nvme-queue-filled", NODE, reads_modest_nvme, deep_reader(), "storage-contention", "stall"),
    Scenario(
        "nvme-filled-from-the-start", NODE, reads_modest_nvme, deep_reader(), "storage-contention", "stall", early=True
    ),
    Scenario("nvme-filled-by-write-back", NODE, reads_modest_nvme, buffered_writer, "storage-contention", "stall"),
    Scenario("read-iops-limit", HERE, reads_loop, limit("riops", 50, 2000), "io-throttle", "stall"),
    Scenario("read-bytes-limit", HERE, reads_loop, limit("rbps", 1, 10, 1 << 20), "io-throttle", "stall", early=True),
    Scenario("write-bytes-limit", HERE, writes_loop, limit("wbps", 2, 40, 1 << 20), "io-throttle", "stall"),
    Scenario("io-limit-not-reached", HERE, reads_loop, limit("riops", 2, 5, 10**6), like="io-throttle"),
    Scenario("io-limit-elsewhere", HERE, reads_loop, limit_elsewhere, like="io-throttle"),
    Scenario("nvme-limit-v2", NODE, reads_nvme, limit("riops", 30, 300), "io-throttle", "stall"),
    Scenario("nvme-limit-v1", TWO_NODES, reads_nvme, limit("riops", 30, 300), "io-throttle", "stall"),
]
