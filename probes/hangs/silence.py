"""Follows for how long a server's requests have waited with no progress.

Progress is a request that ends, more of a reply that has begun, or a step that the server's own metrics count. The
first bytes of a reply are none: a server that streams sends its headers at once, also while its engine hangs.
"""

import math

from stallwatch.samples.pauses import Unanswered
from stallwatch.samples.requests import OPENING_SEGMENTS, JobRequests, ServerReading
from stallwatch.util.step_times import seconds_of

# A client that gives up is expected back within this time.
RETRY_S = 12.0
# Long polls and event streams are counted over about this time.
STANDING_S = 60.0
# The slowest request is remembered for at least this time, and for so many requests.
SLOWEST_S, SLOWEST_REQUESTS = 600.0, 200


class Silence:
    """Holds one server's state. `since` is the clock of its last progress, or None while no request waits."""

    def __init__(self, now: float) -> None:
        self.since: float | None = None
        self._arrivals = self._answered = self._waiting = self._given_up = 0
        self._given_up_at = -math.inf
        self._standing_s = self._watched_s = 0.0
        self._slowest_s, self._slowest_from = [0.0, 0.0], (now, 0)
        self._is_mid_reply = self._is_flat = False

    def update(self, requests: JobRequests, reading: ServerReading | None, span_s: float, now: float) -> None:
        """Takes one tick. `reading` is None in a tick in which the server's own metrics were not read."""
        has_stepped = bool(reading and (reading.progress or reading.finished))
        if reading and reading.span_s:
            self._is_flat = bool(reading.running) and reading.progress == 0 and not has_stepped
        if requests.reason:
            if reading:
                self._waiting = round((reading.running or 0) + (reading.waiting or 0))
                self._answered += round(reading.finished or 0)
            self.since = (self.since or now) if self._is_flat else None
            return
        self._arrivals += requests.started
        self._given_up += requests.abandoned
        self._given_up_at = now if requests.abandoned else self._given_up_at
        # While the engine is known to stand still, what is sent only keeps the connections alive.
        streams = requests.streamed > OPENING_SEGMENTS * sum(requests.first_byte_times.values()) and not self._is_flat
        waits_for_client = requests.in_flight and not requests.silent_s
        if requests.count or streams or has_stepped or waits_for_client or self.since is None:
            self._note_progress(requests, span_s, now)
            self._is_mid_reply = streams and not requests.count
        standing = round(self._standing_s / self._watched_s) if self._answered else 0
        least = int(self._is_mid_reply or self._is_flat)
        self._waiting = max(least, requests.in_flight - max(0, standing) + self._given_up)
        if not (requests.in_flight or now - self._given_up_at < RETRY_S):
            self.since = None

    def _note_progress(self, requests: JobRequests, span_s: float, now: float) -> None:
        self.since, self._given_up, self._given_up_at = now - min(span_s, requests.silent_s), 0, -math.inf
        # Time in flight that no request ever ends with is that of the ones that stay open.
        kept = math.exp(-span_s / STANDING_S)
        self._standing_s = kept * self._standing_s + requests.flight_s - requests.total_s
        self._watched_s = kept * self._watched_s + span_s
        if requests.times and self._answered:  # the first are warm-up
            self._slowest_s[-1] = max(self._slowest_s[-1], seconds_of(max(requests.times)))
        self._answered += requests.count
        if now - self._slowest_from[0] > SLOWEST_S and self._answered - self._slowest_from[1] > SLOWEST_REQUESTS:
            self._slowest_s, self._slowest_from = [self._slowest_s[-1], 0.0], (now, self._answered)

    def describe(self) -> Unanswered:
        return Unanswered(
            waiting=self._waiting,
            arrivals=self._arrivals,
            answered=self._answered,
            slowest_s=round(max(self._slowest_s), 3),
            engine_is_flat=self._is_flat,
        )
