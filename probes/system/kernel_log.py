"""Reads `/dev/kmsg` from its oldest record on, and gives `KernelLog` samples."""

import os
import time

from stallwatch.errors import reason
from stallwatch.probes.files.reader import Block
from stallwatch.probes.files.system.kernel_messages import KernelMessages
from stallwatch.probes.probe import AS_ROOT, ChangeFilter, Context, Probe, Unavailable
from stallwatch.samples.devices import KernelLog

KMSG = "/dev/kmsg"
RECORD_BYTES = 8192
# One tick reads at most this many records, and the start more. The rest wait for the next tick.
MAX_RECORDS, MAX_FIRST_RECORDS = 2000, 200_000


class KernelLogProbe(Probe):
    """Reports the kernel's messages about faults and the PCI bus, whenever they change."""

    name = "kernel-log"
    yields = KernelLog
    loader = "kmsg"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        if not self.host.live:
            raise Unavailable("a copied tree has no kernel messages", "give `stallwatch analyze` the output of `dmesg`")
        try:
            self._fd = os.open(KMSG, os.O_RDONLY | os.O_NONBLOCK | os.O_CLOEXEC)
        except OSError as error:
            raise Unavailable(f"cannot read {KMSG}: {reason(error)}", AS_ROOT) from None
        self._messages = KernelMessages("dmesg", numbered=False, uptime_s=time.monotonic())
        self._changes = ChangeFilter(self.host)
        self._read_records(MAX_FIRST_RECORDS)

    def read(self, span_s: float | None) -> KernelLog | None:
        self._read_records(MAX_RECORDS)
        return self._messages.sample(time.monotonic()) if self._changes.changed(self._messages.changes) else None

    def close(self) -> None:
        os.close(self._fd)

    def _read_records(self, max_records: int) -> None:
        records = []
        for _ in range(max_records):
            try:
                record = os.read(self._fd, RECORD_BYTES)
            except BrokenPipeError:  # the kernel has overwritten records that we had not read
                self.dropped += 1
                continue
            except BlockingIOError:
                break
            if not record:
                break
            records.append(record)
        if records:
            self._messages.feed(Block(b"".join(records).decode(errors="replace").replace("\\x0a", "\n")))
