"""Groups the messages of one fault into bouts, whose starts a timeline shows."""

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

    def add(self, time: int, source: str) -> None:
        """Takes one message, with its `time_of`."""
        for bout in reversed(self._bouts):
            if bout.first - GAP_S <= time <= bout.last + GAP_S:
                if time < bout.first:
                    bout.first, bout.source = time, source
                bout.last = max(bout.last, time)
                return
        self._bouts.insert(sum(is_later(time, bout.first) for bout in self._bouts), _Bout(time, time, source))
        if len(self._bouts) > MAX_BOUTS:
            del self._bouts[1]

    def starts(self) -> list[tuple[int, str]]:
        """Returns the time and the source of each bout's first message, oldest first."""
        return [(bout.first, bout.source) for bout in self._bouts]
