"""Locks the socket and the state folder, so that only one daemon uses each."""

import errno
import fcntl
import grp
import os
import socket
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from stallwatch.errors import StallwatchError, reason

GROUP = "stallwatch"


def _open_lock(lock: Path) -> int:
    """Opens the lock file, also on a disk that has turned read-only, since the daemon is most needed then.

    If such a disk has no lock file, its folder is opened instead.
    """
    try:
        return os.open(lock, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
    except OSError as error:
        if error.errno != errno.EROFS:
            raise
        return os.open(lock if lock.exists() else lock.parent, os.O_RDONLY)


@contextmanager
def _locked(lock: Path, what: Path, flag: str, folder_mode: int) -> Iterator[None]:
    try:
        lock.parent.mkdir(folder_mode, parents=True, exist_ok=True)
        fd = _open_lock(lock)
    except OSError as error:
        raise StallwatchError(f"cannot use {what}: {reason(error)}; choose another with {flag}") from None
    try:
        try:
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            holder = os.read(fd, 16).decode(errors="replace").strip() if lock.exists() else ""
            raise StallwatchError(f"another daemon (PID {holder or 'unknown'}) already uses {what}") from None
        with suppress(OSError):
            os.ftruncate(fd, 0)
            os.write(fd, f"{os.getpid()}\n".encode())
        yield
    finally:
        os.close(fd)


@contextmanager
def lock_state_dir(folder: Path) -> Iterator[None]:
    is_new = not os.path.exists(folder)
    with _locked(folder / "lock", folder, "--state-dir", 0o750):
        with suppress(KeyError, OSError):
            if is_new:  # whoever may use the socket may read the history
                os.chown(folder, -1, grp.getgrnam(GROUP).gr_gid)
                folder.chmod(0o2750)
        yield


@contextmanager
def lock_socket(path: Path) -> Iterator[socket.socket]:
    """Listens on `path`, in place of a socket that a dead daemon left there."""
    with _locked(Path(f"{path}.lock"), path, "--socket", 0o755), socket.socket(socket.AF_UNIX) as listener:
        try:
            _remove_stale(path)
            os.fchmod(listener.fileno(), 0o600)  # the file takes this mode, until it has its group
            listener.bind(str(path))
            with suppress(KeyError, PermissionError):
                os.chown(path, -1, grp.getgrnam(GROUP).gr_gid)
            path.chmod(0o660)
            listener.listen(128)
        except OSError as error:
            raise StallwatchError(f"cannot listen on {path}: {reason(error)}") from None
        try:
            yield listener
        finally:
            path.unlink(missing_ok=True)


def _remove_stale(path: Path) -> None:
    with suppress(FileNotFoundError):
        if not stat.S_ISSOCK(path.lstat().st_mode):
            raise StallwatchError(f"{path} exists and is not a socket")
        with (
            socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK) as caller,
            suppress(ConnectionRefusedError),
        ):
            caller.connect(str(path))
            raise StallwatchError(f"another program already listens on {path}")
        path.unlink()
