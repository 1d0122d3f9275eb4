"""Runs as the child process that calls a vendor's library, since such a call can hang for good.

Its argument is the library module, such as `nvidia/nvml`. To stay small, it imports that by its path and without the
package. So a library module can import only its own neighbours, and nothing from `stallwatch`.

For each line that it reads, it writes a line of JSON with `gpus` or `error`. While a reading is slow, it writes
`waiting`, with the card in `at`, and in `starting` whether that card may still have to be initialised.
"""

import ctypes
import importlib
import json
import os
import select
import sys
import threading
from typing import Any

_PR_SET_NAME = 15
SLOW_S = 0.2


class Server:
    """Answers each request with a reading, and knows at which card the reading is."""

    def __init__(self, channel: int) -> None:
        self.requests, self._channel, self._write_lock = threading.Semaphore(0), channel, threading.Lock()
        self.busy = False
        self._progress: tuple[str | None, bool] | None = None
        self._reported: tuple[str | None, bool] | None = None

    def serve(self, library_module: str) -> None:
        folder, name = os.path.split(library_module)
        sys.path.insert(0, os.path.join(os.path.dirname(__file__), folder))
        try:
            reader = importlib.import_module(name).Reader()
            while self.requests.acquire():
                gpus = reader.read(self._set_progress)
                self.busy, self._reported = False, None
                self._progress = self._progress and (self._progress[0], False)
                self._send(gpus=gpus, driver=reader.driver, unlisted=reader.unlisted)
        except Exception as error:  # each library has exception types of its own
            code = getattr(error, "value", None)
            self._send(error=str(error) or type(error).__name__, code=code if isinstance(code, int) else None)
        os._exit(1)

    def report_progress(self) -> None:
        if self.busy and (progress := self._progress) and progress != self._reported:
            self._reported = progress
            self._send(waiting=True, at=progress[0], starting=progress[1])

    def _set_progress(self, address: str | None, starting: bool) -> None:
        self._progress = address, starting

    def _send(self, **message: Any) -> None:
        with self._write_lock:
            os.write(self._channel, json.dumps(message).encode() + b"\n")


def main() -> None:
    ctypes.CDLL(None).prctl(_PR_SET_NAME, b"stallwatch", 0, 0, 0)
    server = Server(os.dup(1))
    os.dup2(2, 1)  # what a library prints must not get into the replies
    threading.Thread(target=server.serve, args=(sys.argv[1],), daemon=True).start()
    while True:  # this thread stays free, to report where the other is stuck
        if not select.select([0], [], [], SLOW_S if server.busy else None)[0]:
            server.report_progress()
        elif os.read(0, 1):
            server.busy = True
            server.requests.release()
        else:
            os._exit(0)


if __name__ == "__main__":
    main()
