"""The frames of a profile that a verdict is about."""

from collections.abc import Iterable

from stallwatch.analyzers.cases.kernel_hotspot import PATHS
from stallwatch.analyzers.queries import stacks
from stallwatch.analyzers.queries.python import name_of
from stallwatch.schema.verdicts import Verdict
from stallwatch.text import printable
from stallwatch.util.profiles import COLLECTING

_DISK_WAITS = ("io_schedule", "blk_io_schedule", "submit_bio_wait", "read_events", "balance_dirty_pages")
_ON_CPU = {
    "iommu-contention": stacks.IOMMU_INVALIDATION,
    "irq-saturation": stacks.INTERRUPT,
    "numa-balancing": stacks.BALANCING,
    "memory-pressure": (*stacks.RECLAIM, *stacks.COMPACTION),
    "python-gc": (COLLECTING,),
}
_OFF_CPU = {
    **dict.fromkeys(("storage-latency", "storage-contention", "io-throttle", "raid-rebuild"), _DISK_WAITS),
    "memory-pressure": (*stacks.RECLAIM, "folio_wait_bit", "reclaim_throttle"),
    "remote-storage": (
        "nfs_",
        "rpc_wait",
        "fuse_",
        "request_wait_answer",
        "ptlrpc_",
        "cl_sync_io_wait",
        "sk_wait_data",
    ),
}
_BLAMES_A_PROCESS = ("cpu-contention", "storage-contention", "raid-rebuild")
_BLAMES_A_FUNCTION = ("input-bound", "kernel-hotspot", "iommu-contention")


def _matches(verdict: Verdict, frame: str, is_process: bool, off_cpu: bool) -> bool:
    if is_process:
        return (
            not off_cpu
            and verdict.case in _BLAMES_A_PROCESS
            and frame == printable(verdict.culprit or "").replace(";", ":")
        )
    if off_cpu:
        return bool(verdict.lost) and frame.startswith(_OFF_CPU.get(verdict.case, ()))
    prefixes = PATHS.get(verdict.subject, ()) if verdict.case == "kernel-hotspot" else _ON_CPU.get(verdict.case, ())
    named = verdict.case in _BLAMES_A_FUNCTION and verdict.culprit in (frame, name_of(frame))
    return named or frame.startswith(prefixes)


def blamed_by(verdicts: Iterable[Verdict], frame: str, *, is_process: bool, off_cpu: bool) -> str | None:
    """The case. Some have no frames, such as a quota."""
    return next((v.case for v in verdicts if v.kind != "note" and _matches(v, frame, is_process, off_cpu)), None)
