"""Tells what a thread waited for, from its own kernel stack and from that of whoever woke it."""

import re
from typing import Literal, NamedTuple

from stallwatch.probes.bpf.stack_maps import Frames
from stallwatch.probes.symbols.kallsyms import UNKNOWN
from stallwatch.util.caches import stack_cache

Reason = Literal["accelerator", "child", "disk", "file system", "network", "sleep", "thread", "timeout", "unknown"]


def _any(*patterns: str) -> re.Pattern[str]:
    return re.compile("|".join(patterns), re.MULTILINE)


_SYSTEMS = {
    "NFS": _any(r"^nfs[34]?_", r"^_*rpc_"),
    "Lustre": _any(r"\[(lustre|ptlrpc|osc|mdc|lov|obdclass)\]$"),
    "FUSE": _any(r"^_*fuse_(?!dev_)", r"^request_wait_answer"),
}
_FUSE_REPLY = _any(r"^fuse_(request_end|dev_do_write)")
_WRITING = _any(r"sys_(p?write|f(data)?sync|close|msync)", r"^vfs_(write|fsync)", r"^filp_(close|flush)", r"_writeback")
_ACCELERATOR = _any(r"\[(nvidia\w*|habanalabs|amdgpu)\]$")
_SLEEP_CALL = _any(r"nanosleep", r"sys_pause", r"sigsuspend", r"sigtimedwait")
_FOR_CHILD = _any(r"^do_wait\b", r"^kernel_(wait4|waitid|clone)")
_EXIT = _any(r"^do_exit\b", r"^do_notify_parent")
_TIMER = _any(r"^hrtimer_wakeup", r"^process_timeout", r"^timerfd_", r"^_*hrtimer_run_queues")
_ON_SOCKET = _any(r"^(tcp|udp|udpv6|inet|inet6)_", r"^sk_(wait_data|stream_wait)")
_ON_THREAD = _any(r"futex", r"^(anon_)?pipe_", r"^unix_", r"^eventfd_")
_ON_DISK = _any(r"^io_schedule", r"^(folio|wait_on_page)_(wait_)?bit", r"^blk_io_schedule", r"^submit_bio_wait")
_INTERRUPT = re.compile(r"asm_sysvec_|asm_common_interrupt|el[01][ht]?_(64_)?(irq|interrupt)|_*irq_exit|ret_from_intr")
_KERNEL_THREAD = ("kthread", "ret_from_fork", "do_idle", "cpu_startup_entry")


class WaitClass(NamedTuple):
    """Holds what the stacks of a wait tell about it."""

    reason: Reason
    by_waker: bool = False
    """Whether the thread that ran when the wait ended is the one that ended it."""
    system: str = ""
    writing: bool = False


@stack_cache
def classify_wait(sleeper: Frames, waker: Frames = ()) -> WaitClass:
    """Classifies a wait by the sleeper's stack and the waker's. With no `waker`, the wait has not ended yet."""
    waker = () if waker == (UNKNOWN,) else waker  # it may have been an interrupt
    interrupt_at = max((at for at, frame in enumerate(waker) if _INTERRUPT.match(frame)), default=None)
    by_waker = bool(waker) and interrupt_at is None and not any(frame.startswith(_KERNEL_THREAD) for frame in waker[:4])
    # The frames that an interrupt happened to land on have nothing to do with the wait.
    sleeper_text, waker_text = "\n".join(sleeper), "\n".join(waker[interrupt_at:])
    for system, frames in _SYSTEMS.items():
        if frames.search(sleeper_text) or (_FUSE_REPLY if system == "FUSE" else frames).search(waker_text):
            return WaitClass("file system", by_waker, system, bool(_WRITING.search(sleeper_text)))
    if _ACCELERATOR.search(sleeper_text) or _ACCELERATOR.search(waker_text):
        return WaitClass("accelerator")
    if _SLEEP_CALL.search(sleeper_text):
        return WaitClass("sleep")
    if _TIMER.search(waker_text):
        return WaitClass("timeout")
    if _ON_SOCKET.search(sleeper_text) or _ON_SOCKET.search(waker_text):
        return WaitClass("network", by_waker)
    if _FOR_CHILD.search(sleeper_text) or _EXIT.search(waker_text):
        return WaitClass("child", by_waker)
    if _ON_DISK.search(sleeper_text):
        return WaitClass("disk")
    return WaitClass("thread", by_waker) if by_waker or _ON_THREAD.search(sleeper_text) else WaitClass("unknown")
