"""The daemon's CPU time and memory on a real PyTorch job, beside the node exporter's over the same seconds.

The job is two ranks under torchrun, or one plain process, each with a DataLoader worker. The daemon has its default
config, finds the job by itself, and probes its steps and collectives. It is measured in each given state, in turn.
"""

import argparse
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path

from harness import CLIENTS, connected, daemon, exporter, median_with_interval, report, running
from meters import bpf_programs, children_mib, cpu_s, memory_mib, started_s, thread_cpu_s, timing_bpf
from stallwatch import Client
from stallwatch.config import ProfileConfig
from support.launchers import launch
from support.stage import Stage

STATES = {
    "calm": "no client, and a healthy job",
    **CLIENTS,
    "stalled": "no client, and a slow transform keeps `input-bound` open",
}
SLOW_TRANSFORM_S = 0.15
# The ticks stay short for five more after a request, and for about twenty after a stall has begun.
SETTLE_S = 24
OWN, PROGRAMS, EXPORTER = "stallwatch, its processes", "stallwatch, its BPF programs", "node exporter"
# A job with no framework, for other benchmarks.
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


def scrape_for(scrape: Callable[[], None], seconds: int) -> None:
    began = time.monotonic()
    for second in range(1, seconds + 1):
        scrape()
        time.sleep(max(0.0, began + second - time.monotonic()))


def probes_cpu_s(socket: str) -> dict[str, float]:
    """Returns the CPU time that each probe has taken so far. Asking makes the next few ticks short."""
    with Client(socket) as client:
        status = client.status()
    age_s = time.clock_gettime(time.CLOCK_BOOTTIME) - started_s(status.pid)
    return {probe.name: probe.cpu_share * age_s for probe in status.probes if probe.cpu_share}


def describe_job(socket: str, ours: int, ranks: int) -> str:
    """Returns what the daemon says of the job. Exits unless its ranks, steps and collectives are all seen."""
    with Client(socket) as client:
        answer = client.check()
    steps = next((job.steps for job in answer.signals.jobs or () if len(job.ranks) == ranks), None)
    collectives = any(runs for name, (_, runs) in bpf_programs(ours).items() if name.startswith("on_gloo"))
    if not steps or (ranks > 1 and not collectives):
        sys.exit("The daemon does not see the job's ranks, its steps or its collectives.")
    return f"{steps.per_s:.0f} steps a second; open: {', '.join(one.case for one in answer.verdicts) or 'nothing'}"


def print_ratios(rounds: dict[str, list[float]], peers: list[str]) -> None:
    totals = [own + programs for own, programs in zip(rounds[OWN], rounds[PROGRAMS], strict=True)]
    for name in peers:
        print(f"stallwatch over {name}: {sum(totals) / max(1e-9, sum(rounds[name])):.2f}", end="")
        if name != "perf record":
            ratios = [total / theirs for total, theirs in zip(totals, rounds[name], strict=True)]
            print("; median {:.2f} (95% interval {:.2f} to {:.2f})".format(*median_with_interval(ratios)), end="")
        print()


def print_split(rounds: dict[str, list[float]], probes: dict[str, float]) -> None:
    means = {name: statistics.mean(values) for name, values in rounds.items()}
    print(f"  the main thread, which judges and serves: {1e6 * means['main thread']:.0f} µs a second")
    listed = (f"{name} {1e6 * share:.0f}" for name, share in sorted(probes.items(), key=lambda one: -one[1]))
    print(f"  probes, {1e6 * sum(probes.values()):.0f} µs a second, settling included:", ", ".join(listed))
    for name in sorted((name for name in means if means.get(f"{name} runs")), key=lambda name: -means[name]):
        share, runs = means[name], means[f"{name} runs"]
        print(f"  {name:<20} {1e6 * share:6.0f} µs a second: {runs:7.0f} runs of {1e9 * share / runs:6.0f} ns")


def measure(
    ours: int, peers: dict[str, int], wait: Callable[[int], None], options: argparse.Namespace
) -> dict[str, list[float]]:
    """Returns, for each thing that is metered, what it spent in a second of each round."""

    def spent() -> dict[str, float]:
        programs = bpf_programs(ours)
        totals = {OWN: cpu_s(ours), PROGRAMS: sum(seconds for seconds, _ in programs.values())}
        totals |= {"main thread": thread_cpu_s(ours)} | {name: cpu_s(pid) for name, pid in peers.items()}
        for name, (seconds, runs) in programs.items():
            totals |= {f"BPF {name}": seconds, f"BPF {name} runs": runs}
        return totals

    rounds = defaultdict(list)
    for _ in range(options.rounds):
        before = spent()
        wait(options.seconds)
        for name, total in spent().items():
            rounds[name].append((total - before.get(name, 0.0)) / options.seconds)
    return rounds


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    states = "; ".join(f"{state}: {meaning}" for state, meaning in STATES.items())
    parser.add_argument("--states", nargs="+", choices=STATES, default=list(STATES), help=states)
    parser.add_argument("--ranks", type=int, choices=(1, 2), default=2)
    parser.add_argument("--rounds", type=int, default=10)
    parser.add_argument("--seconds", type=int, default=12, help="of each round")
    parser.add_argument(
        "--warm-up", type=int, default=65, help="seconds in which names are looked up and the window fills"
    )
    parser.add_argument(
        "--short", action="store_true", help="15 s of warm-up and 3 rounds of 6 s, with no atop or perf"
    )
    parser.add_argument("--split", action="store_true", help="also list the time of each probe and BPF program")
    parser.add_argument("-o", "--output", help="the start of the name of a pyperf JSON file for each state")
    if parser.parse_args().short:
        parser.set_defaults(warm_up=15, rounds=3, seconds=6)
    return parser.parse_args()


def main() -> None:
    options = parse_options()
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder, Stage(Path(folder)) as stage, timing_bpf():
        enter, socket = stage.enter_context, f"{folder}/socket"
        job = launch(stage, "torchrun" if options.ranks > 1 else "python").wait_for_steps()
        scraped, scrape = enter(exporter())
        peers = {EXPORTER: scraped}
        if not options.short:
            record = ("perf", "record", "-ag", "-F", f"{ProfileConfig().hz:.0f}", "-o", f"{folder}/perf")
            peers["atop"] = enter(running("atop", "-w", f"{folder}/atop", "1")).pid
            peers["perf record"] = enter(running(*record)).pid
        ours = enter(daemon(folder))
        scrape_for(scrape, options.warm_up)
        for state in options.states:
            job.panel.transform_s = SLOW_TRANSFORM_S if state == "stalled" else 0.0
            with connected(state, socket):
                began, before = time.monotonic(), probes_cpu_s(socket) if options.split else {}
                scrape_for(scrape, SETTLE_S)
                rounds = measure(ours, peers, partial(scrape_for, scrape), options)
                after, span_s = probes_cpu_s(socket), time.monotonic() - began
                print(f"\n{state} ({describe_job(socket, ours, options.ranks)}). CPU time in each second:")
            # perf wakes only when its buffer fills, and pyperf takes no zero.
            columns = {name: [max(1e-9, value) for value in rounds[name]] for name in (OWN, PROGRAMS, *peers)}
            report(columns, options.output and f"{options.output}-{state}.json")
            print_ratios(rounds, list(peers))
            if options.split:
                print_split(rounds, {name: (total - before.get(name, 0.0)) / span_s for name, total in after.items()})
        sizes = {"stallwatch": memory_mib(ours), "its children": children_mib(ours)}
        sizes |= {name: memory_mib(pid) for name, pid in peers.items()}
    print("\nPeak resident memory:", ", ".join(f"{name} {mib:.1f} MiB" for name, mib in sizes.items()))


if __name__ == "__main__":
    main()
