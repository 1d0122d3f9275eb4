"""Shows a progress bar on standard error while a command works, if that is a terminal.

The daemon must not import this module, since it leads to rich. Rich itself is imported only when a bar is due.
"""

import os
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import cache
from typing import TYPE_CHECKING

from stallwatch.cli.stderr import on_terminal
from stallwatch.text import size

if TYPE_CHECKING:
    from rich.progress import Progress

QUIET_S = 0.5
REDRAW_S = 0.2
READING_HISTORY = "Reading the history,"
# Until a pipe has brought this much, the program before it may be asking for a password on the same terminal.
QUIET_PIPE_BYTES = 16 << 20

Meter = Callable[[float], tuple[float | None, str] | None]
"""Takes the seconds that have passed.

Returns the share that is done (None if unknown) and the text that follows the label, or None to show no bar yet.
"""


def _in_foreground() -> bool:
    try:
        return os.tcgetpgrp(sys.stderr.fileno()) == os.getpgrp()
    except OSError:  # a terminal, but not the one that controls us
        return True


def _make_bar() -> "Progress":
    """Returns a bar with one task. While it is shown, rich prints what is written to `sys.stderr` above it."""
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn

    console = Console(file=sys.stderr, soft_wrap=True)  # so that a long warning stays one line
    columns = BarColumn(20), TextColumn("{task.description}", markup=False)
    bar = Progress(*columns, console=console, transient=True, auto_refresh=False, redirect_stdout=False)
    bar.add_task("")
    return bar


@contextmanager
def progress(label: str, meter: Meter = lambda elapsed_s: (None, f"{elapsed_s:.0f} s")) -> Iterator[None]:
    """Shows a bar once the block has run for half a second, and erases it when the block ends."""
    done, lock, cleanup, began = threading.Event(), threading.Lock(), ExitStack(), time.monotonic()

    def draw(bar: "Progress", share: float | None, text: str) -> None:
        task = bar.tasks[0]
        task.description, task.completed, task.total = f"{label} {text}", share or 0, None if share is None else 1
        if not bar.live.is_started:
            cleanup.enter_context(bar)
            bar.console.show_cursor()  # rich hides it, and Ctrl-Z or a kill would leave it hidden
        bar.refresh()

    def keep_drawing() -> None:
        bar = None
        while not done.wait(REDRAW_S if bar else QUIET_S):
            bar = bar or _make_bar()
            state = meter(time.monotonic() - began)
            with lock, suppress(OSError):
                # With TERM=dumb the console is not interactive.
                if state and not done.is_set() and bar.console.is_interactive and _in_foreground():
                    draw(bar, *state)

    if on_terminal():
        threading.Thread(target=keep_drawing, name="progress", daemon=True).start()
    try:
        yield
    finally:
        with lock, suppress(OSError):  # the thread is not joined, since a meter may hang on a dead mount
            done.set()
            cleanup.close()


def watching(seconds: float) -> AbstractContextManager[None]:
    """Shows the progress of watching the node for this long. With 0 s, the daemon answers as soon as it can."""
    if not seconds:
        return progress("Waiting for the daemon,")
    return progress("Watching", lambda elapsed: (elapsed / seconds, f"{min(elapsed, seconds):.0f} of {seconds:g} s"))


def _bytes_read() -> int | None:
    """Returns the bytes that Linux has counted this process as reading, so that no file reader has to report them."""
    with suppress(OSError), open("/proc/self/io", "rb") as file:
        return int(file.readline().split()[1])
    return None


def _total_bytes(paths: Sequence[str]) -> int | None:
    """Returns the size of the files and folders, or None if one of them is a pipe."""
    for path in paths:
        if path == "-" or (os.path.exists(path) and not (os.path.isfile(path) or os.path.isdir(path))):
            return None
    inside = (os.path.join(folder, name) for path in paths for folder, _, names in os.walk(path) for name in names)
    with suppress(OSError):
        return sum(map(os.path.getsize, filter(os.path.isfile, (*paths, *inside))))
    return 0


def bytes_meter(paths: Sequence[str]) -> Meter:
    """Returns a meter that compares the bytes read from now on with the size of these paths."""
    before, total_bytes = _bytes_read(), cache(lambda: _total_bytes(paths))

    def meter(elapsed_s: float) -> tuple[float | None, str] | None:
        total, now = total_bytes(), _bytes_read()
        read = 0 if now is None or before is None else now - before
        if total is None:
            return (None, f"{size(read)}, {elapsed_s:.0f} s") if read > QUIET_PIPE_BYTES else None
        if 0 < read < total:
            return read / total, f"{size(read)} of {size(total)}, {elapsed_s:.0f} s"
        return None, f"and judging, {elapsed_s:.0f} s"

    return meter


def reading(*paths: str | os.PathLike[str], what: str = "") -> AbstractContextManager[None]:
    """Shows the progress of reading these files and folders. `what` names them, if the command reads others too."""
    return progress(f"{what}: reading" if what else "Reading", bytes_meter([os.fspath(path) for path in paths]))
