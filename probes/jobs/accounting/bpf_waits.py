"""Reads the maps of `waits.h`: what the threads of jobs waited for, and where."""

import socket
from collections import Counter, defaultdict
from collections.abc import Container, Iterable
from functools import lru_cache
from typing import NamedTuple

import msgspec

from stallwatch.probes.bpf import maps
from stallwatch.probes.bpf.program import Program
from stallwatch.probes.bpf.stack_maps import KernelFrames, PythonFrames, kernel_addresses, own_frames
from stallwatch.probes.bpf.structs import Codec
from stallwatch.probes.jobs.activity import Activity, Cause, Link, Waited
from stallwatch.probes.jobs.reasons import why
from stallwatch.probes.probe import Context
from stallwatch.probes.processes.table import ProcessTable
from stallwatch.probes.symbols.cache import SymbolCache
from stallwatch.samples import GIL, Connection, Stack

ON_DISK, ON_MEMORY, ASLEEP = 3, 4, 5
# Stacks that one thread may have taken in a second.
STACK_HZ, BURST_STACK_HZ = 250, 2500
# A wait that times out is for whoever last ended one at that spot, if that was so recently.
TIMEOUT_MEMORY_NS = 10 * 10**9
MAX_SPOTS, MAX_SPOTS_OF_THREAD = 1024, 64
MAX_STACKS = 256
THE_GIL = 1
# By `BY_THREAD` and `BY_TIMER`.
KNOWN_WAKERS = {1: ("futex_wake",), 2: ("hrtimer_wakeup",)}
REST = "[shorter waits]"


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
    user: _UserFrames


def _parse_location(raw: bytes) -> _Location:
    spot = _SPOT_CODEC.unpack(raw)
    # A condition variable alternates between two futex words, so the low bits of the address are dropped.
    key = (spot.kernel_stack, spot.python_stack, spot.futex >> 4) if spot.start_stack else ()
    user = _UserFrames(spot.python_stack, spot.start_stack, spot.user_address, spot.futex == THE_GIL)
    return _Location(spot.kernel_stack, key, user)


# A thread that is blocked at the time of reading: its id, its process, its state, its spot, and for how long.
Sleeper = tuple[int, int, int, bytes, int]
# A process, a thread, a kernel stack, and the rest of the stack.
_Drawn = tuple[int, int, int, _UserFrames]


class _Last(msgspec.Struct, gc=False):
    """The wait that last ended at a spot."""

    ended_ns: int
    cause: Cause
    kernel_stack: int
    link: Link | None = None


_SLEEP = Cause("sleep")


class BpfWaits:
    def __init__(self, context: Context, program: Program, table: ProcessTable) -> None:
        self._context, self._table, self._code = context, table, context.shared(SymbolCache)
        self._kernel, self._python = KernelFrames(context.host, kernel_addresses(program)), PythonFrames(program)
        self._settings = program.map(maps.SETTINGS)
        self._waits, self._links = program.map(maps.WAITS), program.map(maps.LINKS)
        self._last: defaultdict[int, dict[tuple[int, ...], _Last]] = defaultdict(dict)
        """By thread and spot."""
        self._spot = lru_cache(MAX_SPOTS)(_parse_location)
        self._causes: dict[tuple[int, ...], Cause] = {}
        self._spots: dict[_Drawn, int] = {}
        self._gone: list[int] = []
        self._gone_before: list[int] = []

    @property
    def dropped(self) -> int:
        return self._kernel.missed + self._code.dropped

    def begin(self, now_ns: int) -> None:
        """What is waited from now on is the next interval's."""
        stack_hz = BURST_STACK_HZ if self._context.rates.burst else STACK_HZ
        self._settings.set(0, maps.WaitSettings(read_ns=now_ns, stack_every_ns=10**9 // stack_hz))
        self._ended, self._now_ns = self._waits.items(drain=True), now_ns

    def follow(self) -> None:
        self._python.follow(self._code.layouts)

    def wakers(self) -> set[int]:
        """The threads that last ended a wait, which the next one at its spot is taken to be for."""
        return {last.cause.waker_tid for spots in self._last.values() for last in spots.values()}

    def forget(self, tid: int) -> None:
        self._gone.append(tid)

    def read(self, activity: Activity, sleepers: Iterable[Sleeper], pids: Container[int]) -> None:
        if self._kernel.refresh() or len(self._causes) > MAX_SPOTS:
            self._causes = {}
        activity.links, timeouts = self._read_links(), []
        spots: defaultdict[_Drawn, int] = defaultdict(int)
        for wait, total in self._ended:
            if (pid := wait.pid) not in pids:
                continue
            tid, spot, wait_ns, count = wait.tid, self._spot(wait.spot), total.ns, total.count
            spots[pid, tid, spot.kernel_stack, spot.user] += wait_ns
            cause = self._cause(spot.kernel_stack, wait.state, wait.waker_stack, wait.waker_pid_tgid, wait.device)
            if cause.reason == "timeout" and spot.user.is_gil and (holder := _gil_holder(activity, pid, tid)):
                cause, count = Cause("thread", pid, holder), 0
            if cause.reason == "timeout":
                timeouts.append((tid, spot, wait_ns))
                continue
            link = self._lone_link(spot, activity.links.get(tid, [])) if cause.reason == "network" else None
            self._remember(tid, spot, _Last(self._now_ns, cause, spot.kernel_stack, link))
            activity.add_wait(tid, cause, wait_ns / 1e9, count)
        for tid, spot, wait_ns in timeouts:
            last = self._last[tid].get(spot.key)
            if not (spot.key and last and self._now_ns - last.ended_ns <= TIMEOUT_MEMORY_NS):
                self._remember(tid, spot, last := _Last(0, _SLEEP, spot.kernel_stack))
            activity.add_wait(tid, last.cause, wait_ns / 1e9)
        for tid, pid, state, raw, wait_ns in sleepers:
            if pid not in pids:
                continue
            spot = self._spot(raw)
            last = self._last[tid].get(spot.key)
            if last is None or last.cause.blocked != (state != ASLEEP):
                last = _Last(0, self._cause(spot.kernel_stack, state), spot.kernel_stack)
            spots[pid, tid, last.kernel_stack, spot.user] += wait_ns
            activity.add_wait(tid, last.cause, wait_ns / 1e9)
            if last.link:
                activity.links.setdefault(tid, []).append(last.link._replace(waited=Waited(wait_ns / 1e9)))
        self._spots, self._ended = spots, iter(())
        # A thread's last wait may be read a tick after its end.
        for tid in (*self._gone, *self._gone_before):
            self._last.pop(tid, None)
        self._gone, self._gone_before = [], self._gone

    def _remember(self, tid: int, spot: _Location, last: _Last) -> None:
        known = self._last[tid]
        if len(known) >= MAX_SPOTS_OF_THREAD and spot.key not in known:
            del known[min(known, key=lambda key: known[key].ended_ns)]
        known[spot.key] = last

    def _lone_link(self, spot: _Location, links: list[Link]) -> Link | None:
        """The peer of the next wait at this spot. An event loop waits for every peer at the same one."""
        in_event_loop = any("epoll" in frame for frame in self._kernel.of(spot.kernel_stack))
        return links[0] if spot.key and len(links) == 1 and not in_event_loop else None

    def _cause(self, kernel_stack: int, state: int, waker_stack: int = 0, waker: int = 0, device: int = 0) -> Cause:
        key = kernel_stack, state, waker_stack, waker, device
        if (cause := self._causes.get(key)) is None:
            missed, cause = self._kernel.missed, self._find_cause(*key)
            if missed == self._kernel.missed:
                self._causes[key] = cause
        return cause

    def _find_cause(self, kernel_stack: int, state: int, waker_stack: int, waker: int, device: int) -> Cause:
        found = why(self._kernel.of(kernel_stack), KNOWN_WAKERS.get(waker_stack) or self._kernel.of(waker_stack))
        waker, blocked = waker if found.by_waker else 0, state != ASLEEP
        if found.reason == "file system" and state != ON_MEMORY:
            return Cause("file system", waker >> 32, 0, found.system, device, found.writing, blocked)
        if blocked or found.reason == "disk":
            return Cause("unknown", blocked=blocked)
        return Cause(found.reason, waker >> 32, waker & 0xFFFFFFFF)

    def _read_links(self) -> dict[int, list[Link]]:
        links: defaultdict[int, list[Link]] = defaultdict(list)
        for link, traffic in self._links.items(drain=True):
            connection = Connection(
                accepted=bool(traffic.accepted),
                received_bytes=traffic.received,
                sent_bytes=traffic.sent,
                round_trip_s=traffic.round_trip_us / 1e6,
                retransmits=traffic.retransmits,
                out_of_order=traffic.out_of_order,
            )
            peer = _host(link.family, link.address) + ("" if traffic.accepted else f":{socket.ntohs(link.port)}")
            links[link.tid].append(Link(peer, Waited(traffic.wait_ns / 1e9, traffic.wait_count), connection))
        return dict(links)

    def stacks(self, described: Container[int]) -> tuple[Stack, ...]:
        """Of the last `read`. A thread that is neither main nor `described` counts as thread 0, which comes last."""
        spots: defaultdict[_Drawn, int] = defaultdict(int)
        for (pid, tid, kernel_stack, user), wait_ns in self._spots.items():
            spots[pid, tid if tid == pid or tid in described else 0, kernel_stack, user] += wait_ns
        kept, rest_ns = list(spots), Counter[int]()
        if len(kept) > (most := MAX_STACKS // self._context.rates.stack_divisor):
            kept.sort(key=lambda key: (not key[1], -spots[key]))
            for key in kept[most:]:
                rest_ns[key[0]] += spots[key]
            del kept[most:]
        places = [(pid, user.start_stack, user.address) for pid, _, _, user in kept]
        stacks = [
            Stack(pid=pid, tid=0, name=self._name(pid), frames=(REST,), count=wait_ns // 1000)
            for pid, wait_ns in rest_ns.items()
        ]
        for key, native in zip(kept, self._code.name(places), strict=True):
            pid, tid, kernel_stack, user = key
            stacks.append(
                Stack(
                    pid=pid,
                    tid=tid,
                    name=self._name(pid),
                    frames=own_frames(self._kernel.of(kernel_stack)),
                    count=spots[key] // 1000,
                    library=native.library,
                    symbol=GIL if user.is_gil else native.symbol,
                    python=self._python.of(user.python_stack) or self._code.remark(pid),
                )
            )
        return tuple(stack for stack in stacks if stack.count)

    def _name(self, pid: int) -> str:
        process = self._table.by_pid.get(pid)
        return process.name if process else "an exited process"


def _gil_holder(activity: Activity, pid: int, tid: int) -> int | None:
    """Returns the thread that likely held the interpreter's lock: the process's main thread, or else its busiest.

    A wait for that lock ends in a timeout, upon which the holder is asked to let go, so no waker names the holder.
    """
    if tid != pid and pid in activity.threads:
        return pid
    others = {other: one.running_s for other, one in activity.threads.items() if one.pid == pid and other != tid}
    return max(others, key=lambda other: others[other], default=None)


def _host(family: int, address: bytes) -> str:
    if family == socket.AF_INET or address.startswith(bytes(10) + b"\xff\xff"):
        return socket.inet_ntoa(address[:4] if family == socket.AF_INET else address[12:])
    return f"[{socket.inet_ntop(socket.AF_INET6, address)}]"
