"""Gives the public figures of a server's start."""

from stallwatch.analyzers.window import Window
from stallwatch.samples.requests import JobStart, Starts
from stallwatch.schema.requests import StartSignal
from stallwatch.text import some_of


def _read_from(start: JobStart) -> str | None:
    if start.source == "disk":
        return some_of(start.disks) or "a disk"
    if start.source == "page cache":
        return "the page cache"
    return start.source and f"{start.source} {start.mount or ''}".strip()


def start_signal(window: Window, job: str) -> StartSignal | None:
    """Returns how a server started, or None if the job is no server or its start was not seen."""
    sample = window.latest(Starts)
    start = next((one for one in sample.jobs if one.id == job), None) if sample else None
    if start is None:
        return None
    return StartSignal(
        seconds=start.seconds,
        read_bytes=start.read_bytes,
        read_from=_read_from(start),
        read_s=start.read_s,
        bytes_per_s=start.bytes_per_s,
        waited_s=start.waited_s,
        unwatched_s=start.unwatched_s,
        throttled=start.throttled,
    )
