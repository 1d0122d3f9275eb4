"""The daemon's CPU time and memory, beside Debian's node exporter scraped once a second, over the same seconds."""

import argparse
import ctypes
import http.client
import os
import re
import socket
import statistics
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil

from harness import daemon, report, running

# Steps of 20 ms of arithmetic and a short sleep, fed by a loader that reads 64 KiB straight from a disk for each.
JOB = """
import mmap, os, queue, random, sys, threading, time
batches, fd = queue.Queue(4), os.open(sys.argv[1], os.O_RDONLY | os.O_DIRECT)
def load(buffer=mmap.mmap(-1, 65536)):
    while True:
        batches.put(os.preadv(fd, [buffer], 65536 * random.randrange(256)))
threading.Thread(target=load).start()
while True:
    batches.get()
    end = time.thread_time() + 0.02
    while time.thread_time() < end:
        sum(range(2000))
    time.sleep(0.005)
"""


def cpu_s(pid: int) -> float:
    """Of a process and its children, living or dead."""
    root = psutil.Process(pid)
    times = root.cpu_times()
    # Each process's own CPU clock, which counts nanoseconds where /proc/PID/stat counts ticks.
    living = sum(time.clock_gettime(~process.pid << 3 | 2) for process in (root, *root.children(recursive=True)))
    return living + times.children_user + times.children_system


def bpf_s(pid: int) -> float:
    """The run time of the BPF programs that a process holds."""
    programs = {}
    for path in Path(f"/proc/{pid}/fdinfo").iterdir():
        with suppress(OSError):
            if match := re.search(r"prog_id:\s+(\d+)\nrun_time_ns:\s+(\d+)", path.read_text()):
                programs[match[1]] = int(match[2])
    return sum(programs.values()) / 1e9


def peak_mib(pid: int) -> float:
    return int(Path(f"/proc/{pid}/status").read_text().partition("VmHWM:")[2].split()[0]) / 1024


def scrape(connection: http.client.HTTPConnection) -> None:
    connection.request("GET", "/metrics", headers={"Accept-Encoding": "gzip"})  # as Prometheus asks
    response = connection.getresponse()
    if not response.read() or response.status != 200:
        sys.exit("The node exporter gave no metrics.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=10)
    parser.add_argument("--seconds", type=int, default=10, help="of each round")
    parser.add_argument("-o", "--output", help="a pyperf JSON file")
    options = parser.parse_args()

    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(dir="/var/tmp"))
        Path(folder, "data").write_bytes(os.urandom(16 << 20))
        job = stack.enter_context(running(sys.executable, "-c", JOB, f"{folder}/data"))
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        peer = stack.enter_context(running("prometheus-node-exporter", f"--web.listen-address=127.0.0.1:{port}")).pid
        ours = stack.enter_context(daemon(folder, "--pid", str(job.pid)))
        # The kernel times BPF programs for as long as this descriptor is open.
        stack.callback(os.close, ctypes.CDLL("libbpf.so.1").bpf_enable_stats(0))
        connection = http.client.HTTPConnection("127.0.0.1", port)
        scrape(connection)

        rounds = []
        for _ in range(options.rounds):
            began, before = time.monotonic(), (cpu_s(ours), bpf_s(ours), cpu_s(peer))
            for second in range(1, options.seconds + 1):
                scrape(connection)
                time.sleep(max(0.0, began + second - time.monotonic()))
            after = (cpu_s(ours), bpf_s(ours), cpu_s(peer))
            rounds.append([(end - start) / options.seconds for start, end in zip(before, after, strict=True)])
        ours_mib, peer_mib = peak_mib(ours), peak_mib(peer)
        children_mib = sum(peak_mib(child.pid) for child in psutil.Process(ours).children(recursive=True))
        if job.poll() is not None:
            sys.exit("The job ended early.")

    process, bpf, exporter = map(list, zip(*rounds, strict=True))
    print("CPU time in each second:")
    report(
        {"stallwatch, its processes": process, "stallwatch, its BPF programs": bpf, "node exporter": exporter},
        options.output,
    )
    ratios = [(own + programs) / theirs for own, programs, theirs in rounds]
    print(
        f"stallwatch over node exporter: {statistics.mean(ratios):.2f} (rounds from {min(ratios):.2f} to"
        f" {max(ratios):.2f})"
    )
    print(
        f"Peak resident memory: stallwatch {ours_mib:.1f} MiB, its children {children_mib:.1f} MiB,"
        f" node exporter {peer_mib:.1f} MiB"
    )


if __name__ == "__main__":
    main()
