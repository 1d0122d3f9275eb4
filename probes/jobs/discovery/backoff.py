"""Spaces out the repeated reads of a process, which are costly and ever less likely to find news."""

from dataclasses import dataclass


@dataclass
class Backoff:
    """Holds the tick on which the next read is due. The pause between reads doubles each time."""

    due: int = 0
    pause: int = 1

    def postpone(self, tick: int, longest_pause: int) -> None:
        self.due, self.pause = tick + self.pause, min(2 * self.pause, longest_pause)
