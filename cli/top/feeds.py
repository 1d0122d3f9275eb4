"""Supplies `top` with answers, from a daemon that may come and go, or from a recording."""

import threading
from collections.abc import Callable
from pathlib import Path

from stallwatch.cli.connect import Daemon
from stallwatch.cli.top.cursor import HistoryCursor, Position
from stallwatch.client import Client
from stallwatch.errors import DaemonUnreachable, StallwatchError
from stallwatch.schema.verdicts import Answer
from stallwatch.util.profiles import Folded

RECONNECT_S = 1.0


class Feed:
    """Gives `top` a cursor into the history. A feed that has a present also gives its answers and stacks."""

    origin: str
    cursor: HistoryCursor
    start: Position | None = None
    """The position at which a recording opens. It is None for a daemon, which opens at the present."""

    def run(self, on_answer: Callable[[Answer], None], on_error: Callable[[str], None]) -> None:
        """Calls `on_answer` for each answer and `on_error` for each lost connection, for as long as more may come."""

    def flame(self) -> Folded:
        return {}

    def close(self) -> None:
        """Makes `run` return."""


class LiveFeed(Feed):
    """Follows a daemon, and reconnects whenever it goes away."""

    def __init__(self, daemon: Daemon, jobs: tuple[str, ...]) -> None:
        self.origin = f"daemon at {daemon.socket}" if daemon.socket else "embedded daemon (no service found)"
        self.cursor = HistoryCursor(self._locate_store, jobs)
        self._daemon, self._client = daemon, daemon.client
        self._closed = threading.Event()
        self._path: Path | None = None

    def _locate_store(self) -> Path:
        """Flushes the daemon's store and returns its path. Once known, it is still read after the daemon has gone."""
        try:
            with Client(self._daemon.socket) if self._daemon.socket else self._daemon.connect() as client:
                self._path = Path(client.flush()[0])
        except DaemonUnreachable:
            if not self._path:
                raise
        return self._path

    def run(self, on_answer: Callable[[Answer], None], on_error: Callable[[str], None]) -> None:
        connected = True
        while True:
            try:
                if not connected:
                    self._client = self._daemon.connect()
                with self._client:
                    for answer in self._client.follow():
                        on_answer(answer)
            except StallwatchError as error:
                connected = False
                if self._closed.is_set():
                    return
                on_error(str(error))
                if self._closed.wait(RECONNECT_S):
                    return

    def flame(self) -> Folded:
        with self._daemon.connect() as client:
            return client.flame()

    def close(self) -> None:
        self._closed.set()
        self._client.close()


class RecordedFeed(Feed):
    """Opens a recording at its costliest verdict. It has no present, so all answers come through the cursor."""

    def __init__(self, path: Path, jobs: tuple[str, ...], origin: str | None = None) -> None:
        self.origin = origin or f"recording {path.name}"
        self.cursor = HistoryCursor(lambda: path, jobs)
        self.start = self.cursor.to_worst()
