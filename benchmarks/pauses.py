"""How long each source that takes a process's locks holds up that process, beside the same time with no reader."""

import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial

from stallwatch.probes.host import Host
from stallwatch.probes.memory.page_poll import poll_pages

READS = 21
# It has 4 GiB in small pages, 600 threads and 4,000 mappings. On each line that it reads, it prints its longest round
# since the last. A round takes the mmap lock to write, and the lock of its signals.
JOB = """
import mmap, os, select, signal, threading, time
os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
heap = mmap.mmap(-1, 4 << 30, flags=mmap.MAP_PRIVATE)
heap.madvise(mmap.MADV_NOHUGEPAGE)
heap[::4096] = bytes(1 << 20)
small = [mmap.mmap(-1, 4096) for _ in range(2800)]
for _ in range(600):
    threading.Thread(target=time.sleep, args=(3600,), daemon=True).start()
longest = 0
while True:
    began = time.perf_counter()
    mmap.mmap(-1, 4096, flags=mmap.MAP_PRIVATE).close()
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)
    longest = max(longest, time.perf_counter() - began)
    if select.select([0], [], [], 0)[0]:
        if not os.read(0, 1):
            break
        print(longest, flush=True)
        longest = 0
"""


def longest_s(job: "subprocess.Popen[str]", read: Callable[[], object]) -> float:
    assert job.stdin and job.stdout
    for step in (lambda: None, read):
        step()
        print(file=job.stdin, flush=True)
        longest = float(job.stdout.readline())
    return longest


def main() -> None:
    host, pipe = Host(), subprocess.PIPE
    with subprocess.Popen([sys.executable, "-c", JOB], stdin=pipe, stdout=pipe, text=True) as job:
        longest_s(job, lambda: None)
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
        sources: dict[str, Callable[[], object]] = {
            "no reader, for 5 ms": lambda: time.sleep(0.005),
            **{name: partial(host.data, f"/proc/{job.pid}/{name}") for name in ("stat", "io", "environ", "maps")},
            "a poll of its pages": lambda: poll_pages(host, job.pid) or sys.exit("The kernel has no move_pages."),
            "numa_maps, on suspicion": lambda: host.data(f"/proc/{job.pid}/numa_maps"),
        }
        rounds = [[longest_s(job, read) for read in sources.values()] for _ in range(READS)]
    for name, pauses in zip(sources, zip(*rounds, strict=True), strict=True):
        median_ms, most_ms = 1000 * statistics.median(pauses), 1000 * max(pauses)
        print(f"{name:<26} longest pause: median {median_ms:.2f} ms, at most {most_ms:.2f} ms")


if __name__ == "__main__":
    main()
