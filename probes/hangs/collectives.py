"""Counts the collectives of each rank, from entry uprobes in gloo, PyTorch's NCCL group and NCCL itself.

Its program also tells whether a rank that mostly sleeps still makes tensors, as a slow evaluation does.
"""

import time
from collections import defaultdict
from collections.abc import Collection

from stallwatch.probes.bpf import maps
from stallwatch.probes.bpf.loader import load_with_btf
from stallwatch.probes.bpf.program import BpfProgram
from stallwatch.probes.bpf.uprobes import Uprobes
from stallwatch.probes.probe import Context, SharedState, Unavailable
from stallwatch.probes.steps.attachment import TORCH_LIBRARY, RateGuard
from stallwatch.samples import GroupCalls

# Each name goes as far as the arguments that `collectives.bpf.c` reads, so a version with others is not probed.
_GLOO_WORK = "_ZN4c10d16ProcessGroupGloo9AsyncWorkC2ESt10shared_ptrIN4gloo7ContextEE"
_NCCL_WORK = "_ZN4c10d16ProcessGroupNCCL8WorkNCCLC2E"
_STRING, _NUMBERED = "NSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEE", "RN3c106DeviceEiNS_6OpTypeEm"
GLOO, TORCH_NCCL, NCCL = range(3)
LIBRARIES: dict[int, tuple[str, dict[str, tuple[str, ...]]]] = {
    GLOO: (TORCH_LIBRARY, {"on_gloo_work": (f"{_GLOO_WORK}St6vectorIS6_IN2at6TensorESaIS8_EESaISA_EENS_6OpTypeEm",)}),
    TORCH_NCCL: (
        r"libtorch_(cuda|hip)\.so",
        {"on_nccl_work": (f"{_NCCL_WORK}{_STRING}S7_{_NUMBERED}", f"{_NCCL_WORK}RK{_STRING}S9_{_NUMBERED}")},
    ),
    NCCL: (
        r"lib[nr]ccl\.so[.\d]*",
        {
            "on_all_reduce": ("ncclAllReduce",),
            "on_all_gather": ("ncclAllGather",),
            "on_reduce_scatter": ("ncclReduceScatter",),
            "on_broadcast": ("ncclBroadcast",),
        },
    ),
}
TENSOR_TARGETS = {"on_tensor": ("_ZN2at6detail13empty_genericE",)}
# By the values of PyTorch's `OpType`.
_KINDS = {
    "broadcast": (0,),
    "all-reduce": (1, 2, 18),
    "reduce": (3,),
    "all-gather": (4, 5, 6, 20),
    "gather": (7,),
    "scatter": (8,),
    "reduce-scatter": (9, 16, 19),
    "all-to-all": (10, 11),
    "send": (12,),
    "receive": (13, 14),
    "barrier": (15,),
}
KIND_OF = {value: kind for kind, values in _KINDS.items() for value in values}
# A hit takes about 2 µs, so this rate costs a rank 0.2% of its time.
MAX_CALLS_PER_S = 1000.0
MAX_RANKS, MAX_GROUPS = 128, 32
# A kind is new only after so many calls of others.
USUAL_CALLS = 10
KEEP_GONE_S, RETRY_S = 10.0, 60.0
_NAMES = {GLOO: "gloo", NCCL: "NCCL"}

Rows = list[tuple[maps.GroupKey, maps.Calls]]


class _CountedRank:
    """Holds the uprobes on one rank, and what they have counted."""

    def __init__(self, context: Context, program: BpfProgram, pid: int) -> None:
        self._probes = {library: Uprobes(context, program, pid, *one) for library, one in LIBRARIES.items()}
        self._guard, self._count, self._attached_at = RateGuard(MAX_CALLS_PER_S), 0, 0.0
        self._saw_all = False
        """NCCL's own calls were probed before the first of them, so their count is that of the other ranks."""
        self.rows: Rows = []
        self.seen = self.called_at = 0.0

    @property
    def is_counted(self) -> bool:
        return self._guard.is_on and any(one.has_any for one in self._probes.values())

    def update(self, rows: Rows, now: float, span_s: float, *, has_accelerator: bool) -> None:
        count = sum(calls.count for _, calls in rows)
        self._guard.update((count - self._count) / max(span_s, 0.1), now)
        self.called_at = max((calls.at_ns / 1e9 for _, calls in rows), default=0.0)
        self._attached_at = (self._attached_at or now) if self.is_counted else 0.0
        used = {group.library for group, _ in rows}
        if NCCL not in used or not self._guard.is_on:
            self._saw_all = self._guard.is_on and bool(self._probes[NCCL].attached) and now > self._attached_at
        # What was counted before a gap may be out of date.
        self.rows = [row for row in rows if row[1].at_ns / 1e9 > self._attached_at - span_s] if self.is_counted else []
        self._count = count
        wanted = {GLOO: True, TORCH_NCCL: has_accelerator, NCCL: has_accelerator and TORCH_NCCL not in used}
        for library, probes in self._probes.items():
            probes.want(LIBRARIES[library][1] if wanted[library] and self._guard.is_on else ())

    def calls(self) -> tuple[GroupCalls, ...]:
        """Returns the last call in each group. Gloo and NCCL do not name theirs, so only a sole one is matched."""
        is_torch = any(group.library == TORCH_NCCL for group, _ in self.rows)
        rows = [row for row in self.rows if not (is_torch and row[0].library == NCCL)]
        libraries = [group.library for group, _ in rows]

        def describe(group: maps.GroupKey, calls: maps.Calls) -> GroupCalls:
            is_known = group.library != NCCL or self._saw_all
            name = _NAMES.get(group.library) if is_known and libraries.count(group.library) == 1 else None
            return GroupCalls(
                kind=KIND_OF.get(calls.kind, "collective"),
                number=calls.number if is_known else None,
                group=f"{group.id:x}" if group.library == TORCH_NCCL else name,
                is_new=calls.count > USUAL_CALLS and not calls.kinds_before >> (calls.kind & 63) & 1,
            )

        return tuple(describe(*row) for row in sorted(rows, key=lambda row: -row[1].at_ns)[:MAX_GROUPS])

    def close(self) -> None:
        for probes in self._probes.values():
            probes.close()


class Collectives(SharedState):
    """Keeps the probes on the ranks of jobs that have several. With no such job, it loads nothing."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._program: BpfProgram | None = None
        self._ranks: dict[int, _CountedRank] = {}
        self._polling: dict[int, Uprobes] = {}
        self._load_at = 0.0

    def update(self, pids: Collection[int], with_accelerator: Collection[int], span_s: float) -> None:
        """Reads the counts of these ranks. Call it once a tick."""
        now = time.monotonic()
        if not (pids or self._ranks) or not (program := self._load(now)):
            return
        rows: defaultdict[int, Rows] = defaultdict(list)
        for row in self._groups.items():
            rows[row[0].tgid].append(row)
        for pid in pids:
            if pid not in self._ranks and len(self._ranks) < MAX_RANKS:
                self._ranks[pid] = _CountedRank(self._context, program, pid)
            if rank := self._ranks.get(pid):
                rank.seen = now
        for pid, rank in list(self._ranks.items()):
            if now - rank.seen > KEEP_GONE_S:
                self._ranks.pop(pid).close()
                for group, _ in rows[pid]:
                    self._groups.delete(group)
            else:
                rank.update(rows[pid], now, span_s, has_accelerator=pid in with_accelerator)

    def watch_tensors(self, pids: Collection[int]) -> None:
        """Probes the making of tensors in these ranks, and in no others. Call it once a tick."""
        for pid in self._polling.keys() - pids:
            self._polling.pop(pid).close()
        if pids and (program := self._load(time.monotonic())):
            for pid in pids:
                if pid not in self._polling:
                    self._polling[pid] = Uprobes(self._context, program, pid, TORCH_LIBRARY, TENSOR_TARGETS)
                self._polling[pid].want(TENSOR_TARGETS)

    def tensor_made_at(self, pid: int) -> float:
        """Returns when a rank was last seen to make a tensor, or 0."""
        return (self._tensors.get(pid) or 0) / 1e9 if self._program else 0.0

    def called_at(self, pid: int) -> float:
        """Returns when a rank last called a collective, or 0."""
        return self._ranks[pid].called_at if pid in self._ranks else 0.0

    def calls(self, pid: int) -> tuple[GroupCalls, ...] | None:
        """Returns a rank's last call in each group, the latest first, or None if they are not counted."""
        rank = self._ranks.get(pid)
        return rank.calls() if rank and rank.is_counted else None

    def close(self) -> None:
        self.watch_tensors(())
        while self._ranks:
            self._ranks.popitem()[1].close()

    def _load(self, now: float) -> BpfProgram | None:
        if self._program is None and now >= self._load_at:
            try:
                self._program = load_with_btf(self._context, "collectives", {})
                self._groups, self._tensors = self._program.map(maps.GROUPS), self._program.map(maps.TENSOR_MADE_AT)
            except Unavailable:  # the stacks then have to tell who waits
                self._load_at = now + RETRY_S
        return self._program
