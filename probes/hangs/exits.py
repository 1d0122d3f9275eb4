"""Gives the `Exits` sample: how and when the ranks of jobs have ended, and who asked them to.

It reads the tracepoints `sched_process_exit`, `signal_generate` and `signal_deliver`, through `exits.bpf.c`.
"""

import time
from dataclasses import dataclass, field

from msgspec.structs import replace

from stallwatch.probes.bpf import maps
from stallwatch.probes.bpf.kernel import Map
from stallwatch.probes.bpf.loader import load_with_btf, require_bpf
from stallwatch.probes.bpf.program import BpfProgram, c_text
from stallwatch.probes.hangs.collectives import Collectives
from stallwatch.probes.probe import Context, Probe, SharedState
from stallwatch.probes.processes.table import is_dumping_core, read_stat
from stallwatch.samples import Exits, Job, JobExits, Jobs, Pauses, RankExit, Steps, StopRequest
from stallwatch.samples.exits import WorkerDeath

# An ended rank is reported for so long.
KEEP_S = 30.0
MAX_RANKS, MAX_LAUNCHERS = 256, 8
# Who else was asked to end, and who left first, is known for sure only after this time.
SETTLED_S = 0.5
HOOKS = ("on_signal", "on_delivery", "on_exit")
_NO_NEWS = maps.Fate()


class ExitState(SharedState):
    """Lets the daemon see between two ticks whether a rank has failed."""

    fates: Map[int, maps.Fate] | None = None
    read_at = 0.0

    def has_news(self) -> bool:
        """Tells whether the next tick may show a crash that the last one could not."""
        rows = self.fates.items() if self.fates else ()
        failed_ns = (fate.crashed_ns or fate.ended_ns for _, fate in rows if fate.code)
        return max(failed_ns, default=0) / 1e9 > self.read_at - SETTLED_S


@dataclass
class _Members:
    """Holds the processes of one job whose ends are watched for."""

    ranks: dict[int, RankExit] = field(default_factory=dict)
    above: dict[int, set[int]] = field(default_factory=dict)
    """The launchers of each rank."""
    pids: frozenset[int] = frozenset()
    seen: float = 0.0

    @property
    def launchers(self) -> set[int]:
        return {pid for pids in self.above.values() for pid in pids}

    def forget_ended(self, now: float) -> None:
        """Drops the ranks whose run has long ended. Those of one run go together, or a victim would seem first."""
        ends = [(rank.seen, rank.ended or now) for rank in self.ranks.values() if rank.ended or rank.crashed]

        def last_news(rank: RankExit) -> float:
            return max(ended for seen, ended in ends if seen <= max(rank.ended, rank.seen)) if rank.ended else self.seen

        self.ranks = {pid: rank for pid, rank in self.ranks.items() if now - last_news(rank) < KEEP_S}
        self.above = {pid: above for pid, above in self.above.items() if pid in self.ranks}


class ExitsProbe(Probe):
    """Watches the ranks of each job that uses a framework or an accelerator. With no such job, it loads nothing."""

    name = "exits"
    yields = Exits
    needs = (Jobs, Steps, Pauses)
    loader = "ebpf, libbpf"
    deadline_s = 2.0  # the tick that meets the first job loads the program

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        require_bpf(context, "libbpf")
        self._state, self._collectives = context.shared(ExitState), context.shared(Collectives)
        self._program: BpfProgram | None = None
        self._fates: Map[int, maps.Fate] | None = None
        self._jobs: dict[str, _Members] = {}
        self._watched: set[int] = set()

    def read(self, span_s: float | None) -> Exits:
        now, jobs = time.monotonic(), [job for job in self.jobs if job.has_framework or job.gpus]
        if not (jobs or self._jobs):
            return Exits()
        table = self._fates or self._load()
        fates = dict(table.items())
        for job in jobs:
            self._add(job, fates, now)
        for job_id, members in self._jobs.items():
            members.seen = now if any(job.id == job_id for job in self.jobs) else members.seen
            ranks = (
                _with_fate(self._with_count(rank), fates.get(rank.pid), members) for rank in members.ranks.values()
            )
            members.ranks = {rank.pid: rank for rank in map(self._with_dump, ranks)}
            members.forget_ended(now)
        self._jobs = {job_id: members for job_id, members in self._jobs.items() if members.ranks}
        wanted = {pid for members in self._jobs.values() for pid in (*members.ranks, *members.launchers)}
        for pid in wanted - self._watched:
            table.set(pid, _NO_NEWS)
        for pid in self._watched - wanted:
            table.delete(pid)
        self._watched, self._state.read_at = wanted, now
        failed = (
            JobExits(id=job_id, ranks=tuple(members.ranks.values()), launcher_asked=_launcher_asked(members, fates))
            for job_id, members in self._jobs.items()
            if any(rank.has_failed for rank in members.ranks.values())
        )
        found = tuple(failed)
        return Exits(
            source="sched_process_exit", jobs=found, unix_offset_s=time.time() - time.monotonic() if found else 0.0
        )

    def close(self) -> None:
        self._state.fates = None
        if self._program:
            self._program.close()

    def _with_dump(self, rank: RankExit) -> RankExit:
        if not rank.crashed or rank.ended or rank.dumps_core:
            return rank
        return replace(rank, dumps_core=is_dumping_core(self.host.text(f"/proc/{rank.pid}/status")))

    def _load(self) -> Map[int, maps.Fate]:
        self._program = program = load_with_btf(self.context, "exits", {})
        for function in HOOKS:
            program.attach(function)
        self._fates, self._state.fates = program.map(maps.FATES), program.map(maps.FATES)  # one for each thread
        return self._fates

    def _add(self, job: Job, fates: dict[int, maps.Fate], now: float) -> None:
        """Notes a job's current ranks. The processes above them are its launchers, and no ranks."""
        members, steps = self._jobs.setdefault(job.id, _Members()), self.latest(Steps)
        members.pids = frozenset(job.pids) | members.launchers | members.ranks.keys()
        stepping = {rank.pid for one in (steps.jobs if steps else ()) for rank in one.ranks if rank.counted_by}
        for rank in job.ranks:
            if rank.pid not in members.ranks:
                if rank.pid in members.launchers or len(members.ranks) >= MAX_RANKS:
                    continue
                members.ranks[rank.pid] = RankExit(pid=rank.pid, seen=now)
                members.above[rank.pid] = self._above(rank.pid, members.pids)
            known = members.ranks[rank.pid]
            # A server's helper, such as a converter of uploads, may fail and leave the server running.
            serves = job.serves and (bool(rank.accelerators) or not members.above[rank.pid])
            members.ranks[rank.pid] = replace(
                known,
                rank=known.rank if rank.rank is None else rank.rank,
                has_stepped=known.has_stepped or rank.pid in stepping or serves,
                accelerators=rank.accelerators or known.accelerators,
            )
        for pid in members.ranks.keys() - {rank.pid for rank in job.ranks}:
            known, has_ended = members.ranks[pid], pid in fates and (fates[pid].ended_ns or fates[pid].crashed_ns)
            if not (has_ended or known.has_stepped) and (known.rank is None or pid in members.launchers):
                del members.ranks[pid]  # it only stood in for ranks that had yet to start

    def _with_count(self, rank: RankExit) -> RankExit:
        calls = self._collectives.calls(rank.pid) or ()
        return replace(rank, collectives=calls[0].number) if len(calls) == 1 else rank

    def _above(self, pid: int, within: frozenset[int]) -> set[int]:
        found: set[int] = set()
        while len(found) < MAX_LAUNCHERS and (stat := read_stat(self.host, pid)) and stat.parent in within - found:
            found.add(pid := stat.parent)
        return found


def _request(fate: maps.Fate | None, members: _Members) -> StopRequest | None:
    if not (fate and fate.asked_ns):
        return None
    return StopRequest(
        at=fate.asked_ns / 1e9,
        signal=fate.asked_signal,
        sender=fate.sender,
        sender_name=c_text(fate.sender_name),
        from_job=fate.sender in members.pids,
    )


def _launcher_asked(members: _Members, fates: dict[int, maps.Fate]) -> StopRequest | None:
    requests = (_request(fates.get(pid), members) for pid in members.launchers - members.ranks.keys())
    return max(filter(None, requests), key=lambda request: request.at, default=None)


def _dead_worker(fate: maps.Fate) -> WorkerDeath | None:
    at, is_oom = fate.worker_died_ns / 1e9, bool(fate.worker_out_of_memory)
    return WorkerDeath(pid=fate.worker, at=at, signal=fate.worker_signal, out_of_memory=is_oom) if at else None


def _with_fate(rank: RankExit, fate: maps.Fate | None, members: _Members) -> RankExit:
    if fate is None or rank.ended or fate == _NO_NEWS:
        return rank
    left, crashed, ended = (at_ns / 1e9 or None for at_ns in (fate.left_ns, fate.crashed_ns, fate.ended_ns))
    died = crashed or ended
    return replace(
        rank,
        left=left if left and (died or left) - left < KEEP_S else died,
        crashed=crashed,
        ended=ended,
        status=fate.code >> 8 & 0xFF,
        signal=fate.code & 0x7F,
        out_of_memory=bool(fate.out_of_memory),
        asked=_request(fate, members),
        worker=_dead_worker(fate),
    )
