"""Finds inference servers that do little, and makes one job of a server's HTTP process, engine and workers."""

from collections.abc import Collection, Iterable, Mapping

from stallwatch.probes.host import Host
from stallwatch.probes.jobs.discovery.backoff import Backoff
from stallwatch.probes.jobs.discovery.grouping import SUPERVISORS
from stallwatch.probes.jobs.discovery.locator import JobMembers, ProcessLocator
from stallwatch.probes.jobs.discovery.programs import FRAMEWORK_PAGES, ProgramCache
from stallwatch.probes.processes.listeners import listeners_of
from stallwatch.probes.processes.table import PF_FORKNOEXEC, Process, ProcessTable, with_descendants
from stallwatch.samples import Origin

# How the names of the programs start that run a server's workers, and of the workers that name themselves.
FRONTS = (
    *("vllm", "sglang", "tritonserver", "text-generation", "llama-server", "ollama", "lmdeploy", "trtllm-serve"),
    *("uvicorn", "gunicorn", "hypercorn", "granian", "fastapi"),
)
ENGINES = ("VLLM::", "sglang::")
LONGEST_PAUSE_TICKS = 64
MAX_LOOKS_PER_TICK = FORGET_EVERY_TICKS = 8


def name_of_server(programs: ProgramCache, rank: Process, processes: Mapping[int, Process]) -> str:
    """Returns the name of the program that a server was started as, such as `vllm` for `VLLM::EngineCore`."""
    above = (programs.of(one) for one in rank.ancestors() if one.pid in processes)
    return [programs.of(rank), *(one for one in above if one.has_framework or one.name.startswith(FRONTS))][-1].name


class ServerFinder:
    """Keeps track of the processes that belong to servers."""

    def __init__(self, host: Host, table: ProcessTable, locator: ProcessLocator, programs: ProgramCache) -> None:
        self._host, self._table, self._locator, self._programs = host, table, locator, programs
        self._looks: dict[Process, Backoff] = {}
        self._listens: dict[Process, Backoff | None] = {}
        """None once the process was seen to listen."""
        self._kept: dict[Process, Origin] = {}
        """The first process of each job that has answered requests, and how the job was found."""
        self._tick = 0

    def next_tick(self) -> None:
        self._tick += 1
        self._listens = {one: due for one, due in self._listens.items() if one.alive}
        self._kept = {one: origin for one, origin in self._kept.items() if one.alive}
        if self._tick % FORGET_EVERY_TICKS == 0:
            self._looks = {one: due for one, due in self._looks.items() if one.alive}

    def among(self, processes: Iterable[Process]) -> list[Process]:
        """Returns those that have a framework and listen. Each is looked at ever more rarely, and few in a tick."""
        found, looks = [], 0
        for process in processes:
            if not process.alive or ((backoff := self._looks.get(process)) and backoff.due > self._tick):
                continue
            if backoff is None:
                backoff = self._looks[process] = Backoff(pause=LONGEST_PAUSE_TICKS // 8)
            backoff.postpone(self._tick, LONGEST_PAUSE_TICKS)
            self._table.refresh(self._host, process.pid)
            if (process.stat.rss_pages or 0) < FRAMEWORK_PAGES:
                continue
            self._programs.read([process], [process.pid])
            if self._programs.of(process).has_framework and (self._is_listening(process) or self._front_of(process)):
                found.append(process)
            if (looks := looks + 1) == MAX_LOOKS_PER_TICK:
                break
        return found

    def join(self, jobs: list[JobMembers]) -> list[JobMembers]:
        """Returns the jobs, with those that work for one server's HTTP process made one with it."""
        joined = {job.id: job for job in jobs}
        for job in jobs:
            if job.id in joined and (root := self._root_of(job)) and (front := self._front_of(root)):
                whole = next((one for one in joined.values() if front.pid in one.processes), None)
                whole = whole or JobMembers(f"pid:{front.pid}", job.origin, {})
                whole.processes |= with_descendants([front])
                joined = {one.id: one for one in joined.values() if whole.processes.keys().isdisjoint(one.processes)}
                joined[whole.id] = whole
        return list(joined.values())

    def with_kept(self, jobs: list[JobMembers], serving: Collection[str]) -> list[JobMembers]:
        """Adds the servers that were found before, and are now idle or between two workers."""
        self._kept |= {root: job.origin for job in jobs if job.id in serving and (root := self._root_of(job))}
        kept = list(jobs)
        for root, origin in self._kept.items():
            processes = with_descendants([root])
            if all(processes.keys().isdisjoint(job.processes) for job in kept):
                kept.append(JobMembers(f"pid:{root.pid}", origin, processes))
        return kept

    def _root_of(self, job: JobMembers) -> Process | None:
        """Returns the process after which a job is named. A Slurm job or a pod has none, and is whole already."""
        kind, _, number = job.id.partition(":")
        return job.processes.get(int(number)) if kind == "pid" else None

    def _front_of(self, process: Process) -> Process | None:
        """Returns the topmost ancestor that is a server's program, or that listens and has the process as a worker."""
        front = None
        while (parent := process.parent) and self._may_be_front(parent):
            program = self._programs.of(process)
            is_worker = process.stat.flags & PF_FORKNOEXEC or program.is_spawned or process.name.startswith(ENGINES)
            if self._programs.of(parent).name.startswith(FRONTS) or (is_worker and self._is_listening(parent)):
                front = parent
            elif not is_worker:
                break
            process = parent
        return front

    def _may_be_front(self, process: Process) -> bool:
        program = self._programs.of(process)
        is_rank = program.in_group or program.has_peers
        is_shared = process.pid == 1 or program.is_shell or process.name.startswith(SUPERVISORS)
        return process.alive and not (is_rank or is_shared or process in self._locator.own_lineage)

    def _is_listening(self, process: Process) -> bool:
        backoff = self._listens.setdefault(process, Backoff())
        if backoff and backoff.due <= self._tick:
            backoff.postpone(self._tick, LONGEST_PAUSE_TICKS)
            if listeners_of(self._host, [process.pid]):
                self._listens[process] = None
        return self._listens[process] is None
