"""Where `top` gets its answers: a daemon, which may come and go, or a recording."""

import threading
from collections.abc import Callable
from pathlib import Path
from typing import Protocol

from stallwatch.cli.connect import Daemon
from stallwatch.cli.top.cursor import HistoryCursor, Position
from stallwatch.client import Client
from stallwatch.errors import DaemonUnreachable, StallwatchError
from stallwatch.schema.verdicts import Answer
from stallwatch.util.profiles import Folded

RECONNECT_S = 1.0


class Feed(Protocol):
    origin: str
    travel: HistoryCursor
    start: Position | None
    """Where a recording opens. A daemon has the present instead."""

    def run(self, show: Callable[[Answer], None], lose: Callable[[str], None]) -> None:
        """Blocks for as long as there may be more answers."""

    def flame(self) -> Folded: ...

    def close(self) -> None: ...


class LiveFeed:
    def __init__(self, daemon: Daemon, jobs: tuple[str, ...]) -> None:
        self.origin = f"daemon at {daemon.socket}" if daemon.socket else "embedded daemon (no service found)"
        self.travel = HistoryCursor(self._store, jobs)
        self.start: Position | None = None
        self._daemon, self._client = daemon, daemon.client
        self._closed = threading.Event()
        self._path: Path | None = None

    def _store(self) -> Path:
        """Its history can still be read when the daemon has gone."""
        try:
            with Client(self._daemon.socket) if self._daemon.socket else self._daemon.connect() as client:
                self._path = Path(client.flush()[0])
        except DaemonUnreachable:
            if not self._path:
                raise
        return self._path

    def run(self, show: Callable[[Answer], None], lose: Callable[[str], None]) -> None:
        connected = True
        while True:
            try:
                if not connected:
                    self._client = self._daemon.connect()
                with self._client:
                    for answer in self._client.follow():
                        show(answer)
            except StallwatchError as error:
                connected = False
                if self._closed.is_set():
                    return
                lose(str(error))
                if self._closed.wait(RECONNECT_S):
                    return

    def flame(self) -> Folded:
        with self._daemon.connect() as client:
            return client.flame()

    def close(self) -> None:
        self._closed.set()
        self._client.close()


class RecordedFeed:
    def __init__(self, path: Path, jobs: tuple[str, ...], origin: str | None = None) -> None:
        self.origin = origin or f"recording {path.name}"
        self.travel = HistoryCursor(lambda: path, jobs)
        self.start: Position | None = self.travel.to_worst()

    def run(self, show: Callable[[Answer], None], lose: Callable[[str], None]) -> None:
        pass

    def flame(self) -> Folded:
        return {}

    def close(self) -> None:
        pass
