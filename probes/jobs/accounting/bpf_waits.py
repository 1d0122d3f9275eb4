"""Tells what the threads of jobs waited for and where, from the maps of `waits.h`."""

import socket
from collections import Counter, defaultdict
from collections.abc import Container, Iterable
from functools import lru_cache
from typing import NamedTuple

import msgspec

from stallwatch.probes.bpf import maps
from stallwatch.probes.bpf.program import BpfProgram
from stallwatch.probes.bpf.stack_maps import KernelFrames, PythonFrames, kernel_addresses, without_scheduler
from stallwatch.probes.bpf.structs import Codec
from stallwatch.probes.jobs.activity import Activity, PeerWait, WaitCause, WaitTotal
from stallwatch.probes.jobs.reasons import classify_wait
from stallwatch.probes.probe import Context
from stallwatch.probes.processes.table import EXITED_NAME, Image, ProcessTable
from stallwatch.probes.symbols.cache import SymbolCache
from stallwatch.samples import GIL, Connection, Stack

ON_DISK, ON_MEMORY, ASLEEP = 3, 4, 5
# BPF takes at most this many stacks of one thread in a second.
STACK_HZ, BURST_STACK_HZ = 250, 2500
# It reuses the stacks of a site for this long at first.
REUSE_NS, BURST_REUSE_NS = 10**9, 10**8
# A wait that times out gets the cause of the last one that was woken at the same location, if it is this recent.
TIMEOUT_MEMORY_NS = 10 * 10**9
MAX_LOCATIONS, MAX_LOCATIONS_OF_THREAD = 1024, 64
MAX_STACKS = 256
THE_GIL = 1
# These frames stand for the waker stacks `BY_THREAD` and `BY_TIMER` of `waits.h`.
KNOWN_WAKERS = {1: ("futex_wake",), 2: ("hrtimer_wakeup",)}
SHORTER_WAITS = "[shorter waits]"


_SPOT_CODEC = Codec(maps.Spot)


class _UserFrames(NamedTuple):
    """Identifies what a stack shows beside its kernel frames."""

    python_stack: int
    start_stack: int
    address: int
    is_gil: bool


class _Location(msgspec.Struct, gc=False):
    """Tells where a thread sleeps: a `struct spot`, in the form that the look-ups here need."""

    kernel_stack: int
    key: tuple[int, ...]
    """Tells the locations of one thread apart. It is empty if no stack was taken."""
    line_key: tuple[int, ...]
    """The same by the line of Python, and not by the futex: `queue.Queue` waits on a new lock each time."""
    user: _UserFrames


def _parse_location(raw: bytes) -> _Location:
    spot = _SPOT_CODEC.unpack(raw)
    key = (spot.kernel_stack, spot.python_stack & ~maps.INSTRUCTION_BITS, spot.futex) if spot.start_stack else ()
    user = _UserFrames(spot.python_stack, spot.start_stack, spot.user_address, spot.futex == THE_GIL)
    is_on_lock = spot.start_stack and spot.python_stack and spot.futex > THE_GIL
    return _Location(spot.kernel_stack, key, (spot.kernel_stack, spot.python_stack) if is_on_lock else (), user)


# A thread that is blocked at the time of reading: its id, PID, state, packed `Spot`, and nanoseconds of waiting.
Sleeper = tuple[int, int, int, bytes, int]
# Identifies an off-CPU stack: PID, thread id, kernel stack and user frames.
_StackKey = tuple[int, int, int, _UserFrames]


class _LastWait(msgspec.Struct, gc=False):
    """Remembers the wait that last ended at a location."""

    ended_ns: int
    cause: WaitCause
    kernel_stack: int
    link: PeerWait | None = None


_SLEEP = WaitCause("sleep")


class BpfWaits:
    """Gives each wait of a job's threads a cause, and collects their off-CPU stacks."""

    def __init__(self, context: Context, program: BpfProgram, table: ProcessTable) -> None:
        self._context, self._table, self._symbols = context, table, context.shared(SymbolCache)
        self._kernel, self._python = KernelFrames(context.host, kernel_addresses(program)), PythonFrames(program)
        self._settings = program.map(maps.SETTINGS)
        self._waits, self._links = program.map(maps.WAITS), program.map(maps.LINKS)
        self._last: defaultdict[int, dict[tuple[int, ...], _LastWait]] = defaultdict(dict)
        """By thread id and location key."""
        self._location = lru_cache(MAX_LOCATIONS)(_parse_location)
        self._causes: dict[tuple[int, ...], WaitCause] = {}
        self._stack_ns: dict[_StackKey, int] = {}
        self._images: set[Image] = set()
        self._images_version = 1
        self._gone: list[int] = []
        self._gone_before: list[int] = []

    @property
    def dropped(self) -> int:
        return self._kernel.missed + self._symbols.dropped

    def begin(self, now_ns: int) -> None:
        """Takes the waits that have ended from the map. Waiting time after `now_ns` belongs to the next tick."""
        self._now_ns = now_ns
        self._write_settings()
        self._ended = self._waits.items(drain=True)

    def _write_settings(self) -> None:
        stack_hz, reuse_ns = (BURST_STACK_HZ, BURST_REUSE_NS) if self._context.rates.burst else (STACK_HZ, REUSE_NS)
        self._settings.set(0, maps.WaitSettings(self._now_ns, 10**9 // stack_hz, reuse_ns, self._images_version))

    def _follow_images(self) -> None:
        """Tells BPF which images the jobs run. It traces only the waits of those."""
        layouts = self._symbols.layouts
        self._python.set_layouts(layouts)
        if layouts.keys() != self._images:
            self._images, self._images_version = set(layouts), self._images_version + 1
            self._write_settings()

    def wakers(self) -> set[int]:
        """Returns the threads that last ended a wait. The next wait at that location is taken to be for them too."""
        return {last.cause.waker_tid for known in self._last.values() for last in known.values()}

    def forget(self, tid: int) -> None:
        self._gone.append(tid)

    def read(self, activity: Activity, sleepers: Iterable[Sleeper], pids: Container[int]) -> None:
        """Adds the waits of the processes in `pids` to `activity`.

        A wait that timed out, or that has not ended yet, gets the cause of the last one at its location.
        """
        self._follow_images()
        if self._kernel.refresh() or len(self._causes) > MAX_LOCATIONS:
            self._causes = {}
        activity.links, timeouts = self._read_links(), []
        stack_ns: defaultdict[_StackKey, int] = defaultdict(int)
        for wait, total in self._ended:
            if (pid := wait.pid) not in pids:
                continue
            tid, location, wait_ns, count = wait.tid, self._location(wait.spot), total.ns, total.count
            stack_ns[pid, tid, location.kernel_stack, location.user] += wait_ns
            cause = self._cause(location.kernel_stack, wait.state, wait.waker_stack, wait.waker_pid_tgid, wait.device)
            if cause.reason == "timeout" and location.user.is_gil and (holder := _gil_holder(activity, pid, tid)):
                cause, count = WaitCause("thread", pid, holder), 0
            if cause.reason == "timeout":
                timeouts.append((tid, location, wait_ns))
                continue
            link = self._only_peer(location, activity.links.get(tid, [])) if cause.reason == "network" else None
            self._remember(tid, location, _LastWait(self._now_ns, cause, location.kernel_stack, link))
            activity.add_wait(tid, cause, wait_ns / 1e9, count)
        for tid, location, wait_ns in timeouts:
            last = self._recall(tid, location)
            if not (location.key and last and self._now_ns - last.ended_ns <= TIMEOUT_MEMORY_NS):
                self._remember(tid, location, last := _LastWait(0, _SLEEP, location.kernel_stack))
            activity.add_wait(tid, last.cause, wait_ns / 1e9)
        for tid, pid, state, raw, wait_ns in sleepers:
            if pid not in pids:
                continue
            location = self._location(raw)
            last = self._recall(tid, location)
            if last is None or last.cause.blocked != (state != ASLEEP):
                last = _LastWait(0, self._cause(location.kernel_stack, state), location.kernel_stack)
            stack_ns[pid, tid, last.kernel_stack, location.user] += wait_ns
            activity.add_wait(tid, last.cause, wait_ns / 1e9)
            if last.link:
                activity.links.setdefault(tid, []).append(last.link._replace(waited=WaitTotal(wait_ns / 1e9)))
        self._stack_ns, self._ended = stack_ns, iter(())
        # A thread's last wait may be read a tick after its end.
        for tid in (*self._gone, *self._gone_before):
            self._last.pop(tid, None)
        self._gone, self._gone_before = [], self._gone

    def _remember(self, tid: int, location: _Location, last: _LastWait) -> None:
        known = self._last[tid]
        # A wait that only timed out says nothing of the line's other locks.
        for key in (location.key, location.line_key) if location.line_key and last.ended_ns else (location.key,):
            if len(known) >= MAX_LOCATIONS_OF_THREAD and key not in known:
                del known[min(known, key=lambda key: known[key].ended_ns)]
            known[key] = last

    def _recall(self, tid: int, location: _Location) -> _LastWait | None:
        """Returns the wait that last ended on this futex here, or else on any at this line."""
        known = self._last[tid]
        return known.get(location.key) or (known.get(location.line_key) if location.line_key else None)

    def _only_peer(self, location: _Location, links: list[PeerWait]) -> PeerWait | None:
        """Returns the connection that the next wait at this location will be for, if there is just one.

        An event loop waits for every peer at the same location, so it has none.
        """
        in_event_loop = any("epoll" in frame for frame in self._kernel.of(location.kernel_stack))
        return links[0] if location.key and len(links) == 1 and not in_event_loop else None

    def _cause(self, kernel_stack: int, state: int, waker_stack: int = 0, waker: int = 0, device: int = 0) -> WaitCause:
        """Returns the cause of a wait, and caches it unless one of its stacks was missing from the map."""
        key = kernel_stack, state, waker_stack, waker, device
        if (cause := self._causes.get(key)) is None:
            missed, cause = self._kernel.missed, self._find_cause(*key)
            if missed == self._kernel.missed:
                self._causes[key] = cause
        return cause

    def _find_cause(self, kernel_stack: int, state: int, waker_stack: int, waker: int, device: int) -> WaitCause:
        found = classify_wait(
            self._kernel.of(kernel_stack), KNOWN_WAKERS.get(waker_stack) or self._kernel.of(waker_stack)
        )
        waker, blocked = waker if found.by_waker else 0, state != ASLEEP
        if found.reason == "file system" and state != ON_MEMORY:
            return WaitCause("file system", waker >> 32, 0, found.system, device, found.writing, blocked)
        if blocked or found.reason == "disk":
            return WaitCause("unknown", blocked=blocked)
        return WaitCause(found.reason, waker >> 32, waker & 0xFFFFFFFF)

    def _read_links(self) -> dict[int, list[PeerWait]]:
        links: defaultdict[int, list[PeerWait]] = defaultdict(list)
        for link, traffic in self._links.items(drain=True):
            connection = Connection(
                accepted=bool(traffic.accepted),
                received_bytes=traffic.received,
                sent_bytes=traffic.sent,
                round_trip_s=traffic.round_trip_us / 1e6,
                retransmits=traffic.retransmits,
                out_of_order=traffic.out_of_order,
            )
            peer = _format_address(link.family, link.address) + (
                "" if traffic.accepted else f":{socket.ntohs(link.port)}"
            )
            links[link.tid].append(PeerWait(peer, WaitTotal(traffic.wait_ns / 1e9, traffic.wait_count), connection))
        return dict(links)

    def stacks(self, described: Container[int]) -> tuple[Stack, ...]:
        """Returns the off-CPU stacks of the last `read`, with counts in microseconds.

        Threads that are neither main threads nor `described` are merged as thread 0. If there are too many stacks,
        theirs are the first to be summed up as `[shorter waits]`.
        """
        stack_ns: defaultdict[_StackKey, int] = defaultdict(int)
        for (pid, tid, kernel_stack, user), wait_ns in self._stack_ns.items():
            stack_ns[pid, tid if tid == pid or tid in described else 0, kernel_stack, user] += wait_ns
        kept, rest_ns = list(stack_ns), Counter[int]()
        if len(kept) > (most := MAX_STACKS // self._context.rates.stack_divisor):
            kept.sort(key=lambda key: (not key[1], -stack_ns[key]))
            for key in kept[most:]:
                rest_ns[key[0]] += stack_ns[key]
            del kept[most:]
        addresses = [(pid, user.start_stack, user.address) for pid, _, _, user in kept]
        stacks = [
            Stack(pid=pid, tid=0, name=self._name(pid), frames=(SHORTER_WAITS,), count=wait_ns // 1000)
            for pid, wait_ns in rest_ns.items()
        ]
        for key, native in zip(kept, self._symbols.name(addresses), strict=True):
            pid, tid, kernel_stack, user = key
            stacks.append(
                Stack(
                    pid=pid,
                    tid=tid,
                    name=self._name(pid),
                    frames=without_scheduler(self._kernel.of(kernel_stack)),
                    count=stack_ns[key] // 1000,
                    library=native.library,
                    symbol=GIL if user.is_gil else native.symbol,
                    python=self._python.of(user.python_stack) or self._symbols.placeholder_frames(pid),
                    own_line=self._python.own_line(user.python_stack),
                )
            )
        return tuple(stack for stack in stacks if stack.count)

    def _name(self, pid: int) -> str:
        process = self._table.by_pid.get(pid)
        return process.name if process else EXITED_NAME


def _gil_holder(activity: Activity, pid: int, tid: int) -> int | None:
    """Returns the thread that likely held the GIL: the process's main thread, or else its busiest.

    A wait for the GIL ends in a timeout, upon which the holder is asked to let go, so no waker names the holder.
    """
    if tid != pid and pid in activity.threads:
        return pid
    others = {other: one.running_s for other, one in activity.threads.items() if one.pid == pid and other != tid}
    return max(others, key=lambda other: others[other], default=None)


def _format_address(family: int, address: bytes) -> str:
    """Formats a peer's address. An IPv4 address that is mapped into IPv6 is shown as IPv4."""
    if family == socket.AF_INET or address.startswith(bytes(10) + b"\xff\xff"):
        return socket.inet_ntoa(address[:4] if family == socket.AF_INET else address[12:])
    return f"[{socket.inet_ntop(socket.AF_INET6, address)}]"
