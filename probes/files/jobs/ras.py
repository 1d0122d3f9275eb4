"""Reads the reports of NCCL's RAS, as `ncclras` prints them in text or JSON.

RAS counts the collectives that each rank has launched. Ranks are often a few apart in a healthy job, so only a
difference that two reports share gives open calls in the `RankStates`.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Annotated, NamedTuple

import msgspec

from stallwatch.probes.files.jobs.documents import documents
from stallwatch.probes.files.jobs.names import MAX_RANKS, collective_name
from stallwatch.probes.files.log_times import time_of
from stallwatch.probes.files.reader import Block, CommandOutputReader, Reading, known
from stallwatch.samples.ranks import Call, Group, RankEnd, RankProgress, RankStates

# Reports that are closer than this may have met the same long step.
MIN_APART_S = 5
_JSON_START = re.compile(r'\{\s*"(?:nccl_version|communicators(?:_count)?|cuda_\w{1,20}|timestamp)"\s*:')
_GROUP_ROW = re.compile(r"(\d{1,6}) +\d+ +\d+ +[\d-]+ +(\d{1,6}) +\d+ +[A-Z]+ +[A-Z]")
_COMMUNICATOR = re.compile(r"#(\d{1,6})-\d+ \((\w{1,32})\) ([A-Z]+)")
_OPERATION = re.compile(r"Communicator ranks have different (?:(\w{1,32}) operation counts)?")
_LAUNCHED = r"(?:launched up to operation (\d{1,18})|not launched any)"
_RANKS = re.compile(rf"(\d{{1,6}}) ranks have {_LAUNCHED}")
_RANK = re.compile(rf"Rank (\d{{1,6}}) (?:(has) {_LAUNCHED}|--)")
_PROCESS = re.compile(r"[Pp]rocess (\d{1,9}) on node (\S{1,253})")
_MISSING_RANKS = re.compile(r"The missing ranks?: ([\d, ]+)")


class _Process(NamedTuple):
    host: str
    pid: int


@dataclass
class _Communicator:
    """Holds what one report says about one communicator. Its ranks are its own, and not the job's."""

    size: int
    source: str
    launched: defaultdict[str, dict[int, int]] = field(default_factory=lambda: defaultdict(dict))
    """By operation, the count of each rank that is listed."""
    unlisted: defaultdict[str, dict[int, int]] = field(default_factory=lambda: defaultdict(dict))
    """By operation and count, how many further ranks have it."""
    processes: dict[int, _Process] = field(default_factory=dict)
    missing: set[int] = field(default_factory=set)

    def counts(self, operation: str) -> dict[int, int]:
        """Returns each rank's count. Unlisted ranks get numbers past the size, unless they are all alike."""
        counts = dict(self.launched[operation])
        unlisted = {launched: ranks for launched, ranks in self.unlisted[operation].items() if ranks > 0}
        rest = [rank for rank in range(self.size) if rank not in counts and rank not in self.missing]
        numbers = iter(rest if list(unlisted.values()) == [len(rest)] else range(self.size, 2 * self.size))
        for launched, ranks in unlisted.items():
            counts.update((number, launched) for _, number in zip(range(ranks), numbers, strict=False))
        return counts

    @property
    def uneven(self) -> list[str]:
        """The operations in which its ranks differ."""
        return [one for one in self.launched if len({*self.launched[one].values(), *self.unlisted[one]}) > 1]


@dataclass
class _Report:
    """Holds the answer to one query."""

    source: str
    time: int | None = None
    world_size: int = 0
    communicators: dict[str, _Communicator] = field(default_factory=dict)
    dead: list[_Process] = field(default_factory=list)
    is_json: bool = False


class _Status(msgspec.Struct):
    unresponsive: bool = False
    considered_dead: bool = False


class _JsonRank(msgspec.Struct):
    rank: Annotated[int, msgspec.Meta(ge=0, lt=MAX_RANKS)]
    host: str = ""
    pid: Annotated[int, msgspec.Meta(ge=-1, lt=1 << 31)] = 0
    status: _Status = msgspec.field(default_factory=_Status)
    collective_counts: dict[str, Annotated[int, msgspec.Meta(ge=0, le=1 << 62)]] = {}


class _JsonCommunicator(msgspec.Struct):
    hash: str
    size: Annotated[int, msgspec.Meta(ge=0, le=MAX_RANKS)]
    secondary_hash: str = ""
    ranks: list[_JsonRank] = []
    missing_ranks: list[_JsonRank] = []


class _JsonReport(msgspec.Struct):
    communicators: list[_JsonCommunicator]
    timestamp: str = ""


def _of_json(given: _JsonReport, source: str) -> _Report:
    report = _Report(source, time_of(given.timestamp), is_json=True)
    for one in given.communicators:
        name = one.hash.removeprefix("0x").zfill(16)
        communicator = _Communicator(one.size, source)
        report.communicators[name + one.secondary_hash if name in report.communicators else name] = communicator
        for rank in (*one.ranks, *one.missing_ranks):
            communicator.processes[rank.rank] = process = _Process(rank.host, rank.pid)
            for operation, launched in rank.collective_counts.items():
                communicator.launched[operation][rank.rank] = launched
            if rank.status.unresponsive or rank.status.considered_dead:
                communicator.missing.add(rank.rank)
            if rank.status.considered_dead:
                report.dead.append(process)
    processes = {process for one in report.communicators.values() for process in one.processes.values()}
    report.world_size = max([len(processes), *(one.size for one in given.communicators)])
    return report


class _TextReports:
    """Parses the text form, line by line."""

    def __init__(self, time: int | None) -> None:
        self.reports: list[_Report] = []
        self._time = time
        self._sizes: dict[str, int] = {}
        self._communicator: _Communicator | None = None
        self._section = self._operation = ""
        self._launched = 0
        self._silent: list[_Process] = []

    def take(self, line: str, source: str) -> None:
        if line == "Job summary" or (line.startswith("Communicators...") and self._section != "summary"):
            self.reports.append(_Report(source, self._time))
            self._time, self._sizes, self._communicator, self._silent = None, {}, None, []
            self._section = "summary" if line == "Job summary" else ""
        elif (time := time_of(line)) is not None:
            self._time = time
        elif self.reports:
            self._take_in(self.reports[-1], line, source)

    def _take_in(self, report: _Report, line: str, source: str) -> None:
        if self._section == "summary" and re.fullmatch(r"(?:\d+ +){2,4}\d{1,6}", line):
            report.world_size = int(line.split()[-1])
        elif line.startswith("Communicators...") or line in ("DEAD", "INCOMPLETE", "TIMEOUT", "Warnings"):
            self._section, self._communicator = line, None
        elif row := _GROUP_ROW.match(line):
            self._sizes[row[1]] = min(int(row[2]), MAX_RANKS)
            report.world_size = max(report.world_size, int(row[2]))
        elif title := _COMMUNICATOR.match(line):
            new = _Communicator(self._sizes.get(title[1], 0), source)
            self._communicator = report.communicators.setdefault(title[2], new)
            self._section, self._operation = title[3], ""
        elif self._communicator:
            self._take_detail(self._communicator, line)
        elif self._section in ("DEAD", "INCOMPLETE") and (process := _PROCESS.match(line)):
            self._silent.append(_Process(process[2], int(process[1])))
            report.dead += self._silent[-1:] if self._section == "DEAD" else []

    def _take_detail(self, communicator: _Communicator, line: str) -> None:
        if operation := _OPERATION.match(line):
            self._operation = operation[1] or ""
        elif missing := _MISSING_RANKS.match(line):  # NCCL 2.24 names their processes only further up
            ranks = list(map(int, re.findall(r"\d{1,6}", missing[1])))
            communicator.missing.update(ranks)
            if len(ranks) == len(self._silent) == 1:
                communicator.processes[ranks[0]] = self._silent[0]
        elif self._operation and (several := _RANKS.match(line)):
            self._launched = int(several[2] or 0)
            communicator.launched.setdefault(self._operation, {})
            communicator.unlisted[self._operation][self._launched] = int(several[1])
        elif one := _RANK.match(line):
            rank = int(one[1])
            if process := _PROCESS.search(line):
                communicator.processes[rank] = _Process(process[2], int(process[1]))
            if self._section == "INCOMPLETE":
                communicator.missing.add(rank)
            elif self._operation:
                communicator.launched[self._operation][rank] = int(one[3] or 0) if one[2] else self._launched
                if not one[2] and self._launched in (unlisted := communicator.unlisted[self._operation]):
                    unlisted[self._launched] -= 1


class _Numbers:
    """Finds the global number of a communicator's rank, through a communicator that holds the whole job."""

    def __init__(self, report: _Report) -> None:
        self._unknown = count(-1, -1)
        wholes = (one for one in report.communicators.values() if one.size == report.world_size)
        self._whole = next(wholes, None)
        self._world_size = report.world_size
        self.of_process = {one: rank for rank, one in self._whole.processes.items()} if self._whole else {}

    def of(self, communicator: _Communicator, rank: int) -> int:
        process = communicator.processes.get(rank)
        if communicator is not self._whole and process in self.of_process:
            return self.of_process[process]
        number = rank if rank < communicator.size == self._world_size else next(self._unknown)
        if process:
            self.of_process.setdefault(process, number)
        return number


def _behind(communicator: _Communicator) -> set[_Process]:
    behind: set[_Process] = set()
    for operation in communicator.uneven:
        launched = communicator.launched[operation]
        least = min([*launched.values(), *communicator.unlisted[operation]])
        behind.update(one for rank, one in communicator.processes.items() if launched.get(rank) == least)
    return behind


def _nearest_the_root(stuck: dict[str, _Communicator]) -> dict[str, _Communicator]:
    """Leaves out the communicators whose late ranks may only wait in another, where the text does not list them.

    The rank that all wait for is late in the most communicators.
    """
    behind = {name: _behind(one) for name, one in stuck.items()}
    times_late = Counter(process for processes in behind.values() for process in processes)
    most, nearest = max(times_late.values(), default=0), dict[_Process, str]()
    for name in sorted(behind, key=lambda name: len(behind[name])):
        for process in behind[name]:
            if times_late[process] == most:
                nearest.setdefault(process, name)
    kept = set(nearest.values())
    return {name: one for name, one in stuck.items() if name in kept or one.missing or not kept}


def _is_unchanged(now: _Communicator, before: _Communicator | None) -> bool:
    if before is None or now.missing != before.missing:
        return False
    operations = now.launched.keys() & before.launched.keys()
    is_even_alike = set(now.uneven) == set(before.uneven)
    return is_even_alike and all(now.counts(one) == before.counts(one) for one in operations)


def _waits(stuck: dict[str, _Communicator], numbers: _Numbers) -> tuple[list[Group], list[RankProgress]]:
    """Returns a group for each operation in which ranks differ. Those that are ahead wait for those that are not."""
    groups, sources = list[Group](), dict[int, str]()
    entered: defaultdict[int, dict[str, int]] = defaultdict(dict)
    calls: defaultdict[int, list[Call]] = defaultdict(list)
    unresponsive: set[int] = set()
    for name, communicator in stuck.items():
        source = communicator.source
        for operation in communicator.uneven:
            counts = {numbers.of(communicator, rank): one for rank, one in communicator.counts(operation).items()}
            group, least = f"{name} {operation}", min(counts.values(), default=0)
            groups.append(Group(group, ranks=tuple(counts)))
            call = Call(group, least + 1, collective_name(operation), source=source)
            for rank, launched in counts.items():
                entered[rank][group], sources[rank] = launched, source
                calls[rank] += [call] if launched > least else []
        for rank in (numbers.of(communicator, rank) for rank in communicator.missing):
            unresponsive.add(rank)
            sources[rank] = source
    return groups, [
        RankProgress(rank, entered[rank], tuple(calls[rank]), is_unresponsive=rank in unresponsive, source=source)
        for rank, source in sources.items()
    ]


def _deaths(report: _Report, numbers: _Numbers) -> Iterator[RankEnd]:
    for communicator in report.communicators.values():
        for rank in communicator.missing:
            numbers.of(communicator, rank)
    for process in dict.fromkeys(report.dead):
        number = numbers.of_process.get(process, -1)
        rank_if_known = number if number >= 0 else None
        yield RankEnd(rank_if_known, pid=process.pid, host=process.host, cause="unreachable", source=report.source)


def _states(reports: Sequence[_Report]) -> RankStates:
    """Returns what the last of one job's reports shows, given the earlier ones."""
    *earlier, last = reports
    if last.time is not None:
        earlier = [one for one in earlier if one.time is None or last.time - one.time >= MIN_APART_S]
    before = earlier[-1].communicators if earlier else {}
    unchanged = {name: one for name, one in last.communicators.items() if _is_unchanged(one, before.get(name))}
    changed = [name for name, one in before.items() if name not in unchanged and not one.missing]
    # While any count rises, the job runs. Some programs leave a communicator uneven for long.
    is_moving = any(name not in last.communicators or not last.communicators[name].missing for name in changed)
    stuck = {name: one for name, one in unchanged.items() if one.missing or (one.uneven and not is_moving)}
    numbers = _Numbers(last)
    groups, progress = _waits(stuck if last.is_json else _nearest_the_root(stuck), numbers)
    ends = tuple(_deaths(last, numbers))
    since = earlier[-1].time if earlier else None
    return RankStates(
        source=last.source,
        world_size=min(last.world_size, MAX_RANKS) or None,
        hosts={rank: process.host for process, rank in numbers.of_process.items() if process.host},
        pids={rank: process.pid for process, rank in numbers.of_process.items()},
        groups=tuple(groups),
        progress=tuple(progress),
        is_stuck=bool(stuck),
        stuck_s=last.time - since if stuck and last.time is not None and since is not None else None,
        is_moving=is_moving and not stuck,
        ends=ends or None,
    )


def _by_job(reports: Iterable[_Report]) -> list[list[_Report]]:
    """Groups the reports that share a communicator. One that names none, as a clean text does, follows the last."""
    jobs: list[list[_Report]] = []
    job_of: dict[str, list[_Report]] = {}
    for report in reports:
        job = next((job_of[name] for name in report.communicators if name in job_of), None)
        is_like_last = jobs and jobs[-1][-1].world_size == report.world_size
        if job is None and is_like_last and not (report.communicators and jobs[-1][-1].communicators):
            job = jobs[-1]
        if job is None:
            jobs.append(job := [])
        job.append(report)
        job_of.update(dict.fromkeys(report.communicators, job))
    return jobs


class Ras(CommandOutputReader):
    """Reads each report in a file. `states_of` compares them, also with those in other files."""

    kind = "NCCL RAS report"
    command = "`ncclras -v`, twice and a minute apart"
    of_node = False
    marks = ("Job summary", "Communicators...", '"communicators"', '"collective_counts"')
    start = re.compile(
        r"NCCL version \S{1,40} compiled with|Job summary\n|Communicators\.\.\. "
        r'|\{(?=[^{}]{0,1200}"communicators(?:_count)?")'
    )

    _first_time: int | None = None
    """The time that `date` printed before the first report."""

    def feed(self, block: Block) -> None:
        if not self._parts and (match := self.start.search(block.text)):
            self._first_time = time_of(block.text[max(0, match.start() - 200) : match.start()])
        super().feed(block)

    def parse(self) -> Reading | None:
        text = _TextReports(self._first_time)
        for number, line in self.lines():
            text.take(line.strip(), self.cite(number))
        reports = [report for report in text.reports if report.world_size]
        reports += (_of_json(one, self.name) for _, one in documents(self.whole_text(), _JSON_START, _JsonReport))
        if not reports:
            return None
        return Reading(known(reports=len(reports), ranks=reports[-1].world_size), records=list(reports))

    @classmethod
    def needs_another_run(cls, readings: Sequence[Reading]) -> bool:
        return sum(len(reading.records) for reading in readings) < 2

    @classmethod
    def states_of(cls, readings: Sequence[Reading]) -> list[RankStates]:
        reports = [one for reading in readings for one in reading.records if isinstance(one, _Report)]
        if all(report.time is not None for report in reports):
            reports.sort(key=lambda report: report.time or 0)
        return list(map(_states, _by_job(reports)))
