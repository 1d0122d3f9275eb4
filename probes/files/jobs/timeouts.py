"""Reads which rank waited in which collective from the lines of PyTorch's NCCL watchdog, and from gloo's timeouts."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from msgspec.structs import replace

from stallwatch.probes.files.jobs import names
from stallwatch.probes.files.jobs.errors import Error
from stallwatch.probes.files.jobs.log_lines import LogLine
from stallwatch.samples.ranks import WORLD, Call, Group, RankProgress

# Where a log names no group, collectives whose numbers are further apart than this are taken to be of different ones.
MAX_APART = 8
MAX_CALLS = 16
_PREFIX = re.compile(
    r"\[(?:PG (?:ID )?(?P<id>\d{1,9}) ?)?(?:PG GUID (?P<name>[\w-]{1,80}))?(?:\((?P<description>[^()]{0,120})\))?"
    r" ?Rank (?P<rank>\d{1,6})\]"
)
_TIMEOUT = re.compile(
    r"Watchdog caught collective operation timeout: WorkNCCL\((?:SeqNum=(?P<number>\d{1,18}), )?OpType=(?P<name>\w+)"
    r"(?:, NumelIn=(?P<elements>\d{1,18}))?(?:.{0,200}?Timeout\(ms\)=(?P<ms>\d{1,12}))?"
)
_COUNTERS = re.compile(
    r"(?:work(?: sequence id)?: (?P<failed>\d{1,18})\D{1,20})?"
    r"[Ll]ast enqueued (?:NCCL )?work: (?P<enqueued>-?\d{1,20}),"
    r".{0,80}?last completed (?:NCCL )?work: (?P<completed>-?\d{1,20})"
)
_GLOO_TIMEOUT = re.compile(r"Timed out waiting (\d{1,12})ms")
_BARRIER = re.compile(r"Ranks? ([\d, ]{1,2000}) failed to pass monitoredBarrier in (\d{1,12}) ms")
_UNIQUE_ID = re.compile(r"\[(\d{1,6})\] is setting up NCCL communicator and retrieving ncclUniqueId from \[0\]")
_FINGERPRINT = re.compile(
    r"Rank (\d{1,6}) is running collective: CollectiveFingerPrint\((?:SequenceNumber=\d+, )?OpType=(\w+)"
    r"(?:, TensorShape=\[([\d, ]{0,100})\])?"
)


@dataclass(slots=True)
class Report:
    """Holds one line in which a rank tells of a collective."""

    line: LogLine
    rank_in_group: int
    group: Group | None = None
    call: Call | None = None
    """The call that timed out."""
    failed: int | None = None
    enqueued: int | None = None
    completed: int = 0


def _counter(text: str) -> int:
    """Returns a count of collectives. Before the first it is -1, which some versions print unsigned."""
    return int(text) if 0 <= int(text) < 1 << 62 else 0


def _group(prefix: re.Match[str], rank: int | None) -> Group | None:
    """Returns the group in a line's prefix. Its id is each process's own, and may mean another group elsewhere."""
    description = prefix["description"] if prefix["description"] != "undefined" else None
    if prefix["name"] or prefix["id"] == names.DEFAULT_GROUP:
        return Group(names.group_name(prefix["name"] or prefix["id"]), description)
    is_like_world = rank in (None, int(prefix["rank"]))
    return Group(f"id {prefix['id']}" + ("" if is_like_world else f" of {rank}"), description) if prefix["id"] else None


def report_in(line: LogLine, file_name: str) -> Report | None:
    """Returns what a line of the watchdog says, or None for any other line."""
    if "Rank " not in line.text:
        return None
    timeout, counters = _TIMEOUT.search(line.text), _COUNTERS.search(line.text)
    prefixes = list(_PREFIX.finditer(line.text)) if timeout or counters else []
    if not prefixes or int(prefixes[0]["rank"]) >= names.MAX_RANKS:
        return None
    report = Report(line, int(prefixes[0]["rank"]), _group(prefixes[0], line.writer.rank))
    if timeout:
        name = names.collective_name(timeout["name"])
        is_numbered = timeout["number"] and name not in ("send", "recv", None)
        report.failed = int(timeout["number"] or 0)
        report.call = Call(
            number=report.failed if is_numbered else None,
            name=name,
            elements=int(timeout["elements"]) if timeout["elements"] and names.has_one_size(timeout["name"]) else None,
            timeout_s=int(timeout["ms"]) / 1000 if timeout["ms"] else None,
            source=f"{file_name}:{line.number}",
        )
    elif counters:
        report.failed = int(counters["failed"]) if counters["failed"] else None
        report.enqueued, report.completed = _counter(counters["enqueued"]), _counter(counters["completed"])
    return report


def calls_in(error: Error, rank: int | None, source: str) -> Iterator[tuple[int | None, Call]]:
    """Yields the calls that an exception tells of, each with its rank. The watchdog's are left to `report_in`."""
    call = Call(name=error.collective, line=error.line, source=source)
    if len(fingerprints := _FINGERPRINT.findall(error.text)) == 2 and rank in (None, int(fingerprints[0][0])):
        for its_rank, operation, shape in fingerprints:
            elements = 1
            for length in re.findall(r"\d{1,9}", shape)[:2]:
                elements *= int(length)
            size = elements if shape and names.has_one_size(operation) else None
            yield int(its_rank), Call(name=names.collective_name(operation), elements=size, source=source)
    elif barrier := _BARRIER.search(error.text):
        peers = tuple(map(int, re.findall(r"\d{1,5}", barrier[1]))) if not rank else ()
        yield rank or 0, replace(call, name="barrier", peers=peers, timeout_s=int(barrier[2]) / 1000)
    elif unique_id := _UNIQUE_ID.search(error.text):
        is_of_world = rank in (None, int(unique_id[1]))
        yield int(unique_id[1]) if is_of_world else rank, replace(call, peers=(0,) if is_of_world else ())
    elif not _TIMEOUT.search(error.text):
        timeout = _GLOO_TIMEOUT.search(error.text)
        yield rank, replace(call, timeout_s=int(timeout[1]) / 1000 if timeout else None)


class Waits(NamedTuple):
    """Holds what the watchdog's lines show of one run."""

    groups: list[Group]
    progress: list[RankProgress]


def _of_rank(rank: int, reports: Sequence[Report], usual_number: int | None, name: str) -> RankProgress:
    """Joins one rank's lines. A timeout's own line may lack the group, which the next one with its number has."""
    group_of: dict[int | None, str | None]
    group_of = {one.failed: one.group.name for one in reports if one.group and one.failed is not None}
    calls: dict[int | None, Call] = {}
    for report in reports:
        if (call := report.call) and report.failed not in calls and len(calls) < MAX_CALLS:
            is_near = call.number is not None and abs(call.number - (usual_number or 0)) <= MAX_APART
            guess = WORLD if is_near and report.rank_in_group == rank else None
            calls[report.failed] = replace(call, group=group_of.get(report.failed, guess))
    entered = {call.group: call.number for call in calls.values() if call.group and call.number is not None}
    for report in reports:
        source = f"{name}:{report.line.number}"
        if report.group and report.enqueued is not None:
            group = report.group.name
            entered[group] = max(report.enqueued, entered.get(group, 0))
            is_told = any(call.group == group for call in calls.values())
            if report.enqueued > report.completed and not is_told:
                calls[-len(calls) - 1] = Call(group, report.failed or report.completed + 1, source=source)
    has_timed_out, source = any(report.call for report in reports), f"{name}:{reports[0].line.number}"
    return RankProgress(rank, entered, tuple(calls.values()), has_timed_out=has_timed_out, source=source)


def waits_in(reports: Sequence[tuple[int, Report]], name: str) -> Waits:
    """Returns each rank's progress, given the lines of one run with their global ranks, and the file's name."""
    of_rank: defaultdict[int, list[Report]] = defaultdict(list)
    for rank, report in reports:
        of_rank[rank].append(report)
    numbers = sorted(one.call.number for _, one in reports if one.call and one.call.number is not None)
    usual_number = numbers[len(numbers) // 2] if numbers else None
    groups = {one.group.name: one.group for _, one in reports if one.group}
    return Waits(list(groups.values()), [_of_rank(rank, its, usual_number, name) for rank, its in of_rank.items()])
