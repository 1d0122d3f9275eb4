"""Tells systemd that the daemon is ready and alive, and logs verdicts to the journal."""

import os
import socket
import sys
from contextlib import suppress

from stallwatch.schema.verdicts import Verdict
from stallwatch.text import printable

JOURNAL_SOCKET = "/run/systemd/journal/socket"
_ERROR, _WARNING, _NOTICE, _INFO = 3, 4, 5, 6


def _send(address: str, data: bytes) -> bool:
    with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK) as sender:
        sender.sendto(data, "\0" + address[1:] if address.startswith("@") else address)
        return True
    return False


def notify(state: str) -> None:
    if address := os.environ.get("NOTIFY_SOCKET"):
        _send(address, state.encode())


def _stderr_is_journal() -> bool:
    with suppress(OSError):
        stat = os.fstat(2)
        return os.environ.get("JOURNAL_STREAM") == f"{stat.st_dev}:{stat.st_ino}"
    return False


def _priority(verdict: Verdict) -> int:
    if verdict.state == "closed":
        return _INFO
    if not verdict.alarming:
        return _NOTICE
    return _ERROR if verdict.drain else _WARNING


def log_verdict(verdict: Verdict) -> None:
    """Logs a verdict with fields that `journalctl` can match under systemd, and as a plain line elsewhere."""
    state = "silenced" if verdict.silenced and verdict.state == "open" else verdict.state
    message = printable(f"{state} {verdict.kind} {verdict.case} [{verdict.id}]: {verdict.summary}")
    names = ("id", "case", "kind", "owner", "state", "subject", "job", "culprit", "remedy", "namespace", "pod")
    own = {name: getattr(verdict, name) for name in names} | {"lost_share": verdict.lost and verdict.lost.share}
    fields = {"MESSAGE": message, "PRIORITY": _priority(verdict), "SYSLOG_IDENTIFIER": "stallwatch"}
    fields |= {f"STALLWATCH_{name.upper()}": value for name, value in own.items() if value is not None}
    entry = "".join(f"{name}={printable(str(value))}\n" for name, value in fields.items())
    if not (_stderr_is_journal() and _send(JOURNAL_SOCKET, entry.encode())):
        with suppress(OSError):
            print(message, file=sys.stderr, flush=True)
