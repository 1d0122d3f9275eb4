"""Counts the false alarms of `request-latency` on simulated queues, and times how soon it finds a real change.

Each run is a new server, since a young baseline is the likeliest to mislead.
"""

import argparse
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
from support.simulated_servers import OTHER_SIZES, SIZES, Queue

LEAST = Thresholds(p50=1.3, p99=1.5, lasts_s=15.0)
# Each as the seconds that a request needs, and the slots. No threshold was chosen on the others.
SERVERS = ((0.02, 1), (0.2, 1), (0.3, 4), (3.0, 1), (2.0, 16), (30.0, 8))
OTHER_SERVERS = ((0.05, 2), (0.7, 1), (0.8, 32), (5.0, 3), (8.0, 64), (15.0, 2))
CHANGES = {"twice the load": ("rate", 2), "twice the length": ("length", 2), "60% slower": ("service_s", 1.6)}


def watch(queue: Queue, course: Course, seconds: float) -> tuple[float, str] | None:
    """Returns the time to the first rise and its cause, or None."""
    began, judged = queue.clock, course.blocks
    while queue.clock < began + seconds:
        span_s = 3.0 if int(queue.clock / 60) % 2 else 1.0
        requests = queue.tick(span_s)
        course.add(totals_of(queue.clock, span_s, requests), is_stalled=False)
        if course.blocks > judged:
            judged = course.blocks
            if rise := new_rise(course, LEAST):
                return queue.clock - began, rise.growths[0].kind if rise.growths else "unknown"
    return None


def queues(use: float, options: argparse.Namespace) -> Iterator[tuple[str, Queue]]:
    """Yields each server under random arrivals or, if it is fully used, with two clients to a slot."""
    servers, all_sizes = (OTHER_SERVERS, OTHER_SIZES) if options.others else (SERVERS, SIZES)
    seeds = range(options.seed, options.seed + options.runs)
    for (service_s, slots), sizes, seed in itertools.product(servers, all_sizes, seeds):
        name = f"{service_s} s x {slots}, {sizes}"
        queue = Queue(service_s, use * slots / service_s, slots, sizes, seed=f"{name} {use} {seed}")
        if use == 1:
            queue.rate, queue.clients = 0, 2 * slots
        queue.shows_size = not options.equal_replies
        yield name, queue


def count_false_alarms(options: argparse.Namespace) -> None:
    for use in (0.3, 0.5, 0.7, 0.8, 0.9, 1):
        alarms, hours, servers = Counter[str](), 0.0, 0
        for name, queue in queues(use, options):
            if found := watch(queue, Course(), min(3600, 6000 * queue.service_s / (use * queue.slots))):
                alarms[f"{name}: {found[1]}"] += 1
            hours, servers = hours + queue.clock / 3600, servers + 1
        print(f"{use:.0%} used: {alarms.total()} false alarms, {servers} servers, {hours:.0f} h", dict(alarms))


def count_found_changes(options: argparse.Namespace) -> None:
    for change, (attribute, factor) in CHANGES.items():
        results = []
        for _, queue in queues(0.45, options):
            scale_s = max(60, 100 / queue.rate, 10 * queue.service_s)
            watch(queue, course := Course(), 2 * scale_s)
            setattr(queue, attribute, factor * getattr(queue, attribute))
            results.append((watch(queue, course, 3 * scale_s), queue.service_s < 1))
        times = [found[0] for found, is_quick in results if found and is_quick]
        causes = Counter(found[1] if found else "missed" for found, _ in results)
        print(f"{change}: {dict(causes)}; with requests under 1 s, after {statistics.median(times):.0f} s (median)")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seed", type=int, nargs="?", default=0)
    parser.add_argument("runs", type=int, nargs="?", default=4)
    parser.add_argument("--others", action="store_true", help="use other servers, and other distributions of size")
    parser.add_argument("--equal-replies", action="store_true", help="let a reply's bytes tell nothing of its work")
    options = parser.parse_args()
    count_false_alarms(options)
    count_found_changes(options)


if __name__ == "__main__":
    main()
