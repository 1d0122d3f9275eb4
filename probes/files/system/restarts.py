"""Tells whether a boot, or a load of the GPU's driver, has followed the latest message of a fault."""

from collections.abc import Hashable
from typing import NamedTuple

from stallwatch.probes.files.log_times import is_later, time_of
from stallwatch.probes.files.reader import Block
from stallwatch.probes.files.system.origins import Origin, Origins

MAX_MACHINES = 512
# A fault with more origins than this is taken to be current.
MAX_ORIGINS = 64
_ONE_MACHINE, _FURTHER_MACHINES = Origin("", 0), Origin("", -1)


class _Counts(NamedTuple):
    """Counts one origin's boots and loads of the driver so far."""

    boots: int = 0
    loads: int = 0
    time: int | None = None
    """When the latest of them was."""


class _LogPosition(NamedTuple):
    """Places a message after so many boots and loads of the driver. `prefix` may hold its timestamp."""

    boots: int
    loads: int
    prefix: str


class Restarts:
    """Follows one log. Its reader notes the faults of each stretch between two restarts, and then ends the stretch."""

    def __init__(self, *, is_one_machine: bool) -> None:
        self.in_earlier_boot = False
        """The stretch is under a heading that names an earlier boot."""
        self.doubtful_heading: int | None = None
        """The line of a heading that parts a restart from earlier faults, but may be the rest of a wrapped line."""
        self._is_one_machine, self._origins, self._block = is_one_machine, Origins(), Block("")
        self._counts: dict[Origin, _Counts] = {}
        self._last: dict[Hashable, dict[Origin, _LogPosition]] = {}
        """Each fault's latest message from each origin. The latest of all comes last."""
        self._offsets: dict[Hashable, dict[Origin, int]] = {}
        """Likewise, in the stretch at hand."""

    def begin(self, block: Block) -> None:
        """Goes on to the log's next block."""
        self._block = block
        self._origins.begin(block)

    def _origin(self, offset: int, *, is_fault: bool) -> Origin:
        return _ONE_MACHINE if self._is_one_machine else self._origins.at(offset, is_fault=is_fault)

    def note_restart(self, offset: int, *, is_boot: bool) -> None:
        time, origin = time_of(self._block.dated(offset)), self._origin(offset, is_fault=False)
        self.doubtful_heading = self.doubtful_heading or self._origins.doubtful_heading
        boots, loads, latest = self._counts.get(origin, _Counts())
        if origin in self._counts or len(self._counts) < MAX_MACHINES:
            latest = latest if is_later(latest, time) else time
            self._counts[origin] = _Counts(boots + is_boot, loads + (not is_boot), latest)

    def note_fault(self, key: Hashable, offset: int) -> None:
        offsets, origin = self._offsets.setdefault(key, {}), self._origin(offset, is_fault=True)
        offsets.pop(origin, None)
        offsets[origin] = offset

    def note_recovery(self, key: Hashable, offset: int) -> None:
        """Forgets a fault on the machine that the message at this offset is from."""
        origin = self._origin(offset, is_fault=False)
        for table in (self._last, self._offsets):
            table.get(key, {}).pop(origin, None)

    def forget(self, key: Hashable) -> None:
        for table in (self._last, self._offsets):
            table.pop(key, None)

    def end_stretch(self) -> None:
        """Records after how many restarts each fault of the stretch came."""
        for key, offsets in self._offsets.items():
            positions = self._last.setdefault(key, {})
            for origin, offset in offsets.items():
                # A card that is gone when the driver looks for it is logged before the driver's own start.
                ahead = self._block.text.startswith("NVRM: The NVIDIA GPU", offset)
                boots, loads, _ = self._counts.get(origin, _Counts())
                position = _LogPosition(boots, loads + ahead, self._block.dated(offset))
                if not self.in_earlier_boot:
                    positions.pop(origin, None)
                    positions[origin if len(positions) < MAX_ORIGINS else _FURTHER_MACHINES] = position
                elif not positions:
                    positions[origin] = position._replace(boots=-1)
        self._offsets.clear()

    def latest_prefix(self, key: Hashable) -> str | None:
        """Returns the start of the fault's latest line, which may hold its time, or None if it has none."""
        if offsets := self._offsets.get(key):
            return self._block.dated(next(reversed(offsets.values())))
        return next((position.prefix for position in reversed(self._last.get(key, {}).values())), None)

    def is_older(self, key: Hashable, offset: int) -> bool:
        """Returns whether the message at this offset is older than the fault's latest, as in `journalctl -r`."""
        last = time_of(self.latest_prefix(key) or "")
        return self.in_earlier_boot or is_later(last, time_of(self._block.dated(offset)))

    def have_followed(self, key: Hashable, *, only_boots: bool = False) -> bool:
        """Returns whether every machine that logged the fault has restarted since."""

        def is_followed(origin: Origin, position: _LogPosition) -> bool:
            boots, loads, time = self._counts.get(origin, _Counts())
            has_more = position.boots < boots or (position.loads < loads and not only_boots)
            return has_more and not is_later(time_of(position.prefix), time)  # as from `journalctl -r`

        return all(is_followed(origin, position) for origin, position in self._last[key].items())

    @property
    def label(self) -> str | None:
        """The words around the messages that could name a machine. None if these may be of several machines."""
        origins = {*self._counts, *(origin for positions in self._last.values() for origin in positions)}
        return origins.pop().label if len(origins) == 1 else None
