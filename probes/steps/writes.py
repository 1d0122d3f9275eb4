"""Reads how much a rank writes from `/proc/PID/io`, and where to from `/proc/PID/fd`."""

import os
import threading
import time

from stallwatch.probes.probe import Context
from stallwatch.probes.process_io import ProcessIo
from stallwatch.probes.processes.table import is_dumping_core
from stallwatch.samples import DATA_WORKER, Rank

# A checkpoint may be over between two ticks. Once they recur, the open files are polled until one has been seen.
POLL_S, MAX_POLLING_S = 0.05, 120.0
MAX_DESCRIPTORS = 4096
WRITING_BYTES = 64 << 10
_NO_FILES = ("/dev/", "/proc/", "/sys/", "/memfd:")
_COMPILER_CACHES = ("/torchinductor_", "/.triton/", "/torch_extensions/", "/torch_compile_cache/", "/ComputeCache/")


class WriteWatcher:
    """Counts the bytes that one rank writes to files, and finds the folder that takes its checkpoints."""

    def __init__(self, context: Context, pid: int) -> None:
        self._host, self._io, self._pid = context.host, context.shared(ProcessIo), pid
        self._counters = self._io.of(pid)
        self._always_open: set[str] | None = None
        """The files that it had open for writing in an ordinary step, such as its logs."""
        self._polling: threading.Thread | None = None
        self._closed = False
        self.folder: str | None = None

    def read(self, rank: Rank, *, made_steps: bool) -> int:
        """Returns the bytes that the rank's process, and the helpers that it waited for, wrote since the last call."""
        before, self._counters = self._counters, self._io.of(self._pid)
        own_bytes, any_bytes = (self._counters.get(key, 0) - before.get(key, 0) for key in ("write_bytes", "wchar"))
        if self._always_open is None and made_steps and any_bytes < WRITING_BYTES:
            self._always_open = self._open_for_writing()
        elif self._always_open is not None and not made_steps and any_bytes >= WRITING_BYTES:
            self._look()
        helpers = {one.thread.pid: one.thread for one in rank.loaders if one.thread.pid != self._pid}
        written = {pid: one.written_bytes or 0 for pid, one in helpers.items() if one.name != DATA_WORKER}
        written[self._pid] = max(0, own_bytes)
        return sum(count for pid, count in written.items() if not self._is_core_dump(pid, count))

    def _is_core_dump(self, pid: int, written_bytes: int) -> bool:
        return written_bytes >= WRITING_BYTES and is_dumping_core(self._host.text(f"/proc/{pid}/status"))

    def find_folder(self) -> None:
        """Starts to poll for the folder, once, unless it is known."""
        if self.folder is None and self._polling is None:
            self._polling = threading.Thread(target=self._poll, name="checkpoints", daemon=True)
            self._polling.start()

    def close(self) -> None:
        self._closed = True

    def _poll(self) -> None:
        give_up_at, before = time.monotonic() + MAX_POLLING_S, None
        while self.folder is None and not self._closed and time.monotonic() < give_up_at:
            time.sleep(POLL_S)
            written = self._host.table(f"/proc/{self._pid}/io").get("wchar", 0)
            if self._always_open is None:
                self._always_open = self._open_for_writing() & self._open_after(POLL_S * 20)
            elif before is not None and written - before >= WRITING_BYTES:
                self._look()
            before = written

    def _open_after(self, seconds: float) -> set[str]:
        time.sleep(seconds)
        return self._open_for_writing()

    def _look(self) -> None:
        opened = self._open_for_writing() - (self._always_open or set())
        if paths := [path for path in opened if not any(cache in path for cache in _COMPILER_CACHES)]:
            self.folder = os.path.dirname(min(paths))

    def _open_for_writing(self) -> set[str]:
        """Returns the paths of the files that it has open for writing. Neither call here touches their file system."""
        paths = set()
        for number in self._host.numbered(f"/proc/{self._pid}/fd")[3:MAX_DESCRIPTORS]:
            link = f"/proc/{self._pid}/fd/{number}"
            path = self._host.link(link) or ""
            if path.startswith("/") and not path.endswith(" (deleted)") and _is_file(path) and _is_writable(link):
                paths.add(os.fsencode(path).decode(errors="backslashreplace"))
        return paths


def _is_file(path: str) -> bool:
    return not path.startswith(_NO_FILES) or path.startswith("/dev/shm/")


def _is_writable(link: str) -> bool:
    """Tells whether a descriptor is open for writing, which its link's own mode shows."""
    try:
        return bool(os.lstat(link).st_mode & 0o200)
    except OSError:
        return False
