"""Probes the GPU calls of some ranks for a moment, with entry uprobes and a timer on the threads that make them."""

import re
import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from typing import NamedTuple

from stallwatch.errors import reason
from stallwatch.probes.bpf import maps, perf
from stallwatch.probes.bpf.loader import load_with_btf
from stallwatch.probes.bpf.uprobes import FIND_DEADLINE_S, Uprobes
from stallwatch.probes.probe import Context, Unavailable
from stallwatch.probes.queues.runtimes import MATH_LIBRARIES, RUNTIMES, Runtime
from stallwatch.probes.symbols.mappings import Mapping, read_mappings
from stallwatch.samples import Rank

MAX_RANKS, MAX_LIBRARIES = 16, 10
SAMPLE_EVERY_NS = 1_000_000
BACKWARD_THREAD = "pt_autograd"
# PyTorch starts a backward thread for each GPU that it sees.
MAX_THREADS = 16
_POLL_S = 0.01


class Recorded(NamedTuple):
    """Holds one rank's events, oldest first, and the library that they are from."""

    library: str
    events: list[maps.QueueEvent]


class Bursts:
    """Holds the BPF program, and runs one burst at a time."""

    def __init__(self, context: Context) -> None:
        self._context, self._program = context, load_with_btf(context, "queue", {})
        self._feeders, self._calls = self._program.map(maps.FEEDERS), self._program.map(maps.GPU_CALLS)
        self._events = self._program.map(maps.QUEUE_EVENTS)

    def run(self, ranks: Sequence[Rank], seconds: float) -> dict[int, Recorded | Unavailable]:
        """Returns what each rank did, or why that is unknown, by PID. It blocks for `seconds` and more."""
        failed: dict[int, Unavailable] = {}
        probes: dict[int, list[Uprobes]] = {}
        with ExitStack() as undo:
            undo.callback(self._program.detach)
            for rank in ranks:
                try:
                    self._sample_threads(rank, undo)
                    probes[rank.pid] = self._attach(rank.pid, undo)
                except Unavailable as error:
                    failed[rank.pid] = Unavailable(error.reason, error.enable)
            failed |= _await_attachment(probes)
            for pid in probes.keys() - failed.keys():
                self._feeders.set(pid, maps.Feeder(SAMPLE_EVERY_NS))
                undo.callback(self._feeders.delete, pid)
            time.sleep(seconds if probes.keys() - failed.keys() else 0)
        events: defaultdict[int, list[maps.QueueEvent]] = defaultdict(list)
        for key, event in sorted(self._events.items(drain=True), key=lambda row: row[0].number):
            events[key.tgid].append(event)
        return {**{pid: Recorded(copies[0].name, events[pid]) for pid, copies in probes.items()}, **failed}

    def _attach(self, pid: int, undo: ExitStack) -> list[Uprobes]:
        """Probes each copy of the libraries that a process has loaded, since packages bring their own."""
        mappings, probes = read_mappings(self._context.host, pid), []
        if not (runtimes := _copies(RUNTIMES, mappings)):
            raise Unavailable("it has loaded neither libcudart nor libamdhip64")
        for path, runtime in (runtimes + _copies(MATH_LIBRARIES, mappings))[:MAX_LIBRARIES]:
            probes.append(Uprobes(self._context, self._program, pid, runtime.library, runtime.targets, path))
            undo.callback(probes[-1].close)
            probes[-1].want(runtime.targets)
        return probes

    def _sample_threads(self, rank: Rank, undo: ExitStack) -> None:
        """Starts a timer on the rank's critical thread, and on those of its backward pass."""
        host = self._context.host
        if rank.cpu is not None and rank.cpu not in perf.interruptible_cpus(self._context):
            raise Unavailable("it runs on CPUs that are not sampled", "set profile.nohz_full = true")
        names = {
            int(tid): host.text(f"/proc/{rank.pid}/task/{tid}/comm") for tid in host.names(f"/proc/{rank.pid}/task")
        }
        backward = [tid for tid, name in names.items() if name and name.startswith(BACKWARD_THREAD) and tid != rank.tid]
        for tid in [rank.tid, *backward][:MAX_THREADS]:
            try:
                with suppress(ProcessLookupError):
                    timer = perf.open_event(perf.CPU_CLOCK, -1, period=SAMPLE_EVERY_NS, tid=tid)
                    self._program.attach_perf_event("on_timer", timer)
            except OSError as error:
                enable = "run as root, or set kernel.perf_event_paranoid to 2 or less"
                raise Unavailable(f"its threads cannot be sampled: {reason(error)}", enable) from None
            self._calls.set(tid, maps.GpuCall())
            undo.callback(self._calls.delete, tid)


def _copies(libraries: Sequence[Runtime], mappings: Sequence[Mapping]) -> list[tuple[str, Runtime]]:
    """Returns the path of each mapped file that is one of these libraries."""
    return list(
        {one.path: kind for kind in libraries for one in mappings if re.fullmatch(kind.library, one.name)}.items()
    )


def _await_attachment(probes: dict[int, list[Uprobes]]) -> dict[int, Unavailable]:
    """Waits until each rank's probes are in place, and returns why those of some are not."""
    deadline, everyone = time.monotonic() + FIND_DEADLINE_S, [(pid, one) for pid in probes for one in probes[pid]]
    while not all(one.is_settled for _, one in everyone) and time.monotonic() < deadline:
        time.sleep(_POLL_S)
    late = Unavailable("attaching to it takes too long", "look for a hung mount")
    return {pid: one.error or late for pid, one in everyone if one.error or not one.is_settled}
