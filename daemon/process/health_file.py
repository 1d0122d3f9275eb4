"""Writes one line on the node's health to a file, for a checker in a container that has only a shell."""

import os
import time
from contextlib import suppress
from pathlib import Path

from stallwatch.errors import StallwatchError, reason
from stallwatch.schema.verdicts import Answer, brief

EVERY_S = 5.0


class HealthFile:
    """Keeps a file that holds the exit status of `check`, the Unix time, and what `check --brief` prints."""

    def __init__(self, path: Path) -> None:
        self._path, self._draft, self._due = path, path.with_name(f".{path.name}.new"), 0.0
        if os.path.lexists(path) and not (path.is_file() and path.stat().st_size < 4096):
            raise StallwatchError(f"{path} exists and is no health file")
        try:
            self._draft.touch()
            self._draft.unlink()
        except OSError as error:
            raise StallwatchError(f"cannot write {path}: {reason(error)}") from None

    @property
    def due(self) -> bool:
        return time.monotonic() >= self._due

    def write(self, answer: Answer) -> None:
        self._due = time.monotonic() + EVERY_S
        with suppress(OSError):  # its reader notices a failure by the stale time in it
            self._draft.write_text(f"{answer.exit_status()} {time.time():.0f} {brief(answer)}\n", errors="replace")
            self._draft.chmod(0o644)
            self._draft.replace(self._path)
