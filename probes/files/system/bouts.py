"""Groups the messages of one fault into bouts, whose starts a timeline shows."""

from collections.abc import Callable
from dataclasses import dataclass

from stallwatch.probes.files.log_times import is_later

GAP_S = 60
MAX_BOUTS = 16


@dataclass
class _Bout:
    first: int
    last: int
    source: str


class Bouts:
    """Keeps the first bout and the latest ones. The messages may come newest first, as from `journalctl -r`."""

    def __init__(self) -> None:
        self._bouts: list[_Bout] = []

    def add(self, time: int, cite: Callable[[], str]) -> None:
        """Takes one message, with its `time_of`. `cite` gives its source, which most of a storm's do not need."""
        for bout in reversed(self._bouts):
            if bout.first - GAP_S <= time <= bout.last + GAP_S:
                if time < bout.first:
                    bout.first, bout.source = time, cite()
                bout.last = max(bout.last, time)
                return
        is_latest = not self._bouts or is_later(time, self._bouts[-1].first)
        at = len(self._bouts) if is_latest else sum(is_later(time, bout.first) for bout in self._bouts)
        self._bouts.insert(at, _Bout(time, time, cite()))
        if len(self._bouts) > MAX_BOUTS:
            del self._bouts[1]

    def starts(self) -> list[tuple[int, str]]:
        """Returns the time and the source of each bout's first message, oldest first."""
        return [(bout.first, bout.source) for bout in self._bouts]
