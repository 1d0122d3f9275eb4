"""Simulates a server as a queue with some slots (M/G/k), and gives what the kernel would see of it in each tick."""

import heapq
import math
import random
from collections import Counter

from stallwatch.samples.requests import JobRequests
from stallwatch.util.step_times import bucket_of

JOB = "slurm:8812"
# Each draws the size of a request, with a mean of 1.
SIZES = {
    "fixed": lambda dice: dice.uniform(0.95, 1.05),
    "exponential": lambda dice: dice.expovariate(1),
    "lognormal": lambda dice: dice.lognormvariate(-0.5 * 1.2**2, 1.2),
    "two kinds": lambda dice: dice.choice((0.2, 1.8)),
    "rare giants": lambda dice: 20.2 if dice.random() < 0.01 else 0.806,
}
# No threshold was chosen on these.
OTHER_SIZES = {
    "pareto": lambda dice: min(dice.paretovariate(1.7), 200) / 2.394,
    "weibull": lambda dice: dice.weibullvariate(0.665, 0.6),
    "capped": lambda dice: min(dice.expovariate(1), 1.5) / 0.777,
    "cache hits": lambda dice: 0.02 if dice.random() < 0.5 else dice.gammavariate(4, 0.495),
    "three kinds": lambda dice: dice.choices((0.3, 3, 16), (85, 13, 2))[0] / 0.965,
}


class Queue:
    """Its attributes may be changed between ticks. With `clients`, each of them waits for its reply."""

    def __init__(self, service_s, rate=0.0, slots=1, sizes="fixed", clients=0, paced=False, seed=0):
        self.service_s, self.rate, self.sizes, self.clients, self.paced = service_s, rate, sizes, clients, paced
        self.slots = slots
        self.length = 1.0
        """Scales both the time of a request and its reply."""
        self.shows_size = True
        """A reply's bytes follow its request's size, as with generated text and unlike with a classifier."""
        self.client_share = 0.0
        """The part of each request's time in which it waits for its client."""
        self.streams = 0
        """Requests that stay open beside the others."""
        self.clock = 0.0
        self._dice, self._free_at, self._flying, self._due, self._started = random.Random(seed), [0.0] * slots, [], 0, 0

    def burst(self, count):
        for _ in range(count):
            self._arrive(self.clock)

    def _arrive(self, at):
        size = self.length * (SIZES.get(self.sizes) or OTHER_SIZES[self.sizes])(self._dice)
        end = max(at, self._free_at[0]) + size * self.service_s
        heapq.heapreplace(self._free_at, end)
        heapq.heappush(self._flying, (end, at, size))
        self._started += 1

    def tick(self, span_s=1.0):
        end, times, total_s, size, busy_s, flight_s = self.clock + span_s, Counter(), 0.0, 0.0, 0.0, 0.0
        self._due = max(self._due, self.clock)
        while self.clock < end:
            self.burst(self.clients - len(self._flying))
            ends_at, due = self._flying[0][0] if self._flying else math.inf, self._due if self.rate else math.inf
            at = min(end, ends_at, due)
            busy_s += (at - self.clock) * bool(self._flying)
            flight_s += (at - self.clock) * len(self._flying)
            self.clock = at
            if at == ends_at:
                _, began, its_size = heapq.heappop(self._flying)
                times[bucket_of(at - began)] += 1
                total_s, size = total_s + at - began, size + its_size
            elif at == due:
                self._arrive(at)
                self._due += 1 / self.rate if self.paced else self._dice.expovariate(self.rate)
        self.burst(self.clients - len(self._flying))
        started, self._started, count = self._started, 0, times.total()
        return JobRequests(
            id=JOB,
            started=started,
            count=count,
            times=dict(times),
            total_s=total_s,
            reply_bytes=round(200 * count + 1000 * (size if self.shows_size else count)),
            request_bytes=300 * count,
            client_s=self.client_share * total_s,
            in_flight=len(self._flying) + self.streams,
            busy_s=span_s if self.streams else busy_s,
            flight_s=flight_s + self.streams * span_s,
        )
