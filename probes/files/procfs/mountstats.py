"""Parses the totals of NFS mounts in `/proc/PID/mountstats`, and of Lustre clients in `llite/*/stats`."""

import re
from typing import NamedTuple

from stallwatch.probes.files.procfs.mountinfo import unescape


class MountTotals(NamedTuple):
    """Holds one mount's counters. One that the client does not keep is None."""

    requests: int
    latency_us: int | None
    write_latency_us: int
    read_bytes: int
    retransmits: int | None


_NFS = re.compile(r"device (\S+) mounted on (\S+) with fstype nfs4?\b")
_OPERATION = re.compile(r"^[ \t]*([A-Z_]+): ((?:\d{1,20} +){7}\d{1,20})\b", re.MULTILINE)
_BYTES = re.compile(r"^[ \t]*bytes:\s+(?:\d+ +){4}(\d{1,20})\b", re.MULTILINE)
# These operations keep a session alive, and no process waits for them.
_KEEPALIVES = ("NULL", "RENEW", "SEQUENCE")
# How long files lay closed before their next open, and how often they were open: neither is a call.
_NO_CALLS = ("openclosetime", "opencount")
_LUSTRE = re.compile(r"^[ \t]*(\w+)[ \t]+(\d{1,20}) samples \[(\w+)\](?: +\d+ +\d+ +(\d{1,20}))?", re.MULTILINE)


def parse_mountstats(text: str) -> dict[tuple[str, str], MountTotals]:
    """Returns the totals of each NFS mount, by mount point and export."""
    mounts = {}
    for block in re.split(r"^[ \t]*(?=device )", text, flags=re.MULTILINE):
        head = _NFS.match(block)
        rows = {name: list(map(int, row.split())) for name, row in _OPERATION.findall(block) if name not in _KEEPALIVES}
        if head and rows:
            read = _BYTES.search(block)
            mounts[unescape(head[2]), unescape(head[1])] = MountTotals(
                requests=sum(row[0] for row in rows.values()),
                latency_us=1000 * sum(row[7] for row in rows.values()),
                write_latency_us=1000 * sum(row[7] for name, row in rows.items() if name in ("WRITE", "COMMIT")),
                read_bytes=int(read[1]) if read else 0,
                retransmits=sum(max(0, row[1] - row[0]) for row in rows.values()),
            )
    return mounts


def parse_llite(text: str) -> MountTotals | None:
    """Returns a Lustre client's totals, or None for other text. Older clients count calls, but do not time them."""
    found = (row for row in _LUSTRE.findall(text) if row[0] not in _NO_CALLS)
    rows = {name: (int(count), unit, int(total or 0)) for name, count, unit, total in found}
    if not rows and "snapshot_time" not in text:
        return None
    timed = {name: row for name, row in rows.items() if row[1].startswith("usec")}
    counted = timed or {name: row for name, row in rows.items() if not name.startswith("osc_")}
    return MountTotals(
        requests=sum(row[0] for row in counted.values()),
        latency_us=sum(row[2] for row in timed.values()) if timed or not rows else None,
        write_latency_us=sum(row[2] for name, row in timed.items() if name in ("write", "fsync", "page_mkwrite")),
        read_bytes=rows.get("read_bytes", (0, "", 0))[2],
        retransmits=None,
    )
