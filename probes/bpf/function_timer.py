"""Times every call of one kernel function for a short while, with the kprobe or fentry programs of `timing.bpf.c`.

Where `kernel.perf_event_paranoid` is over 2, the service is refused kprobes. It then uses fentry, which Linux 6.1 lacks
on arm64.
"""

import ctypes
import os
import select
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from stallwatch.errors import reason
from stallwatch.probes.bpf import maps, perf
from stallwatch.probes.bpf.loader import load_with_btf
from stallwatch.probes.bpf.structs import addresses_in
from stallwatch.probes.probe import Context, Unavailable

# The overhead is measured on this function. It does next to nothing, and one poll() can call it many times with warm
# caches, as in a batch of IOMMU unmaps.
EMPTY_FUNCTION = "eventfd_poll"
CALIBRATION_CALLS = 200
CALIBRATION_ROUNDS = 10


class FunctionTimer:
    """Counts and times the calls of a kernel function while it is attached. `kind` is `kprobe` or `fentry`."""

    def __init__(self, context: Context, function: str, kind: str) -> None:
        self._context, self.function, self.kind = context, function, kind
        self._load()

    def _load(self) -> None:
        if self.kind == "kprobe":
            self._program = load_with_btf(self._context, "timing", {}, ("on_kprobe", "on_kretprobe"))
        else:
            self._program = load_with_btf(self._context, "timing", {}, ("on_fentry", "on_fexit"), self.function)
        self._calls, self._callers = self._program.map(maps.TOTALS), self._program.map(maps.CALLERS)

    def _attach_fentry(self) -> None:
        try:
            self._program.attach("on_fexit")
        except Unavailable:  # before Linux 5.13, such a program can be attached only once
            used = self._program
            self._load()
            used.close()
            self._program.attach("on_fexit")
        self._program.attach("on_fentry")

    @contextmanager
    def attached(self) -> Iterator[None]:
        try:
            if self.kind == "kprobe":
                for name, on_return in (("on_kretprobe", True), ("on_kprobe", False)):
                    fd = perf.open_kprobe(self._context, self.function, on_return=on_return)
                    self._program.attach_perf_event(name, fd)
            else:
                self._attach_fentry()
            yield
        except OSError as error:
            enable = "set kernel.perf_event_paranoid to 2, outside of lockdown mode"
            raise Unavailable(f"the kernel refused a kprobe: {reason(error)}", enable) from None
        finally:
            self._program.detach()

    def drain(self) -> dict[int, tuple[int, float]]:
        """Returns the number of calls and their seconds since the last drain, by thread id."""
        rows = self._calls.items(drain=True)
        return {ids & 0xFFFFFFFF: (total.calls, total.spent_ns / 1e9) for ids, total in rows}

    def caller(self) -> list[int]:
        """Returns the kernel addresses on the stack of one recent call, innermost first."""
        return next((addresses_in(caller.stack) for _, caller in self._callers.items(drain=True)), [])

    def close(self) -> None:
        self._program.close()


def calibrate(context: Context) -> tuple[str, float]:
    """Returns the kind of probe that works on this kernel, and the seconds that it adds to each measured call."""
    try:
        return "kprobe", _overhead_s(context, "kprobe")
    except Unavailable:
        with suppress(Unavailable):
            return "fentry", _overhead_s(context, "fentry")
        raise


def _overhead_s(context: Context, kind: str) -> float:
    timer, rounds = FunctionTimer(context, EMPTY_FUNCTION, kind), []
    libc, fd = ctypes.CDLL(None), os.eventfd(0)
    polled = ctypes.create_string_buffer(struct.pack("=ihh", fd, select.POLLIN, 0) * CALIBRATION_CALLS)
    try:
        with timer.attached():
            for _ in range(CALIBRATION_ROUNDS):
                libc.poll(polled, ctypes.c_ulong(CALIBRATION_CALLS), 0)
                rounds += [spent_s / calls for calls, spent_s in timer.drain().values() if calls >= CALIBRATION_CALLS]
    finally:
        timer.close()
        os.close(fd)
    if not rounds:
        raise Unavailable(f"{kind} programs attach, but do not run")
    return min(rounds)
