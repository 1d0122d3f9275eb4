"""Reads one rank's dump of PyTorch's Flight Recorder, as a pickle or as JSON.

It gives a `RankStates` with the rank's open calls, the last few before them, and the members of its groups.
"""

import io
import math
import re
from collections import Counter
from contextlib import suppress
from functools import lru_cache
from typing import Annotated, Any, BinaryIO

import msgspec
import webencodings

from stallwatch.probes.files.jobs import names
from stallwatch.probes.files.jobs.plain_pickle import load_plain
from stallwatch.probes.files.reader import ByteReader, CommandOutputReader, Reading, known
from stallwatch.samples.ranks import WORLD, Call, Group, RankProgress, RankStates
from stallwatch.text import size

MAX_BYTES = 32 << 20
# Each list or dict takes a byte or two in the file, and some sixty in memory.
MAX_CONTAINERS = 3_000_000
MAX_ENTRIES, MAX_GROUPS = 100_000, 1024
# How many of each group's calls are kept. A mismatch lies at the first open one, or just before it.
MAX_OPEN, MAX_DONE = 16, 4
MAX_FRAMES, MAX_TENSORS, MAX_DIMENSIONS = 200, 64, 16
_KEYS = "version|entries|pg_config|pg_status|nccl_version|comm_lib_version|nccl_comm_state"
_JSON_START = re.compile(rf'[^{{]{{0,500}}(?<!out P )(?<!err P )\{{\s*"(?:{_KEYS})"\s*:')
_PICKLE_START = re.compile(rb"\x80[\x02-\x05].{0,24}(?:%b)" % _KEYS.encode(), re.DOTALL)
_OWN_KEY = re.compile(rb"pg_config|pg_status|profiling_name|seq_id")
_LAST_NUMBER = re.compile(r"(?<!\d)(\d{1,6})(?:\.[a-z][a-z\d]*)*$", re.IGNORECASE)
_PEER = re.compile(r" \d{1,6}(?:->|<-)(\d{1,6})$")

_Number = Annotated[int, msgspec.Meta(ge=-(1 << 63), le=(1 << 63) - 1)]
_Name = Annotated[str, msgspec.Meta(max_length=1000)]


class _Entry(msgspec.Struct, gc=False):
    profiling_name: _Name = ""
    process_group: str | list[str] | None = None
    """Its name, or a list of its name and description."""
    pg_id: _Number = 0
    collective_seq_id: _Number | None = None
    seq_id: _Number = 0
    """Up to PyTorch 2.3, which counts sends and receives with the collectives."""
    p2p_seq_id: _Number = 0
    is_p2p: bool = False
    state: _Name = ""
    retired: bool = False
    time_created_ns: Annotated[float, msgspec.Meta(ge=-1e19, le=1e19)] = 0
    timeout_ms: _Number = 0
    input_sizes: Any = None
    input_dtypes: Any = None
    frames: Any = None

    @property
    def group(self) -> str:
        name = (
            self.process_group[0] if self.process_group and isinstance(self.process_group, list) else self.process_group
        )
        return str(name or self.pg_id)[: names.MAX_NAME_CHARS]

    @property
    def number(self) -> int:
        return self.seq_id if self.collective_seq_id is None else self.collective_seq_id


class _Config(msgspec.Struct):
    desc: str | None = None
    ranks: str = ""


class _Status(msgspec.Struct):
    last_enqueued_collective: _Number = -1
    last_completed_collective: _Number = -1


class _Dump(msgspec.Struct):
    version: _Name = ""
    entries: Annotated[list[_Entry], msgspec.Meta(max_length=MAX_ENTRIES)] = []
    pg_config: Any = None
    pg_status: Annotated[dict[str, _Status], msgspec.Meta(max_length=MAX_GROUPS)] = {}


class _Frame(msgspec.Struct):
    name: str = ""
    filename: str = ""
    line: _Number = 0


def _decoded(data: bytes) -> _Dump:
    """Returns the dump in these bytes. JSON gives some of its numbers as strings."""
    if len(data) > MAX_BYTES:
        raise ValueError(f"a dump may have {size(MAX_BYTES)}")
    if data.count(b"]") + data.count(b"}") > MAX_CONTAINERS:
        raise ValueError(f"a dump may hold {MAX_CONTAINERS:,} lists and dicts")
    if _PICKLE_START.match(data):
        return msgspec.convert(load_plain(data), _Dump, strict=False)
    text = _as_text(data).replace("\n", "").replace("\r", "")  # a terminal may have wrapped its one line
    return msgspec.json.decode(text[text.find("{") : text.rfind("}") + 1], type=_Dump, strict=False)


def _as_text(data: bytes) -> str:
    return webencodings.decode(data, "utf-8")[0]


@lru_cache(maxsize=64)
def _members(listed: str) -> tuple[int, ...]:
    """Returns the ranks in a list that is written as a string. The dumps of a large job share the result."""
    if len(listed) > 8 * names.MAX_RANKS:
        raise ValueError(f"a group may have {names.MAX_RANKS:,} ranks")
    members = tuple(map(int, re.findall(r"\d{1,9}", listed)))
    if max(members, default=0) >= names.MAX_RANKS:
        raise ValueError(f"a job may have {names.MAX_RANKS:,} ranks")
    return members


def _groups(dump: _Dump) -> dict[str, Group]:
    """Returns the groups by their names in the dump. The parts of one split may share a name, so ours differ."""
    configs = dump.pg_config if isinstance(dump.pg_config, dict) else {}
    configs = {
        name: one for name, one in configs.items() if isinstance(one, dict) and isinstance(one.get("ranks"), str)
    }
    if len(configs) > MAX_GROUPS or sum(len(one["ranks"]) for one in configs.values()) > MAX_BYTES // 4:
        raise ValueError("it lists more groups or members than any job has")
    groups = {}
    for name, config in msgspec.convert(configs, dict[_Name, _Config]).items():
        members = _members(config.ranks)
        own_name = f"{name}@{members[0]}" if members and name != names.DEFAULT_GROUP else names.group_name(name)
        description = None if config.desc == "undefined" else (config.desc or "")[: names.MAX_NAME_CHARS]
        groups[name] = Group(own_name, description or None, members)
    return groups


def _elements(sizes: Any) -> int | None:
    """Returns the number of elements in tensors of these shapes, or None if they are no shapes."""
    if not (isinstance(sizes, list) and 0 < len(sizes) <= MAX_TENSORS):
        return None
    if not all(isinstance(shape, list) and len(shape) <= MAX_DIMENSIONS for shape in sizes):
        return None
    try:
        total = sum(map(math.prod, msgspec.convert(sizes, list[list[_Number]], strict=False)))
    except msgspec.ValidationError:
        return None
    return total if 0 <= total < 1 << 63 else None


def _line(frames: Any) -> str | None:
    innermost_first = msgspec.convert(frames[:MAX_FRAMES], list[_Frame]) if isinstance(frames, list) else []
    return names.own_line([names.CodeFrame(one.name, one.filename, one.line) for one in reversed(innermost_first)])


def _is_of_gloo(entry: _Entry) -> bool:
    return entry.profiling_name.startswith("gloo")


def _is_between_two(entry: _Entry) -> bool:
    return entry.is_p2p or names.collective_name(entry.profiling_name) in ("send", "recv")


def _is_finished(entry: _Entry, status: _Status | None) -> bool:
    """Returns whether the entry itself shows that it is over.

    Gloo's state stays `scheduled`, and so does that of a call inside a batch. NCCL may retire a call that timed out.
    """
    if entry.state == "completed":
        return True
    if status is None or _is_of_gloo(entry):
        return entry.retired
    if 0 < status.last_enqueued_collective == status.last_completed_collective:
        return True
    return entry.retired and (entry.is_p2p or entry.number <= status.last_completed_collective)


def _latest(dump: _Dump) -> list[tuple[_Entry, bool]]:
    """Returns the open entries and each group's last few finished collectives, each with whether it is open."""
    picked: list[tuple[_Entry, bool]] = []
    finished = Counter[str]()
    # Calls run in order on their stream, so one that is finished shows that those before it are.
    finished_transfers: set[tuple[str, object]] = set()
    for entry in reversed(dump.entries):
        group = entry.group
        if _is_between_two(entry):
            batch = (group, entry.p2p_seq_id or entry.seq_id)
            streams = {batch, (group, entry.profiling_name)} if "coalesced" not in entry.profiling_name else {batch}
            if _is_finished(entry, dump.pg_status.get(str(entry.pg_id))) or streams & finished_transfers:
                finished_transfers |= streams
            else:
                picked.append((entry, True))
        elif finished.get(group, 0) < MAX_DONE:
            is_overtaken = group in finished and not _is_of_gloo(entry)
            is_open = not (is_overtaken or _is_finished(entry, dump.pg_status.get(str(entry.pg_id))))
            picked.append((entry, is_open))
            if not is_open:
                finished[group] += 1
                if entry.collective_seq_id is None:  # it may end a batch of transfers
                    finished_transfers.add((group, entry.seq_id))
    return picked[::-1]


def _call(entry: _Entry, group: Group, source: str, *, is_open: bool, with_line: bool) -> Call:
    operation, peers = entry.profiling_name, list[int]()
    if (peer := _PEER.search(operation)) and (int(peer[1]) < len(group.ranks) or group.name == WORLD):
        peers.append(int(peer[1]) if group.name == WORLD else group.ranks[int(peer[1])])
    is_sized = names.has_one_size(operation)
    dtypes = entry.input_dtypes if is_sized and isinstance(entry.input_dtypes, list) else []
    return Call(
        group=group.name,
        number=None if _is_between_two(entry) else entry.number,
        name=names.collective_name(operation),
        state=("running" if entry.state == "started" else "open")
        if is_open
        else ("over" if _is_of_gloo(entry) else "done"),
        elements=_elements(entry.input_sizes) if is_sized else None,
        dtype=dtypes[0][: names.MAX_NAME_CHARS] if dtypes and isinstance(dtypes[0], str) else None,
        peers=tuple(peers),
        time=entry.time_created_ns / 1e9 or None,
        timeout_s=entry.timeout_ms / 1000 if entry.timeout_ms > 0 else None,
        line=_line(entry.frames) if with_line else None,
        source=source,
    )


def _progress(dump: _Dump, groups: dict[str, Group], rank: int, source: str) -> RankProgress:
    entered: dict[str, int] = {}
    calls, open_counts, latest = list[Call](), Counter[str](), _latest(dump)
    if len({entry.group for entry, _ in latest}) > MAX_GROUPS:
        raise ValueError(f"a rank may have {MAX_GROUPS:,} groups")
    for entry, is_open in latest:
        group = groups.get(entry.group) or Group(names.group_name(entry.group))
        if not _is_between_two(entry):
            entered[group.name] = max(entry.number, entered.get(group.name, 0))
        open_counts[group.name] += is_open
        if open_counts[group.name] <= MAX_OPEN:
            with_line = (is_open and open_counts[group.name] == 1) or entry is latest[-1][0]
            calls.append(_call(entry, group, source, is_open=is_open, with_line=with_line))
    # With the recorder turned off there are only counters, and only the first is known to be of a certain group.
    if not dump.entries:
        for group_id, status in dump.pg_status.items():
            enqueued, completed = status.last_enqueued_collective, max(0, status.last_completed_collective)
            if enqueued > completed:
                is_world = group_id == names.DEFAULT_GROUP
                calls.append(Call(WORLD, completed + 1, source=source) if is_world else Call(source=source))
        if names.DEFAULT_GROUP in dump.pg_status and (calls or len(dump.pg_status) == 1):
            entered[WORLD] = max(0, dump.pg_status[names.DEFAULT_GROUP].last_enqueued_collective)
    return RankProgress(rank, entered, tuple(calls), is_whole=True, source=source)


def _rank_in(path: str) -> int:
    number = _LAST_NUMBER.search(path.rpartition("/")[2])
    if (rank := names.rank_in_path(path)) is None and number:
        rank = int(number[1])
    if rank is None or rank >= names.MAX_RANKS:
        raise ValueError("only its name can tell a dump's rank; end the name with the rank, as in trace_3")
    return rank


class FlightRecorder(ByteReader):
    """Reads a dump. Only the file's name tells whose it is."""

    kind = "Flight Recorder dump"

    @classmethod
    def recognizes(cls, head: bytes) -> bool:
        is_begun = _PICKLE_START.match(head) or _JSON_START.match(_as_text(head[:2048]))
        return bool(is_begun and _OWN_KEY.search(head.replace(b"\0", b"")))

    def read(self, file: BinaryIO) -> Reading:
        try:
            dump = _decoded(file.read(MAX_BYTES + 1))
            groups, rank = _groups(dump), _rank_in(self.name)
            progress = _progress(dump, groups, rank, self.name)
        except (msgspec.DecodeError, RecursionError) as error:
            raise ValueError(f"the dump is cut off or damaged ({str(error)[:120]})") from None
        world = groups[names.DEFAULT_GROUP].ranks if names.DEFAULT_GROUP in groups else ()
        if world and rank > world[-1]:
            raise ValueError(f"its name gives rank {rank}, but its job has {len(world)} ranks")
        states = RankStates(
            source=self.name,
            world_size=len(world) or None,
            min_world_size=max((group.ranks[-1] + 1 for group in groups.values() if group.ranks), default=None),
            groups=tuple(groups.values()),
            progress=(progress,),
        )
        facts = known(rank=rank, ranks=states.world_size, entries=len(dump.entries), version=dump.version)
        return Reading(facts, records=[states])


class PastedDump(CommandOutputReader):
    """Reads a dump in JSON that a container's log or the journal has wrapped in records of its own."""

    kind = FlightRecorder.kind
    marks = ("profiling_name", "pg_config")
    start = re.compile(rf'\{{\s*"(?:{_KEYS})"\s*:')
    of_node = False

    def parse(self) -> Reading | None:
        with suppress(ValueError):
            return FlightRecorder(self.name).read(io.BytesIO(self.whole_text().encode()))
        return None
