"""Counts the false alarms of `request-latency` on simulated queues, and times how soon it finds a real change.

Each run is a new server, since a young baseline is the likeliest to mislead. Usage: latency_alarms.py [SEED [RUNS]]
"""

import itertools
import statistics
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from stallwatch.analyzers.serving.course import Course
from stallwatch.analyzers.serving.rise import Thresholds, new_rise
from stallwatch.analyzers.serving.totals import totals_of
from support.simulated_servers import SIZES, Queue

LEAST = Thresholds(p50=1.3, p99=1.5, lasts_s=15.0)
SERVERS = ((0.02, 1), (0.2, 1), (0.3, 4), (3.0, 1), (2.0, 16), (30.0, 8))
"""Each as the seconds that a request needs, and the slots."""
CHANGES = {"twice the load": ("rate", 2), "twice the length": ("length", 2), "60% slower": ("service_s", 1.6)}


def watch(queue: Queue, course: Course, seconds: float) -> tuple[float, str] | None:
    """Returns the time to the first rise and its cause, or None."""
    began, judged = queue.clock, None
    while queue.clock < began + seconds:
        span_s = 3.0 if int(queue.clock / 60) % 2 else 1.0
        requests = queue.tick(span_s)
        course.add(totals_of(queue.clock, span_s, requests), is_stalled=False)
        if course.held and course.held[-1] is not judged:
            judged = course.held[-1]
            if rise := new_rise(course, LEAST):
                return queue.clock - began, rise.growths[0].kind if rise.growths else "unknown"
    return None


def queues(use: float, seeds: range) -> Iterator[tuple[str, Queue]]:
    for (service_s, slots), sizes, seed in itertools.product(SERVERS, SIZES, seeds):
        name = f"{service_s} s x {slots}, {sizes}"
        yield name, Queue(service_s, use * slots / service_s, slots, sizes, seed=f"{name} {use} {seed}")


def main(seed: int = 0, runs: int = 4) -> None:
    seeds = range(seed, seed + runs)
    for use in (0.3, 0.5, 0.7, 0.8, 0.9):
        alarms, hours, servers = Counter[str](), 0.0, 0
        for name, queue in queues(use, seeds):
            if found := watch(queue, Course(), min(3600, 6000 / queue.rate)):
                alarms[f"{name}: {found[1]}"] += 1
            hours, servers = hours + queue.clock / 3600, servers + 1
        print(f"{use:.0%} used: {alarms.total()} false alarms, {servers} servers, {hours:.0f} h", dict(alarms))
    for change, (attribute, factor) in CHANGES.items():
        results = []
        for _, queue in queues(0.45, seeds):
            scale_s = max(60, 100 / queue.rate, 10 * queue.service_s)
            watch(queue, course := Course(), 2 * scale_s)
            setattr(queue, attribute, factor * getattr(queue, attribute))
            results.append((watch(queue, course, 3 * scale_s), queue.service_s < 1))
        times = [found[0] for found, is_quick in results if found and is_quick]
        causes = Counter(found[1] if found else "missed" for found, _ in results)
        print(f"{change}: {dict(causes)}; with requests under 1 s, after {statistics.median(times):.0f} s (median)")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
