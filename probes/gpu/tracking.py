"""Keeps what the `gpu` probe must remember for longer than the minute of samples that a case sees."""

import time
from collections import Counter
from collections.abc import Iterable

from stallwatch.samples.devices import DeviceEvent


class StateDurations:
    """Measures how long each GPU has been in its present state. A break of under `max_break_s` does not end one."""

    def __init__(self, max_break_s: float = 0.0) -> None:
        self._max_break_s = max_break_s
        self._states: dict[str, tuple[str, float]] = {}
        self._breaks_s: dict[str, float] = {}

    def advance(self, address: str, state: str | None, span_s: float) -> float | None:
        """Returns the seconds since `state` was first read, or None where there is no state to time."""
        previous, held_s = self._states.get(address, (None, 0.0))
        if state is None:
            self._breaks_s[address] = self._breaks_s.get(address, 0.0) + span_s
            if self._breaks_s[address] >= self._max_break_s:
                self._states.pop(address, None)
            return None
        held_s = held_s + span_s if state == previous else 0.0
        self._states[address], self._breaks_s[address] = (state, held_s), 0.0
        return round(held_s, 1)


class XidHistory:
    """Adds up the Xids that NVML has delivered, by GPU and code."""

    def __init__(self) -> None:
        self._counts: Counter[tuple[str, int]] = Counter()
        self._latest_at: dict[tuple[str, int], float] = {}

    def add(self, address: str, codes: Iterable[int]) -> None:
        for code in codes:
            self._counts[address, code] += 1
            self._latest_at[address, code] = time.monotonic()

    def events(self) -> tuple[DeviceEvent, ...]:
        ages_s = {key: round(time.monotonic() - latest_at) for key, latest_at in self._latest_at.items()}
        return tuple(
            DeviceEvent(kind="xid", address=address, source="NVML", code=code, count=count, age_s=ages_s[address, code])
            for (address, code), count in self._counts.items()
        )
