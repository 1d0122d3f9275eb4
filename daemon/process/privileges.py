"""Gives up CAP_SYS_ADMIN, which the service gets only on kernels that demand it for perf events."""

import ctypes
import os

from stallwatch.errors import StallwatchError
from stallwatch.probes.bpf import perf
from stallwatch.probes.bpf.loader import CAP_SYS_ADMIN
from stallwatch.probes.probe import Context
from stallwatch.probes.profiling.profile import ProfilerState

_VERSION_3 = 0x20080522


def give_up_admin(context: Context) -> None:
    """Opens the profiler's perf events, and then drops the capability.

    Capabilities belong to a thread, so call it before a second thread starts.
    """
    libc = ctypes.CDLL(None, use_errno=True)
    header = (ctypes.c_uint32 * 2)(_VERSION_3, 0)
    sets = (ctypes.c_uint32 * 6)()  # effective, permitted and inheritable: first their low halves, then the high
    if os.geteuid() == 0 or libc.capget(header, sets) or not sets[1] & CAP_SYS_ADMIN:
        return
    context.shared(ProfilerState).reserved_events = perf.reserve_events(context)
    for index in range(3):
        sets[index] &= ~CAP_SYS_ADMIN
    if libc.capset(header, sets):
        raise StallwatchError(f"cannot give up CAP_SYS_ADMIN: {os.strerror(ctypes.get_errno())}")
