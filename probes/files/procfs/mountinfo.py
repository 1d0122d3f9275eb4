"""Parses `/proc/PID/mountinfo` for the file systems that a server or a daemon provides."""

import re
from typing import NamedTuple


class RemoteMount(NamedTuple):
    """Describes one NFS, Lustre or FUSE mount."""

    path: str
    system: str
    server: str
    device: int
    """The device number, in the kernel's internal encoding."""


def unescape(path: str) -> str:
    """Undoes the octal escapes in which the kernel writes blanks and backslashes in a path."""
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), path)


_LINE = re.compile(
    r"^\d+ \d+ (\d{1,9}):(\d{1,9}) \S+ (\S+) .* - (nfs4?|lustre|fuse(?:blk|\.\S+)?|virtiofs) (\S+)", re.MULTILINE
)
_SYSTEMS = {"nfs": "NFS", "nfs4": "NFS", "lustre": "Lustre"}


def remote_mounts(text: str) -> list[RemoteMount]:
    return [
        RemoteMount(unescape(path), _SYSTEMS.get(kind, "FUSE"), unescape(source), int(major) << 20 | int(minor))
        for major, minor, path, kind, source in _LINE.findall(text)
    ]
