"""How much the daemon slows a job: one long run, cut into short slices with and without the daemon.

A machine's speed drifts by far more than the targets, but little between two slices. In a slice without the daemon,
nothing of it is attached and its processes are stopped. It ticks once for each second of its own slices.
"""

import argparse
import math
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import NamedTuple

import psutil
from switched import PREFIX, Switch

from harness import daemon, median_with_interval, running
from meters import bpf_programs, timing_bpf
from stallwatch import Client

TORCH_PYTHON = str(Path(__file__).parent.parent / ".lab/frameworks/bin/python")
# The slices look like stalls to the daemon, and it must not answer those with a burst of samples.
CONFIG = "interval_s = 2\nbudget.calm_factor = 1\n[profile]\nburst_s = 0.001\nburst_every_s = 86400"
WARM_UP_DEADLINE_S, WARM_UP_S = 90, 7
# The pairs are summed in so many batches, and this is Student's t for their 95% interval.
BATCHES, STUDENT_T = 20, 2.093

# A script defines `unit`, and its first argument is the number of units in a slice. For each line that it reads, it
# runs a slice and prints the time of one unit.
TIMER = """
for _ in sys.stdin:
    began = time.perf_counter()
    for _ in range(int(sys.argv[1])):
        unit()
    print((time.perf_counter() - began) / int(sys.argv[1]), flush=True)
"""
PYTORCH = """
import ctypes, os, sys, time, torch
from torch import distributed, nn
ctypes.CDLL(None).mallopt(-1, 1 << 30), ctypes.CDLL(None).mallopt(-3, 32 << 20)  # glibc keeps what is freed
torch.set_num_threads(1)
rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
distributed.init_process_group("gloo", init_method=f"file://{os.getcwd()}/store", rank=rank, world_size=ranks)
class Images(torch.utils.data.Dataset):
    def __len__(self):
        return 10**7
    def __getitem__(self, index):
        return torch.rand(3, 32, 32), index % 10
layers = nn.Conv2d(3, 32, 3, padding=1), nn.ReLU(), nn.Conv2d(32, 64, 3, padding=1), nn.ReLU()
network = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10))
model, optimizer = nn.parallel.DistributedDataParallel(network), torch.optim.AdamW(network.parameters())
batches = iter(torch.utils.data.DataLoader(Images(), 16, num_workers=2 // ranks))
def unit():
    images, labels = next(batches)
    nn.functional.cross_entropy(model(images), labels).backward()
    optimizer.step()
    optimizer.zero_grad()
"""
PING_PONG = """
import os, sys, threading, time
os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
(there, ping), (back, pong) = os.pipe(), os.pipe()
def answer():
    while os.read(there, 1):
        os.write(pong, b".")
if sys.argv[2] == "threads":
    threading.Thread(target=answer, daemon=True).start()
elif not os.fork():
    os.close(ping), answer(), os._exit(0)
def unit():
    os.write(ping, b".")
    os.read(back, 1)
"""
FIO = ("--rw=randread", "--bs=4k", "--direct=1", "--size=256m", "--time_based", "--runtime=1d", "--thread")
FIO_SLICE_S = 0.025


class Job(NamedTuple):
    pids: list[int]
    timed: Callable[[], float]
    """Runs a slice, and gives the time of a unit of work."""


class Workload(NamedTuple):
    start: Callable[[str], AbstractContextManager[Job]]
    unit: str
    seconds: int
    programs: Sequence[str] = ("on_switch",)
    """The BPF programs that must have run before the timing begins."""
    is_job: bool = True


@contextmanager
def script(python: str, text: str, arguments: Sequence[str], ranks: int, folder: str) -> Iterator[Job]:
    """Starts a script, once for each rank. With no `ranks`, it is one process that looks like no rank."""
    with ExitStack() as stack:
        processes = []
        for rank in range(ranks or 1):
            place = {"RANK": str(rank), "WORLD_SIZE": str(ranks), "GLOO_SOCKET_IFNAME": "lo"} if ranks else {}
            process = subprocess.Popen(
                [python, "-W", "ignore", "-c", text + TIMER, *arguments],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                bufsize=0,
                cwd=folder,
                env=os.environ | place,
            )
            processes.append(stack.enter_context(process))

        def timed() -> float:
            for process in processes:
                assert process.stdin
                process.stdin.write(b"\n")
            return max(float(process.stdout.readline()) for process in processes if process.stdout)

        timed()
        yield Job([process.pid for process in processes], timed)


@contextmanager
def fio(engine: str, depth: int, folder: str) -> Iterator[Job]:
    files = (f"--filename={folder}/fio", "--output=/dev/null")
    with running("fio", "--name=reads", *FIO, *files, f"--ioengine={engine}", f"--iodepth={depth}") as process:
        counters = psutil.Process(process.pid).io_counters

        def timed() -> float:
            before, began = counters().read_bytes, time.monotonic()
            time.sleep(FIO_SLICE_S)
            while not (read_bytes := int(counters().read_bytes - before)):
                time.sleep(FIO_SLICE_S)
            return (time.monotonic() - began) * 4096 / read_bytes

        while counters().read_bytes < 1 << 27:  # it first writes its file
            time.sleep(0.1)
        yield Job([process.pid], timed)


def ping_pong(between: str, *, is_job: bool) -> Workload:
    return Workload(partial(script, sys.executable, PING_PONG, ("6000", between), 0), "round trip", 30, is_job=is_job)


def pytorch(ranks: int) -> Workload:
    """Collectives are probed only where a rank has peers."""
    programs = ("on_sample", "on_range", "on_range_end", "on_backward", *["on_gloo_work"] * (ranks > 1))
    return Workload(partial(script, TORCH_PYTHON, PYTORCH, ("4",), ranks), "step", 900, programs)


WORKLOADS = {
    "pytorch": pytorch(ranks=2),
    "pytorch-one-rank": pytorch(ranks=1),
    "fio-deep": Workload(partial(fio, "libaio", 32), "read", 240, ("on_switch", "on_complete")),
    "fio-single": Workload(partial(fio, "psync", 1), "read", 240, ("on_switch", "on_complete")),
    "ping-pong": ping_pong("processes", is_job=True),
    "ping-pong-threads": ping_pong("threads", is_job=True),
    "ping-pong-no-job": ping_pong("processes", is_job=False),
}


def pair(job: Job, switch: Switch) -> tuple[float, float]:
    """Returns the time of a unit with the daemon, and without it."""
    times = {}
    for is_on in random.sample((True, False), 2):
        with switch.on() if is_on else nullcontext():
            times[is_on] = job.timed()
    return times[True], times[False]


def warm_up(workload: Workload, job: Job, switch: Switch, pid: int, socket: str) -> None:
    """Waits until the daemon has attached its probes, and checks whether it takes the workload for a job."""
    began, lacking = time.monotonic(), set(workload.programs)
    with timing_bpf():
        while lacking or time.monotonic() < began + WARM_UP_S:
            if time.monotonic() > began + WARM_UP_DEADLINE_S:
                sys.exit(f"These programs never ran: {', '.join(sorted(lacking))}.")
            with switch.on():
                job.timed()
            lacking -= {name for name, (_, runs) in bpf_programs(pid).items() if runs}
    with switch.on(), Client(socket) as client:
        ranks = {rank.pid for one in next(client.follow()).signals.jobs or () for rank in one.ranks}
    family = {*job.pids, *(child.pid for child in psutil.Process(job.pids[0]).children())}
    if bool(ranks & family) != workload.is_job:
        sys.exit(f"The daemon {'does not take' if workload.is_job else 'takes'} the workload for a job.")


def measure(workload: Workload, seconds: float) -> list[tuple[float, float]]:
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(dir="/var/tmp"))
        job = stack.enter_context(workload.start(folder))
        # With no job at all, the daemon would take the busiest processes for one.
        named = job.pids if workload.is_job else [stack.enter_context(running("sleep", "infinity")).pid]
        arguments = [word for pid in named for word in ("--pid", str(pid))]
        pid = stack.enter_context(daemon(folder, *arguments, settle=False, prefix=PREFIX, config=CONFIG))
        switch = Switch(pid)
        switch.stop()
        warm_up(workload, job, switch, pid, f"{folder}/socket")
        end, pairs = time.monotonic() + seconds, list[tuple[float, float]]()
        while time.monotonic() < end or len(pairs) < BATCHES:
            pairs.append(pair(job, switch))
        return pairs


def describe(pairs: list[tuple[float, float]], unit: str) -> str:
    """Gives the mean, which counts the daemon's ticks too, and the median, which no stolen CPU can move."""
    logs = [math.log(on / off) for on, off in pairs]
    batches = [statistics.mean(logs[n * len(logs) // BATCHES : (n + 1) * len(logs) // BATCHES]) for n in range(BATCHES)]
    mean, margin = statistics.mean(batches), STUDENT_T * statistics.stdev(batches) / math.sqrt(BATCHES)
    figures = "{:+.2%} (95% interval {:+.2%} to {:+.2%})".format
    return (
        f"mean {figures(*map(math.expm1, (mean, mean - margin, mean + margin)))},"
        f" median {figures(*map(math.expm1, median_with_interval(logs)))};"
        f" {len(pairs)} pairs, {1 / statistics.median(off for _, off in pairs):,.0f} {unit}s a second"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--job", choices=WORKLOADS, action="append")
    parser.add_argument("--seconds", type=float, help="of each job's run, after its warm-up")
    parser.add_argument("--short", action="store_true", help="runs a fifth as long, so with wider intervals")
    options = parser.parse_args()
    for name in options.job or WORKLOADS:
        workload = WORKLOADS[name]
        pairs = measure(workload, options.seconds or workload.seconds / (5 if options.short else 1))
        print(f"{name}: {describe(pairs, workload.unit)}", flush=True)


if __name__ == "__main__":
    main()
