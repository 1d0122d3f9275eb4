"""Reads the stacks that `py-spy dump` prints, in text or JSON, of any number of processes and at any number of times.

It gives a `RankStates` with the stack of each rank's main thread. Launchers and data loaders' workers are left out.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Annotated

import msgspec

from stallwatch.probes.files.jobs.documents import documents
from stallwatch.probes.files.jobs.names import MAX_RANKS, CodeFrame, own_line, rank_in_path
from stallwatch.probes.files.reader import Block, CommandOutputReader, Reading, known
from stallwatch.samples.ranks import RankStack, RankStates

MAX_FRAMES = 256
_PROCESS = re.compile(r"Process (\d{1,9}): (.*)")
_THREAD = re.compile(r'Thread (\w{1,20})(?: \(([a-z+]{1,12})\))?(?:: "(.*)")?$')
_FRAME = re.compile(r"(\S.{0,300}?) \(([^()]{1,1000}?)(?::(\d{1,9}))?\)$")
_RANK_OPTION = re.compile(r"(?:--(?:global[_-])?rank[= ]|\bRANK=)(\d{1,6})\b")
_LOCAL_RANK_OPTION = re.compile(r"--local[_-]rank[= ](\d{1,6})\b")
_RANK_IN_HEADING = re.compile(r"(?<![a-z_-])(?<!local )rank[ _=:]{0,2}(\d{1,6})(?!\d)", re.IGNORECASE)
_JSON_START = re.compile(r'\[\s*\{\s*"(?:pid|thread_id|thread_name|os_thread_id|active|frames)"\s*:')
_HELPER = re.compile(
    r"_worker_loop \(|\((?:launcher/(?:api|launch|runner)|distributed/(?:run|launch)|commands/launch)\.py"
    r"|\((?:\w+/)?(?:resource_tracker|subproc_pool|forkserver)\.py:\d+\)$|start_processes \(\w+/spawn\.py:\d+\)\njoin "
)


@dataclass
class _Thread:
    is_main: bool
    is_blocked: bool
    frames: list[CodeFrame] = field(default_factory=list)
    """The innermost first."""


@dataclass
class _Process:
    """Holds one dump of one process."""

    pid: int
    source: str
    host: str | None = None
    rank: int | None = None
    local_rank: int | None = None
    threads: list[_Thread] = field(default_factory=list)

    @property
    def main(self) -> _Thread | None:
        named = (one for one in self.threads if one.is_main)
        outermost = (
            one for one in self.threads if one.frames and one.frames[-1].name in ("<module>", "_run_module_as_main")
        )
        return next(named, None) or next(outermost, None)

    @property
    def frames(self) -> list[CodeFrame]:
        """Those of its main thread, the outermost first."""
        return self.main.frames[MAX_FRAMES - 1 :: -1] if self.main else []

    @property
    def may_be_rank(self) -> bool:
        return bool(self.frames) and not _HELPER.search("\n".join(frame.text for frame in self.frames))


_Number = Annotated[int, msgspec.Meta(ge=-1, lt=1 << 31)]


class _JsonFrame(msgspec.Struct):
    name: str
    filename: str
    line: _Number = 0


class _JsonThread(msgspec.Struct):
    pid: _Number
    frames: list[_JsonFrame]
    os_thread_id: int | None = None
    thread_name: str | None = None
    active: bool = True


def _number(pattern: re.Pattern[str], text: str) -> int | None:
    match = pattern.search(text)
    return int(match[1]) if match and int(match[1]) < MAX_RANKS else None


def _stack(looks: Sequence[_Process], rank: int | None) -> RankStack:
    last, frames = looks[-1], looks[-1].frames
    python_frames = [[frame for frame in one.frames if frame.path.endswith(".py")] for one in looks[-2:]]
    return RankStack(
        rank=rank,
        pid=last.pid,
        host=last.host,
        frames=tuple(frame.text for frame in frames),
        line=own_line(frames),
        is_blocked=all(one.main and one.main.is_blocked for one in looks[-2:]),
        looks=len(looks),
        has_moved=python_frames[0] != python_frames[-1],
        source=last.source,
    )


class PySpy(CommandOutputReader):
    """Reads each process in a file. `states_of` numbers the ranks, and compares the dumps of each process."""

    kind = "py-spy dump"
    command = "`py-spy dump --pid PID` of each rank, twice and a minute apart"
    marks = ("Python v3", '"MainThread"', '"owns_gil"')
    start = re.compile(
        r"Process \d{1,9}: (?=[^\n]*\n[^P]{0,300}Python v)|Thread \w{1,20} \((?:active|idle)"
        r'|\[(?=\s*\{\s*"|[^\n\[]{0,300}\n[^\n]{0,300}\{[^\n]{0,300}\n[^\n]{0,300}"pid")'
    )
    _heading = ""
    """The line above the first dump."""

    def feed(self, block: Block) -> None:
        if not self._parts and (match := self.start.search(block.text)):
            self._heading = block.text[max(0, match.start() - 200) : match.start()].rstrip().rpartition("\n")[2]
        super().feed(block)

    def _of_text(self) -> Iterator[_Process]:
        process, heading, thread = None, self._heading, None
        for number, line in self.lines():
            bare = line.strip()
            if title := _PROCESS.match(bare):
                rank = _number(_RANK_OPTION, title[2])
                rank = _number(_RANK_IN_HEADING, heading) if rank is None else rank
                local_rank = _number(_LOCAL_RANK_OPTION, title[2])
                yield (process := _Process(int(title[1]), self.cite(number), None, rank, local_rank))
                heading, thread = "", None
            elif title := _THREAD.match(bare):
                if process is None:
                    yield (process := _Process(int(title[1]) if title[1].isdecimal() else 0, self.cite(number)))
                is_main = title[3] == "MainThread" or title[1] == str(process.pid)
                process.threads.append(thread := _Thread(is_main, title[2] == "idle"))
            elif thread and (frame := _FRAME.match(bare)) and not re.match(r"\w+: ", bare):  # that is a local variable
                thread.frames.append(CodeFrame(frame[1], frame[2], int(frame[3] or 0)))
            elif bare and line == bare:
                heading, thread = bare if not bare.startswith(("Python v", "Parent ")) else "", None

    def _of_json(self) -> Iterator[_Process]:
        for _, given in documents(self.whole_text(), _JSON_START, list[_JsonThread]):
            processes: dict[int, _Process] = {}
            for one in given:
                frames = [CodeFrame(frame.name, frame.filename, frame.line) for frame in one.frames]
                thread = _Thread(one.thread_name == "MainThread" or one.os_thread_id == one.pid, not one.active, frames)
                processes.setdefault(one.pid, _Process(one.pid, self.name)).threads.append(thread)
            yield from processes.values()

    def parse(self) -> Reading | None:
        processes = [one for one in [*self._of_text(), *self._of_json()] if any(its.frames for its in one.threads)]
        ranks = [one for one in processes if one.may_be_rank]
        if len({one.pid for one in ranks}) == 1 and (named := rank_in_path(self.name)) is not None:
            for one in ranks:
                one.rank = named if one.rank is None else one.rank
        facts = known(dumps=len(processes), processes=len({one.pid for one in processes}))
        return Reading(facts, records=list(ranks)) if processes else None

    @classmethod
    def needs_another_run(cls, readings: Sequence[Reading]) -> bool:
        return all(stack.looks < 2 for states in cls.states_of(readings) for stack in states.stacks)

    @classmethod
    def states_of(cls, readings: Sequence[Reading]) -> list[RankStates]:
        looks: defaultdict[tuple[object, ...], list[_Process]] = defaultdict(list)
        for reading in readings:
            for one in (one for one in reading.records if isinstance(one, _Process)):
                one.host = reading.host
                if one.rank is None and len(reading.records) == 1:
                    one.rank = _number(re.compile(r"^(?:task |rank)(\d{1,6})$"), reading.label or "")
                looks[reading.host, reading.label, one.pid, one.rank].append(one)
        lasts = [its[-1] for its in looks.values()]
        # Local ranks are global ones on a single node. A number that two processes have is not a global one.
        is_one_node = len({one.host for one in lasts}) == 1 and all(one.rank in (None, one.local_rank) for one in lasts)
        numbers = [one.local_rank if one.rank is None and is_one_node else one.rank for one in lasts]
        are_unique = all(times == 1 for rank, times in Counter(numbers).items() if rank is not None)
        stacks = (_stack(its, rank if are_unique else None) for its, rank in zip(looks.values(), numbers, strict=True))
        return [RankStates(source=lasts[0].source, stacks=tuple(stacks))] if lasts else []
