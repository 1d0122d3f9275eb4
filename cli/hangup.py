"""Ends a command that has lost its terminal.

SIGHUP cannot be relied on for that: it may be ignored, and the kernel sends it only to the session's leader. So a
thread polls standard output for the hangup. Output that is redirected, as under nohup or systemd, never hangs up.
"""

import os
import select
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NoReturn

STDOUT, STDERR = 1, 2
# A console's hangup does not always wake a poll that waits for nothing else.
POLL_MS = 500
# How long a command may take to clean up, before its process is ended for it.
GRACE_S = 3.0
# Interrupts the main thread. Its default action is to do nothing, and nobody else has a reason to send it.
WAKE_SIGNAL = signal.SIGURG

hung_up = threading.Event()
_lost_reader = threading.Event()
"""Is set if what hung up was a pipe or a socket, and not a terminal."""
_scratch_folders: set[str] = set()


def on_hangup(act: Callable[[], object], *, watch_output: bool = True, signal_pipe: int | None = None) -> None:
    """Calls `act` once, in a thread, when standard output hangs up or when `signal_pipe` brings a SIGHUP."""
    poller = select.poll()
    if watch_output:
        poller.register(STDOUT, 0)
    if signal_pipe is not None:
        poller.register(signal_pipe, select.POLLIN)
    terminals = [descriptor for descriptor in (STDOUT, STDERR) if os.isatty(descriptor)]

    def watch() -> None:
        while not hung_up.is_set():
            for descriptor, events in poller.poll(POLL_MS):
                if descriptor == signal_pipe:
                    if signal.SIGHUP in os.read(descriptor, 256):
                        hung_up.set()
                elif events & select.POLLNVAL:  # closed, or macOS, which cannot poll a terminal
                    poller.unregister(descriptor)
                else:
                    _discard_output(terminals)
                    if STDOUT not in terminals:
                        _lost_reader.set()
                    hung_up.set()
        act()

    # The thread inherits this mask, and so takes no signal that the main thread waits for.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    threading.Thread(target=watch, name="hangup", daemon=True).start()
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _discard_output(descriptors: list[int]) -> None:
    """Points the descriptors at /dev/null, so that a failed write does not break off the clean-up."""
    with suppress(OSError), open(os.devnull, "wb") as null:
        for descriptor in descriptors:
            os.dup2(null.fileno(), descriptor)


def wake_main_thread() -> None:
    signal.pthread_kill(threading.main_thread().ident or 0, WAKE_SIGNAL)


def stop_within_grace(stop: Callable[[], object]) -> NoReturn:
    """Calls `stop`, and ends the process if it is still there after `GRACE_S`.

    The kernel then detaches the BPF programs, and kills the probes' helper processes.
    """
    import shutil

    stop()
    time.sleep(GRACE_S)
    for folder in list(_scratch_folders):
        shutil.rmtree(folder, ignore_errors=True)
    os._exit(128 + signal.SIGHUP)


@contextmanager
def end_with_terminal(*, also_pipe: bool = False) -> Iterator[None]:
    """Raises KeyboardInterrupt in the block on a hangup or a SIGHUP, and dies of SIGHUP once the block has cleaned up.

    With `also_pipe`, a pipe or socket whose reader has gone counts as a hangup too.
    """

    def interrupt(*_: object) -> None:
        if hung_up.is_set():
            raise KeyboardInterrupt

    signal.signal(WAKE_SIGNAL, interrupt)
    read_end, write_end = os.pipe()
    os.set_blocking(write_end, False)
    signal.set_wakeup_fd(write_end)  # it is written even while the main thread is stuck in a library
    if signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:
        signal.signal(signal.SIGHUP, lambda *_: None)
    on_hangup(
        lambda: stop_within_grace(wake_main_thread), watch_output=also_pipe or os.isatty(STDOUT), signal_pipe=read_end
    )
    try:
        yield
    finally:
        exit_if_hung_up()


def exit_if_hung_up() -> None:
    """Exits as a hangup calls for, if there was one. From here on, a hangup raises nothing."""
    signal.signal(WAKE_SIGNAL, signal.SIG_IGN)
    if _lost_reader.is_set():
        raise SystemExit(1)  # as for a write to a broken pipe
    if hung_up.is_set():
        die_of(signal.SIGHUP)


def die_of(number: int) -> NoReturn:
    """Ends this process by a signal, so that its parent sees that signal."""
    with suppress(OSError, ValueError):  # SIGKILL cannot be set, and need not be
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {number})
    os.kill(os.getpid(), number)
    os._exit(128 + number)  # the first process of a container cannot kill itself


@contextmanager
def scratch_folder(inside: Path | None = None) -> Iterator[Path]:
    """Makes a temporary folder that is removed even if the command is stuck when its terminal goes."""
    import tempfile

    with tempfile.TemporaryDirectory(prefix=".stallwatch-" if inside else "stallwatch-", dir=inside) as folder:
        _scratch_folders.add(folder)
        try:
            yield Path(folder)
        finally:
            _scratch_folders.discard(folder)


def spare_process_group() -> None:
    """Keeps the kernel from sending our process group a SIGHUP when we exit.

    It does that to the former foreground group when a session's leader exits after a hangup. Taking another terminal
    makes it forget the group. The new terminal's foreground group gets the signal instead, so that is left empty.
    """
    import fcntl
    import termios

    if os.getsid(0) != os.getpid():
        return
    with suppress(OSError):
        _, terminal = os.openpty()  # both ends stay open until we exit
        fcntl.ioctl(terminal, termios.TIOCSCTTY, 0)
        if (decoy := os.fork()) == 0:
            os._exit(0)
        os.setpgid(decoy, decoy)
        os.tcsetpgrp(terminal, decoy)
        os.waitpid(decoy, 0)
