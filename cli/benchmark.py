"""Runs a benchmark command for `accept`, and watches the node meanwhile."""

import os
import shutil
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO

from stallwatch.cli.child import Child
from stallwatch.cli.connect import open_daemon
from stallwatch.cli.options import Scope
from stallwatch.cli.stderr import on_terminal, warn
from stallwatch.errors import StallwatchError, reason
from stallwatch.schema.verdicts import Answer


@contextmanager
def _echo_to_stderr(*files: IO[bytes]) -> Iterator[None]:
    """Copies what is appended to the files to standard error while the block runs.

    The command writes to files because a pipe would not end while one of its helper processes lives.
    """
    done, offsets = threading.Event(), [0] * len(files)

    def follow() -> None:
        last = False
        while not last:
            last = done.wait(0.2)
            for index, file in enumerate(files):
                with suppress(OSError):
                    while data := os.pread(file.fileno(), 1 << 16, offsets[index]):
                        offsets[index] += len(data)
                        sys.stderr.buffer.write(data)
                        sys.stderr.flush()

    thread = threading.Thread(target=follow, name="echo", daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def run_benchmark(command: Sequence[str], repeats: int, scope: Scope, folder: Path) -> tuple[list[str], list[Answer]]:
    """Runs the command `repeats` times. Returns the files with each run's output, and each run's answer."""
    child, paths, answers = Child(command), [], []
    if not child.path():
        raise StallwatchError(f"{command[0]}: command not found")
    with ExitStack() as stack:
        stack.callback(child.unblock_signals)
        daemon = stack.enter_context(open_daemon(scope, find_jobs=False))
        daemon.client.status()  # the probes are open once it answers
        for number in range(1, repeats + 1):
            if on_terminal():  # the command's own output follows, so a progress bar cannot be used
                warn(f"run {number} of {repeats}")
            paths.append(str(folder / f"run {number}"))
            with open(paths[-1], "a+b") as out, open(folder / "errors", "w+b") as errors:
                with _echo_to_stderr(out, errors):
                    try:
                        pid = child.start((out, errors))
                    except OSError as error:
                        raise StallwatchError(f"cannot run {command[0]}: {reason(error)}") from None
                    with suppress(StallwatchError):  # it may be over already
                        daemon.client.track(pids=[pid])
                    daemon.client.begin([f"pid:{pid}"])
                    if (status := child.wait()) is None:  # the terminal is gone, and nobody would get the result
                        child.kill_with_descendants()
                if status is None or child.signalled:
                    raise KeyboardInterrupt
                if status:
                    how = f"exit status {status}" if status > 0 else f"signal {-status}"
                    raise StallwatchError(f"{command[0]} ended with {how} in run {number}, so its figures do not count")
                answers.append(daemon.client.end())
                errors.seek(0)
                out.write(b"\n")
                shutil.copyfileobj(errors, out)
    return paths, answers
