"""What a running program costs: the CPU time of its processes and BPF programs, and its memory."""

import ctypes
import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

# Where the name lies in the kernel's `struct bpf_prog_info`.
_NAME_START, _NAME_END = 64, 80


def cpu_s(pid: int) -> float:
    """Of a process and its children, living or dead."""
    root = psutil.Process(pid)
    times = root.cpu_times()
    # Each process's own CPU clock, which counts nanoseconds where /proc/PID/stat counts ticks.
    living = sum(time.clock_gettime(~process.pid << 3 | 2) for process in (root, *root.children(recursive=True)))
    return living + times.children_user + times.children_system


def thread_cpu_s(tid: int) -> float:
    return int(Path(f"/proc/{tid}/task/{tid}/schedstat").read_text().split()[0]) / 1e9


def started_s(pid: int) -> float:
    """When a process started, in seconds since the boot."""
    return int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[19]) / os.sysconf("SC_CLK_TCK")


@contextmanager
def timing_bpf() -> Iterator[None]:
    """The kernel times BPF programs only while it is asked to."""
    fd = ctypes.CDLL("libbpf.so.1").bpf_enable_stats(0)
    try:
        yield
    finally:
        os.close(fd)


def _program_name(program_id: int) -> str:
    libbpf, info = ctypes.CDLL("libbpf.so.1"), ctypes.create_string_buffer(_NAME_END)
    fd = libbpf.bpf_prog_get_fd_by_id(program_id)
    libbpf.bpf_obj_get_info_by_fd(fd, info, ctypes.byref(ctypes.c_uint(_NAME_END)))
    os.close(fd)
    return info.raw[_NAME_START:].rstrip(b"\0").decode()


def bpf_programs(pid: int) -> dict[str, tuple[float, int]]:
    """The run time and the number of runs of each BPF program that a process holds, by its name cut to 15 letters."""
    by_id: dict[int, tuple[str, int, int]] = {}
    for path in Path(f"/proc/{pid}/fdinfo").iterdir():
        with suppress(OSError):
            if match := re.search(r"prog_id:\s+(\d+)\nrun_time_ns:\s+(\d+)\nrun_cnt:\s+(\d+)", path.read_text()):
                by_id[int(match[1])] = _program_name(int(match[1])), int(match[2]), int(match[3])
    programs: dict[str, tuple[float, int]] = {}
    for name, run_ns, runs in by_id.values():
        seconds, count = programs.get(name, (0.0, 0))
        programs[name] = seconds + run_ns / 1e9, count + runs
    return programs


def bpf_s(pid: int) -> float:
    """The run time of all BPF programs that a process holds."""
    return sum(seconds for seconds, _ in bpf_programs(pid).values())


def memory_mib(pid: int, field: str = "VmHWM") -> float:
    """By default the peak."""
    return int(Path(f"/proc/{pid}/status").read_text().partition(f"{field}:")[2].split()[0]) / 1024


def children_mib(pid: int, field: str = "VmHWM") -> float:
    total = 0.0
    for child in psutil.Process(pid).children(recursive=True):
        with suppress(OSError, IndexError):  # it has just ended
            total += memory_mib(child.pid, field)
    return total
