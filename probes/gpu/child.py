"""The process that holds NVML and HLML, whose calls can hang for good. It imports little, to stay small.

For each line that it reads, it writes a line of JSON with `gpus` or `error`. While that is slow, it writes
`waiting`, with the card in `at` and whether that may have to start.
"""

import ctypes
import json
import os
import select
import sys
import threading
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from stallwatch.probes.gpu import hlml, nvml
else:  # its neighbours, without the rest of the package
    sys.path.append(os.path.dirname(__file__))
    import hlml
    import nvml

_SET_NAME = 15
SLOW_S = 0.2


class Reader:
    def __init__(self, channel: int) -> None:
        self.requests, self._channel, self._writing = threading.Semaphore(0), channel, threading.Lock()
        self.busy = False
        self._at: tuple[str | None, bool] | None = None
        self._told: tuple[str | None, bool] | None = None

    def serve(self, make: str) -> None:
        try:
            library = nvml.Nvml() if make == "nvidia" else hlml.Hlml()
            while self.requests.acquire():
                gpus = library.read(self._turn_to)
                self.busy, self._told = False, None
                self._at = self._at and (self._at[0], False)
                self._say(gpus=gpus, driver=library.driver, unlisted=library.unlisted)
        except Exception as error:  # neither library's errors can be named before it is imported
            code = getattr(error, "value", None)
            self._say(error=str(error) or type(error).__name__, code=code if isinstance(code, int) else None)
        os._exit(1)

    def tell_progress(self) -> None:
        if self.busy and (at := self._at) and at != self._told:
            self._told = at
            self._say(waiting=True, at=at[0], starting=at[1])

    def _turn_to(self, address: str | None, starting: bool) -> None:
        self._at = address, starting

    def _say(self, **message: Any) -> None:
        with self._writing:
            os.write(self._channel, json.dumps(message).encode() + b"\n")


def main() -> None:
    ctypes.CDLL(None).prctl(_SET_NAME, b"stallwatch", 0, 0, 0)
    reader = Reader(os.dup(1))
    os.dup2(2, 1)  # whatever a library prints
    threading.Thread(target=reader.serve, args=(sys.argv[1],), daemon=True).start()
    while True:  # this thread stays free, to tell where the other is stuck
        if not select.select([0], [], [], SLOW_S if reader.busy else None)[0]:
            reader.tell_progress()
        elif os.read(0, 1):
            reader.busy = True
            reader.requests.release()
        else:
            os._exit(0)


if __name__ == "__main__":
    main()
