"""Keeps what an operator has asked of the daemon, its silences and its pause, in a small file beside the store.

The store has the silences too, for replays. This copy is the one that no damage to the store can take.
"""

import logging
import os
from pathlib import Path
from typing import NamedTuple

import msgspec

from stallwatch.errors import reason
from stallwatch.schema.verdicts import Silence

log = logging.getLogger("stallwatch")


class SilenceRow(NamedTuple):
    """Holds a silence and the Unix times between which it applies. One that was removed `ends` before its `until`."""

    silence: Silence
    added: float
    ends: float


class Pause(msgspec.Struct, frozen=True, kw_only=True):
    """Holds the latest pause of the GPU probe, even if it is over."""

    boot: str | None
    until_clock: float
    until_time: float
    duration_s: float

    def end_on_clock(self, boot: str | None, now_clock: float, now_time: float) -> float:
        """Returns when it ends or ended on the monotonic clock of this boot, or 0 if it was over before that."""
        if boot and boot == self.boot:
            return self.until_clock
        left_s = min(self.duration_s, self.until_time - now_time)
        return now_clock + left_s if left_s > 0 else 0.0


class Controls(msgspec.Struct, frozen=True):
    """Holds the content of the controls file."""

    silences: tuple[SilenceRow, ...] = ()
    pause: Pause | None = None


def _beside(store: Path) -> Path:
    return store.with_name(f"{store.name}.controls")


def read_controls(store: Path) -> Controls:
    """Reads the controls file beside a store. One that is missing or unreadable counts as empty."""
    try:
        return msgspec.json.decode(_beside(store).read_bytes(), type=Controls)
    except FileNotFoundError:
        return Controls()
    except (OSError, UnicodeError, msgspec.DecodeError) as error:
        log.warning("cannot read %s, so a pause from before this start has ended: %s", _beside(store), reason(error))
        return Controls()


def write_controls(store: Path, controls: Controls) -> None:
    """Replaces the file in one step, so that a crash leaves the old one or the new."""
    path = _beside(store)
    if controls == Controls():
        path.unlink(missing_ok=True)
        return
    draft = path.with_name(f"{path.name}.new")
    with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o640), "wb") as file:
        file.write(msgspec.json.encode(controls))
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)
