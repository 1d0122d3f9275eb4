"""The daemon's CPU time and memory, beside the node exporter's, atop's and perf's over the same seconds."""

import argparse
import os
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from harness import WATCHED, daemon, exporter, median_with_interval, report, running
from meters import bpf_s, children_mib, cpu_s, memory_mib, timing_bpf
from stallwatch.config import ProfileConfig

# In its first minute the daemon looks up the names of the job's code.
WARM_UP_ROUNDS = 5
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--seconds", type=int, default=12, help="of each round")
    parser.add_argument("--watched", action="store_true", help=WATCHED)
    parser.add_argument("-o", "--output", help="a pyperf JSON file")
    options = parser.parse_args()

    with ExitStack() as stack:
        enter = stack.enter_context
        folder = enter(tempfile.TemporaryDirectory(dir="/var/tmp"))
        Path(folder, "data").write_bytes(os.urandom(16 << 20))
        job = enter(running(sys.executable, "-c", JOB, f"{folder}/data"))
        (scraped, scrape), rate = enter(exporter()), f"{ProfileConfig().hz:.0f}"
        peers = {
            "node exporter": scraped,
            "atop": enter(running("atop", "-w", f"{folder}/atop", "1")).pid,
            "perf record": enter(running("perf", "record", "-ag", "-F", rate, "-o", f"{folder}/perf")).pid,
        }
        ours = enter(daemon(folder, "--pid", str(job.pid), watched=options.watched))
        enter(timing_bpf())

        def spent() -> list[float]:
            return [cpu_s(ours), bpf_s(ours), *map(cpu_s, peers.values())]

        rounds = []
        for _ in range(WARM_UP_ROUNDS + options.rounds):
            began, before = time.monotonic(), spent()
            for second in range(1, options.seconds + 1):
                scrape()
                time.sleep(max(0.0, began + second - time.monotonic()))
            rounds.append([(end - start) / options.seconds for start, end in zip(before, spent(), strict=True)])
        del rounds[:WARM_UP_ROUNDS]
        sizes = {"stallwatch": memory_mib(ours), "its children": children_mib(ours)}
        sizes |= {name: memory_mib(pid) for name, pid in peers.items()}
        if job.poll() is not None:
            sys.exit("The job ended early.")

    names = ("stallwatch, its processes", "stallwatch, its BPF programs", *peers)
    columns = dict(zip(names, map(list, zip(*rounds, strict=True)), strict=True))
    print("CPU time in each second:")
    # perf wakes only when its buffer fills, and pyperf takes no zero.
    report({name: [max(1e-9, value) for value in values] for name, values in columns.items()}, options.output)
    totals = [own + programs for own, programs, *_ in rounds]
    for name in peers:
        print(f"stallwatch over {name}: {sum(totals) / max(1e-9, sum(columns[name])):.2f}", end="")
        if name != "perf record":
            ratios = [total / theirs for total, theirs in zip(totals, columns[name], strict=True)]
            print("; median {:.2f} (95% interval {:.2f} to {:.2f})".format(*median_with_interval(ratios)), end="")
        print()
    print("Peak resident memory:", ", ".join(f"{name} {mib:.1f} MiB" for name, mib in sizes.items()))


if __name__ == "__main__":
    main()
