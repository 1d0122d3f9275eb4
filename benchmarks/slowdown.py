"""How much the daemon slows a job: interleaved pairs of runs, with and without it, and the interval of their ratio."""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

import psutil

from harness import daemon, median_with_interval, running

# The daemon has found the job and its Python by then, and has seen a whole tick of its I/O.
WARM_UP_S = 2.5

# Each job reads a number of seconds, works for so long, and prints the time of one unit of work.
# The machine's speed drifts far more than the targets. So a step's work is 20 ms of watching the clock, in which a jump
# does not count: whatever interrupts it, or slows a switch, adds to its time.
TRAINING = """
import mmap, multiprocessing, os, random, sys, time
def work(seconds, depth=20):
    if depth:
        return work(seconds, depth - 1)
    last = time.perf_counter()
    while seconds > 0:
        now = time.perf_counter()
        seconds, last = seconds - min(now - last, 1e-6), now
def load(fd, buffer):
    while True:
        os.preadv(fd, [buffer], 65536 * random.randrange(256))
        work(0.003)
        batches.put(bytes(4096))
context = multiprocessing.get_context("fork")
batches, fd = context.Queue(4), os.open(sys.argv[1], os.O_RDONLY | os.O_DIRECT)
context.Process(target=load, args=(fd, mmap.mmap(-1, 65536)), daemon=True).start()
def unit():
    began = time.perf_counter()
    batches.get()
    work(0.02)
    time.sleep(0.005)
    return time.perf_counter() - began, 1
"""
# Here the drift is taken out by a yardstick: the same calls on a pipe of its own, which wake nobody.
PING_PONG = """
import os, sys, time
os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
(there, ping), (back, pong), alone = os.pipe(), os.pipe(), os.pipe()
if not os.fork():
    os.close(ping)
    while os.read(there, 1):
        os.write(pong, b".")
    os._exit(0)
def rally(source, target):
    began = time.perf_counter()
    for _ in range(500):
        os.write(target, b".")
        os.read(source, 1)
    return time.perf_counter() - began
def unit():
    return rally(back, ping), rally(*alone)
"""
TIMER = """
for line in sys.stdin:
    end, units = time.monotonic() + float(line), []
    while time.monotonic() < end:
        units.append(unit())
    spent, yardstick = map(sum, zip(*units))
    print(spent / yardstick, flush=True)
"""


FIO = ("--rw=randread", "--bs=4k", "--direct=1", "--size=256m", "--time_based", "--runtime=1d", "--thread")


class Job(NamedTuple):
    pid: int
    timed: Callable[[float], float]
    """Lets it work for some seconds, and gives the time of a unit of work."""


@contextmanager
def script(text: str, folder: str) -> Iterator[Job]:
    Path(folder, "data").write_bytes(os.urandom(16 << 20))
    command = [sys.executable, "-c", text + TIMER, f"{folder}/data"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:

        def timed(seconds: float) -> float:
            assert process.stdin and process.stdout
            print(seconds, file=process.stdin, flush=True)
            return float(process.stdout.readline())

        yield Job(process.pid, timed)


@contextmanager
def fio(engine: str, depth: int, folder: str) -> Iterator[Job]:
    files = (f"--filename={folder}/fio", "--output=/dev/null")
    with running("fio", "--name=reads", *FIO, *files, f"--ioengine={engine}", f"--iodepth={depth}") as process:
        counters = psutil.Process(process.pid).io_counters

        def timed(seconds: float) -> float:
            began, before = time.monotonic(), counters().read_bytes
            time.sleep(seconds)
            return (time.monotonic() - began) * 4096 / int(counters().read_bytes - before)

        while counters().read_bytes < 1 << 27:  # it first writes its file
            time.sleep(0.1)
        yield Job(process.pid, timed)


# With the number of pairs.
JOBS = {
    "training": (partial(script, TRAINING), 100),
    "fio-deep": (partial(fio, "libaio", 32), 60),
    "fio-single": (partial(fio, "psync", 1), 60),
    "ping-pong": (partial(script, PING_PONG), 12),
}


def pair(job: Job, seconds: float, watched_first: bool) -> tuple[float, float]:
    times = {}
    for watched in (watched_first, not watched_first):
        with ExitStack() as stack:
            if watched:
                folder = stack.enter_context(tempfile.TemporaryDirectory(dir="/var/tmp"))
                stack.enter_context(daemon(folder, "--pid", str(job.pid), settle=False))
            job.timed(WARM_UP_S if watched else 0.1)
            times[watched] = job.timed(seconds)
    return times[True], times[False]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--job", choices=JOBS, action="append")
    parser.add_argument("--pairs", type=int)
    parser.add_argument("--seconds", type=float, default=2.0, help="of each run")
    options = parser.parse_args()
    for name in options.job or JOBS:
        start, pairs = JOBS[name]
        with tempfile.TemporaryDirectory(dir="/var/tmp") as folder, start(folder) as job:
            times = [pair(job, options.seconds, bool(n % 2)) for n in range(options.pairs or pairs)]
        ratios = [watched / alone for watched, alone in times]
        middle, low, high = (ratio - 1 for ratio in median_with_interval(ratios))
        rate = f", {1 / statistics.median(alone for _, alone in times):.0f} reads a second" * name.startswith("fio")
        print(
            f"{name}: median {middle:+.2%} (95% interval {low:+.2%} to {high:+.2%}),"
            f" mean {statistics.geometric_mean(ratios) - 1:+.2%}, {len(ratios)} pairs{rate}",
            flush=True,
        )


if __name__ == "__main__":
    main()
