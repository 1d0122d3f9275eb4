"""Manages silences: the findings that an operator has accepted for a time."""

import math
import time

from stallwatch import wire
from stallwatch.analyzers.registry import CASES
from stallwatch.daemon.history.store import Store
from stallwatch.errors import StallwatchError
from stallwatch.schema.verdicts import Silence, iso_time, unix_time
from stallwatch.text import printable, unknown_name
from stallwatch.util.ids import random_id

MAX_SILENCES = 1000


class Silences:
    """Adds, lists and removes silences, and saves them in the store if there is one."""

    def __init__(self, store: Store | None) -> None:
        self._store = store
        self._added = dict(store.silences) if store else {}

    def active(self) -> tuple[Silence, ...]:
        """Returns those that hold now. One that has run out is not forgotten, since the clock may be set back."""
        now = iso_time(time.time()) if self._added else ""
        return tuple(silence for silence in self._added if silence.until > now)

    def add(self, request: wire.AddSilence) -> Silence:
        if not (request.case or request.subject or request.job):
            raise StallwatchError("a silence needs a case, a subject or a job")
        if not request.reason.strip() or not request.duration_s:
            raise StallwatchError("a silence needs a reason and a duration")
        if request.case and request.case not in CASES:
            raise StallwatchError(unknown_name("case", request.case, CASES))
        if len(self.active()) >= MAX_SILENCES:
            raise StallwatchError(f"there are already {MAX_SILENCES} silences")
        now = time.time()
        silence = Silence(
            id=random_id(),
            reason=request.reason,
            until=iso_time(math.ceil(now + request.duration_s)),
            case=request.case or None,
            subject=request.subject or None,
            job=request.job or None,
        )
        self._added[silence] = now
        for ended in sorted(self._added, key=lambda one: one.until)[: -2 * MAX_SILENCES]:
            del self._added[ended]
        if self._store:
            self._store.save_silence(silence, now, unix_time(silence.until))
        return silence

    def remove(self, silence_id: str) -> None:
        silence = next((silence for silence in self.active() if silence.id == silence_id), None)
        if silence is None:
            raise StallwatchError(f"no silence with the id '{printable(silence_id)}'")
        added = self._added.pop(silence)
        if self._store:
            self._store.save_silence(silence, added, time.time())
