"""Where `top` gets its answers: a daemon, which may come and go, or a recording."""

import threading
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Protocol

from stallwatch.cli.connect import Daemon
from stallwatch.errors import StallwatchError
from stallwatch.profiles import Folded
from stallwatch.verdicts import Answer

RECONNECT_S = 1.0
HISTORY = 60


class Feed(Protocol):
    origin: str

    def run(self, show: Callable[[Answer], None], lose: Callable[[str], None]) -> None:
        """Blocks for as long as there may be more answers."""

    def flame(self) -> Folded: ...

    def close(self) -> None: ...


class LiveFeed:
    def __init__(self, daemon: Daemon) -> None:
        self.origin = f"daemon at {daemon.socket}" if daemon.socket else "embedded daemon (no service found)"
        self._daemon, self._client = daemon, daemon.client
        self._closed = threading.Event()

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
    def __init__(self, path: Path, jobs: tuple[str, ...]) -> None:
        from stallwatch.daemon import replay

        self.origin = f"recording {path.name}"
        self._path, self._jobs = path, jobs
        self._answers: deque[Answer] = deque(maxlen=HISTORY)
        self._answers.append(replay.analyze(path, jobs, self._answers.append))

    def run(self, show: Callable[[Answer], None], lose: Callable[[str], None]) -> None:
        for answer in self._answers:
            show(answer)

    def flame(self) -> Folded:
        from stallwatch.daemon import replay

        return replay.flame(self._path, self._jobs)

    def close(self) -> None:
        pass
