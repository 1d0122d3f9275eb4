"""Writes output files: one that cannot be written is refused before the work, and none is left half written."""

import errno
import os
import shutil
import stat
import tempfile
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from pathlib import Path

import click

from stallwatch.cli.hangup import scratch_folder
from stallwatch.errors import StallwatchError, reason


def check_writable(path: Path, inputs: Iterable[Path] = ()) -> None:
    """Raises an error if `path` is one of the inputs, or cannot be written.

    It finds that out by opening, since `os.access` ignores capabilities and gives no reason.
    """
    for given in (file for one in inputs for file in (one, one / "stallwatch.db")):
        with suppress(OSError):  # the input's reader reports a missing input
            if given.samefile(path):
                raise click.UsageError(f"the output would replace {given}")
    try:
        mode = _mode(path)
        if mode is None:
            tempfile.TemporaryFile(dir=path.resolve().parent).close()
        elif stat.S_ISDIR(mode):
            raise StallwatchError(f"cannot write {path}: it is a folder")
        elif stat.S_ISREG(mode):  # to open a pipe and close it would end its reader
            os.close(os.open(path, os.O_WRONLY))
    except (FileNotFoundError, NotADirectoryError):
        raise StallwatchError(f"cannot write {path}: there is no folder {path.parent}") from None
    except OSError as error:
        raise StallwatchError(f"cannot write {path}: {reason(error)}") from None


def _mode(path: Path) -> int | None:
    """Returns the file's mode, or None if there is no such file."""
    try:
        return path.stat().st_mode
    except FileNotFoundError:
        return None


def write_file(path: Path, content: str | bytes) -> None:
    data = content.encode(errors="backslashreplace") if isinstance(content, str) else content
    make_file(path, lambda draft: draft.write_bytes(data))


def make_file(path: Path, make: Callable[[Path], object]) -> None:
    """Has `make` write a draft under the name that it is given, and then puts the draft in place.

    A link, a device and a file in a folder that cannot be written are written through, and not replaced.
    """
    try:
        with ExitStack() as stack:
            mode, draft_folder = _mode(path), None
            if not path.is_symlink() and (mode is None or stat.S_ISREG(mode)):
                try:
                    draft_folder = stack.enter_context(scratch_folder(path.parent))
                except OSError as error:
                    # On a full disk, writing through would lose the earlier file.
                    if error.errno not in (errno.EACCES, errno.EPERM, errno.EROFS):
                        raise
            make(draft := (draft_folder or stack.enter_context(scratch_folder())) / "draft")
            if draft_folder:
                draft.replace(path)
                return
            with draft.open("rb") as source, path.open("wb") as out:  # such as /dev/stdout
                shutil.copyfileobj(source, out)
    except OSError as error:
        raise StallwatchError(f"cannot write {path}: {reason(error)}") from None
