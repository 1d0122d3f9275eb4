"""`perf_event_open`, for the profiler's timers and the clock counters."""

import ctypes
import fcntl
import os
import struct
from contextlib import suppress

from stallwatch.cpulist import parse_cpulist
from stallwatch.probes.probe import Context, Unavailable

HARDWARE_CYCLES = (0, 0)
CPU_CLOCK = (1, 0)

_SYSCALL = {"x86_64": 298, "aarch64": 241}
_ATTR_BYTES = 112
_FORMAT_GROUP = 1 << 3
_FLAG_CLOEXEC = 1 << 3
_IOC_PERIOD = 0x40082404


def open_event(event: tuple[int, int], cpu: int, *, period: int = 0, leader: int = -1) -> int:
    """Opens a `(type, config)` event for all tasks on a CPU. Reading a leader gives its whole group."""
    number = _SYSCALL.get(os.uname().machine)
    if number is None:
        raise Unavailable(f"perf events are not supported on {os.uname().machine}")
    # A sampling event starts disabled; attaching a program enables it.
    read_format, disabled = (0, 1) if period else (_FORMAT_GROUP, 0)
    head = struct.pack("=IIQQQQQ", event[0], _ATTR_BYTES, event[1], period, 0, read_format, disabled)
    attr = ctypes.create_string_buffer(head, _ATTR_BYTES)
    arguments = map(ctypes.c_long, (-1, cpu, leader, _FLAG_CLOEXEC))
    fd: int = ctypes.CDLL(None, use_errno=True).syscall(ctypes.c_long(number), attr, *arguments)
    if fd < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return fd


def read_group(leader: int) -> tuple[int, ...]:
    """The group's counts, in the order of opening; none once its CPU has gone offline."""
    return tuple(value for (value,) in struct.iter_unpack("=Q", os.read(leader, 256)))[1:]


def set_period(fd: int, period: int) -> None:
    fcntl.ioctl(fd, _IOC_PERIOD, struct.pack("=Q", period))


def interruptible_cpus(context: Context) -> frozenset[int]:
    """The online CPUs, less those that were set aside to run with no interrupts."""
    cpus = parse_cpulist(context.host.text("/sys/devices/system/cpu/online", hot=True) or "")
    if context.config.profile.nohz_full:
        return cpus
    return cpus - parse_cpulist(context.host.text("/sys/devices/system/cpu/nohz_full", hot=True) or "")


def reserve_events(context: Context) -> dict[tuple[tuple[int, int], int], int]:
    """Opens each sampling event that works, by event and CPU, for a process that is about to lose the right to."""
    reserved = {}
    for cpu in interruptible_cpus(context):
        with suppress(OSError, Unavailable):
            reserved[CPU_CLOCK, cpu] = open_event(CPU_CLOCK, cpu, period=10**9)
            reserved[HARDWARE_CYCLES, cpu] = open_event(HARDWARE_CYCLES, cpu, period=10**9)
    return reserved
