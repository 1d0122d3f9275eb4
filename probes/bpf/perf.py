"""Wraps `perf_event_open`, for the profiler's timers, the clock counters, kprobes and uprobes."""

import ctypes
import fcntl
import os
import struct
from contextlib import suppress

from stallwatch.probes.probe import Context, Unavailable
from stallwatch.util.cpulist import parse_cpulist

HARDWARE_CYCLES = (0, 0)
CPU_CLOCK = (1, 0)

_SYSCALL = {"x86_64": 298, "aarch64": 241}
_ATTR_BYTES = 112
_FORMAT_GROUP = 1 << 3
_FLAG_CLOEXEC = 1 << 3
_IOC_ENABLE, _IOC_PERIOD, _IOC_SET_BPF = 0x2400, 0x40082404, 0x40042408
_SAMPLE_TID_AND_CALLCHAIN = 1 << 1 | 1 << 5
_KPROBE_TYPE = "/sys/bus/event_source/devices/kprobe/type"
_UPROBE_TYPE = "/sys/bus/event_source/devices/uprobe/type"


def _open(head: bytes, cpu: int, leader: int = -1, pid: int = -1) -> int:
    """Opens an event whose `perf_event_attr` starts with `head`, and is zero after that."""
    number = _SYSCALL.get(os.uname().machine)
    if number is None:
        raise Unavailable(f"perf events are not supported on {os.uname().machine}")
    attr = ctypes.create_string_buffer(head, _ATTR_BYTES)
    arguments = map(ctypes.c_long, (pid, cpu, leader, _FLAG_CLOEXEC))
    fd: int = ctypes.CDLL(None, use_errno=True).syscall(ctypes.c_long(number), attr, *arguments)
    if fd < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return fd


def open_event(event: tuple[int, int], cpu: int, *, period: int = 0, leader: int = -1, tid: int = -1) -> int:
    """Opens a `(type, config)` event for all tasks on a CPU, or for a thread on CPU -1.

    Reading a leader gives its whole group. With a `period` it samples stacks, and starts disabled.
    """
    sample, read_format, disabled = (_SAMPLE_TID_AND_CALLCHAIN, 0, 1) if period else (0, _FORMAT_GROUP, 0)
    head = struct.pack("=IIQQQQQ", event[0], _ATTR_BYTES, event[1], period, sample, read_format, disabled)
    return _open(head, cpu, leader, tid)


def open_kprobe(context: Context, symbol: str, *, on_return: bool) -> int:
    """Opens a kprobe or kretprobe event. A program that is attached to it runs on every CPU."""
    kind, name = context.host.number(_KPROBE_TYPE), ctypes.create_string_buffer(symbol.encode())
    if kind is None:
        raise Unavailable("the kernel has no kprobes", "boot a kernel built with CONFIG_KPROBE_EVENTS")
    return _open(struct.pack("=IIQ40xQ", kind, _ATTR_BYTES, on_return, ctypes.addressof(name)), 0)


def open_uprobe(context: Context, path: str, offset: int, pid: int) -> int:
    """Opens a uprobe event on an instruction of a file. A program that is attached to it runs in that one process."""
    kind, name = context.host.number(_UPROBE_TYPE), ctypes.create_string_buffer(os.fsencode(path))
    if kind is None:
        raise Unavailable("the kernel has no uprobes", "boot a kernel built with CONFIG_UPROBE_EVENTS")
    return _open(struct.pack("=II48xQQ", kind, _ATTR_BYTES, ctypes.addressof(name), offset), -1, pid=pid)


def enable(fd: int) -> None:
    fcntl.ioctl(fd, _IOC_ENABLE, 0)


def set_program(fd: int, program: int) -> None:
    fcntl.ioctl(fd, _IOC_SET_BPF, program)


def read_group(leader: int) -> tuple[int, ...]:
    """Returns the counts of a group's events in the order of opening, or none once its CPU has gone offline."""
    return tuple(value for (value,) in struct.iter_unpack("=Q", os.read(leader, 256)))[1:]


def set_period(fd: int, period: int) -> None:
    fcntl.ioctl(fd, _IOC_PERIOD, struct.pack("=Q", period))


def interruptible_cpus(context: Context) -> frozenset[int]:
    """Returns the online CPUs, without the `nohz_full` ones unless the config allows sampling those."""
    cpus = parse_cpulist(context.host.text("/sys/devices/system/cpu/online", hot=True) or "")
    if context.config.profile.nohz_full:
        return cpus
    return cpus - parse_cpulist(context.host.text("/sys/devices/system/cpu/nohz_full", hot=True) or "")


def reserve_events(context: Context) -> dict[tuple[tuple[int, int], int], int]:
    """Opens each sampling event that works, and returns the descriptors by event and CPU.

    The daemon calls this before it gives up the right to open perf events.
    """
    reserved = {}
    for cpu in interruptible_cpus(context):
        with suppress(OSError, Unavailable):
            reserved[CPU_CLOCK, cpu] = open_event(CPU_CLOCK, cpu, period=10**9)
            reserved[HARDWARE_CYCLES, cpu] = open_event(HARDWARE_CYCLES, cpu, period=10**9)
    return reserved
