"""Works out who waits for whom among a job's ranks, from their open calls, and follows those waits to their root.

A rank waits in its oldest open call, for each member of that call's group which is not there too. Most of those wait
elsewhere themselves. The root is a rank that others wait for, and that waits for nobody.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

from stallwatch.samples.ranks import WORLD, Call, RankProgress, RankStates

# A root can finish these alone, and go on while the others have not come yet.
ROOTED = ("broadcast", "reduce", "gather", "scatter")
# A rank that came this share of the timeout after the first came too late.
LATE_SHARE = 0.9

Reason = Literal["absent", "silent", "late", "stalled", "mismatch", "order", "inside", "unknown"]
"""Why a call does not end. The ranks at fault have not entered it, have left no trace, entered it too late, have not
run what they enqueued, have called something else in its group, or wait in another group. With `inside`, all members
have entered it."""


@dataclass(frozen=True)
class Root:
    """Describes one call that cannot end, and the ranks behind that."""

    reason: Reason
    call: Call
    waiters: Collection[int]
    """The ranks that wait in this very call."""
    odd: Collection[int] = ()
    """The ranks that they wait for. They are at fault if `is_certain`."""
    odd_call: Call | None = None
    is_certain: bool = True


@dataclass(frozen=True)
class Waits:
    """Holds the roots of a job's waits."""

    roots: list[Root] = field(default_factory=list)
    waiting: Collection[int] = ()
    """All ranks with an open call."""
    silent: Collection[int] = ()
    """The ranks of which nothing is known."""
    is_moving: bool = False
    """The ranks were seen at different times, between which the job went on."""


def _is_symmetric(call: Call) -> bool:
    """Tells whether no rank can finish this call before all have entered it."""
    return call.number is not None and call.name not in ROOTED


def _largest(parts: Mapping[Hashable, list[int]]) -> tuple[list[int], list[int], bool]:
    """Returns the largest part, all other ranks, and whether that part outnumbers them."""
    usual = max(parts.values(), key=len)
    others = [rank for part in parts.values() if part is not usual for rank in part]
    return usual, others, len(usual) > len(others)


def _mismatch(calls: Mapping[int, Call]) -> Root | None:
    """Returns the ranks whose call differs from most, among calls that have to be the same."""
    for trait in ("name", "elements", "dtype"):
        parts: defaultdict[Hashable, list[int]] = defaultdict(list)
        for rank, call in calls.items():
            is_as_all_reduce = trait == "name" and call.name == "barrier" and call.elements == 1  # as NCCL runs it
            if (value := "all-reduce" if is_as_all_reduce else getattr(call, trait)) is not None:
                parts[value].append(rank)
        if len(parts) > 1:
            usual, odd, is_certain = _largest(parts)
            return Root("mismatch", calls[usual[0]], usual, odd, calls[odd[0]], is_certain)
    return None


def _latecomers(calls: Mapping[int, Call]) -> Root | None:
    """Returns the ranks that entered a call when it had timed out on the first."""
    times = {rank: call.time for rank, call in calls.items() if call.time and call.timeout_s and _is_symmetric(call)}
    if not times:
        return None
    first = min(times, key=times.__getitem__)
    late = {rank for rank, time in times.items() if time - times[first] >= LATE_SHARE * (calls[first].timeout_s or 0)}
    if not late:
        return None
    return Root("late", calls[first], calls.keys() - late, late, calls[min(late)], 2 * len(late) <= len(calls))


class _Job:
    """Indexes the ranks' calls by group."""

    def __init__(self, states: RankStates) -> None:
        self.states = states
        self.progress = {one.rank: one for one in states.progress}
        ended = {one.rank: one for one in states.ends or () if one.rank is not None}
        seen = max([*self.progress, *ended, -1]) + 1
        self.world = range(max(states.world_size or 0, states.min_world_size or 0, seen))
        self._listed = {group.name: group.ranks for group in states.groups if group.ranks}
        self._seen_in: defaultdict[str | None, list[int]] = defaultdict(list)
        self.calls: defaultdict[tuple[str | None, int | None], dict[int, Call]] = defaultdict(dict)
        for one in states.progress:
            for group in one.entered:
                self._seen_in[group].append(one.rank)
            for call in one.calls:
                self.calls[call.group, call.number].setdefault(one.rank, call)
        self._failures: dict[tuple[str | None, int | None], Collection[int]] = {}
        self.open = {one.rank: calls for one in states.progress if (calls := self._open_calls(one))}
        # A rank that has lost its peer, or that NCCL or its watchdog has ended, was in a call too.
        echoes = (one for one in states.ends or () if one.cause in ("peer lost", "timeout", "library"))
        self.gave_up = {one.rank for one in echoes if one.rank is not None and one.rank not in self.progress}
        self.gave_up -= {one.rank for one in states.ends or () if one.cause == "watchdog"}

    def members(self, group: str | None) -> Collection[int] | None:
        """Returns all members of a group, or None if they are unknown."""
        return self._listed.get(group or "", self.world if group == WORLD else None)

    def known_members(self, group: str | None) -> Collection[int]:
        """Returns the members of a group, or else the ranks that are seen to use it."""
        return self.members(group) or self._seen_in.get(group, ())

    def _open_calls(self, one: RankProgress) -> list[Call]:
        calls = [call for call in one.calls if call.is_open]
        if not calls and one.calls and (last := one.calls[-1]).state == "over" and one.rank in self._failed(last):
            return [last]
        return calls

    def _failed(self, call: Call) -> Collection[int]:
        """Returns the ranks on which a call that is over cannot have completed. Gloo does not record which it was."""
        if (key := (call.group, call.number)) not in self._failures:
            calls, group = self.calls[key], call.group or ""
            counts = [self.progress[rank].entered[group] for rank in self._seen_in.get(group, ())]
            counts += [0 for one in self.progress.values() if group == WORLD and not one.entered and one.is_whole]
            lags = [call.number - count for count in counts if call.number and count < call.number]
            is_ahead = bool(lags) and call.number == max(counts) and len(lags) <= len(calls)
            # Dumps that were taken at different steps of a healthy job are further apart, and all differ.
            is_ahead &= max(lags, default=0) == 1 or len(lags) == 1 < len(calls)
            self._failures[key] = calls if is_ahead or _mismatch(calls) or _latecomers(calls) else ()
        return self._failures[key]

    @cached_property
    def finished(self) -> dict[str, dict[int, int]]:
        """By group and rank, the number of the last collective that it has finished."""
        finished: defaultdict[str, dict[int, int]] = defaultdict(dict)
        for rank, one in self.progress.items():
            counts = dict(one.entered)
            for call in self.open.get(rank, ()):
                if call.group in counts and call.number is not None:
                    counts[call.group] = min(counts[call.group], call.number - 1)
            for group, count in counts.items():
                finished[group][rank] = count
        return finished

    @cached_property
    def furthest(self) -> dict[str, int]:
        """By group, the last collective that any rank has finished."""
        return {group: max(finished.values()) for group, finished in self.finished.items()}

    @property
    def is_moving(self) -> bool:
        """Whether one rank has finished a collective that another had not entered when it was looked at."""
        for group, finished in self.finished.items():
            ahead = max(finished, key=finished.__getitem__)
            entered = min(self.progress[rank].entered[group] for rank in finished)
            passed = [one for one in self.progress[ahead].calls if one.group == group and one.number is not None]
            passed = [one for one in passed if entered < (one.number or 0) <= finished[ahead]]
            if finished[ahead] > entered and (not passed or any(map(_is_symmetric, passed))):
                return True
        return False

    @cached_property
    def meetings(self) -> dict[tuple[str | None, int | None], list[int]]:
        """The ranks that wait in each call, by its group and number. The largest meeting comes first."""
        meetings = defaultdict(list)
        for rank, calls in self.open.items():
            meetings[calls[0].group, calls[0].number].append(rank)
        return dict(sorted(meetings.items(), key=lambda meeting: -len(meeting[1])))

    def is_idle(self, rank: int) -> bool:
        return rank in self.progress and rank not in self.open

    def is_silent(self, rank: int) -> bool:
        return rank not in self.progress and rank not in self.gave_up


def _passed_by_others(job: _Job, rank: int, furthest: Mapping[str, int]) -> list[Call]:
    """Returns a rank's open collectives that others have finished, given the last that they have in each group."""
    calls = filter(_is_symmetric, job.open[rank])
    return [call for call in calls if (call.number or 0) <= furthest.get(call.group or "", -1)]


def _stalled(job: _Job) -> Iterator[Root]:
    """Yields the ranks that still hold a collective open which the others have finished before they came to wait."""
    furthest = {
        group: max((count for rank, count in finished.items() if rank in job.open), default=-1)
        for group, finished in job.finished.items()
    }
    behind: defaultdict[str, dict[int, Call]] = defaultdict(dict)
    for rank in job.open:
        passed = _passed_by_others(job, rank, furthest)
        # One such call may only show that the ranks of a healthy job were looked at a moment apart.
        if len(passed) >= (1 if job.states.is_stuck else 2):
            behind[passed[0].group or ""][rank] = passed[0]
    for group, calls_of in behind.items():
        ahead = [rank for rank, count in job.finished[group].items() if count >= furthest[group] and rank in job.open]
        call = job.open[ahead[0]][0]
        waiters = [rank for rank in job.meetings[call.group, call.number] if rank not in calls_of]
        is_certain = 2 * len(calls_of) <= len(job.finished[group])
        yield Root("stalled", call, waiters or ahead, list(calls_of), calls_of[min(calls_of)], is_certain)


def _in_meetings(job: _Job) -> Iterator[Root]:
    """Yields the odd ranks among those that have entered the same call."""
    for group, number in job.meetings:
        if number is None or group is None:
            continue
        calls = job.calls[group, number]
        if root := _mismatch(calls) or _latecomers(calls):
            yield root


def _unstarted(job: _Job) -> Iterator[Root]:
    """Yields the few ranks on which a call has not begun to run, where all others of its group run it."""
    for (group, number), ranks in job.meetings.items():
        running = [rank for rank in ranks if job.open[rank][0].state == "running"]
        is_full = number is not None and len(ranks) == len(job.members(group) or ())
        if is_full and len(ranks) > len(running) >= len(ranks) / 2:
            yield Root("stalled", job.open[running[0]][0], running, set(ranks).difference(running))


def _awaited(job: _Job, calls: Iterable[tuple[int, Call]], reason: Literal["absent", "silent"]) -> Iterator[Root]:
    """Yields the ranks that these calls wait for and that are idle, or else those of which nothing is known."""
    is_root = job.is_idle if reason == "absent" else job.is_silent
    by_group: defaultdict[str | None, dict[int, Call]] = defaultdict(dict)
    by_peers: defaultdict[tuple[int, ...], dict[int, Call]] = defaultdict(dict)
    for rank, call in calls:
        if call.peers:
            by_peers[call.peers].setdefault(rank, call)
        elif call.number is not None:
            by_group[call.group].setdefault(rank, call)
    for group, waiting in sorted(by_group.items(), key=lambda found: -len(found[1])):
        members = job.known_members(group)
        number = Counter(call.number or 0 for call in waiting.values()).most_common(1)[0][0]
        odd = [rank for rank in members if is_root(rank)]
        if reason == "absent":
            odd = [rank for rank in odd if job.progress[rank].entered.get(group or "", 0) < number]
        if odd:
            waiters = [rank for rank, call in waiting.items() if call.number == number]
            is_certain = reason == "silent" or 2 * len(odd) <= len(members) or len(members) < len(job.world) / 2
            yield Root(reason, waiting[waiters[0]], waiters, odd, is_certain=is_certain)
    for peers, waiting in by_peers.items():
        if odd := [rank for rank in peers if is_root(rank)]:
            yield Root(reason, next(iter(waiting.values())), list(waiting), odd)


def _of_silence(job: _Job, heads: list[tuple[int, Call]], max_share: float) -> list[Root]:
    """Returns the ranks of which nothing is known and that others wait for. They are blamed only if they are few."""
    roots = list(_awaited(job, heads, "silent"))
    has_unknown_members = any(job.members(call.group) is None or call.number is None for _, call in heads)
    if not roots and has_unknown_members and job.states.is_stuck:
        # Where the members are unknown, any rank that does not wait may be the one.
        ranks = next(iter(job.meetings.values()))
        is_all_named = min(job.open) >= 0
        odd = [rank for rank in job.world if rank not in job.open and rank not in job.gave_up]
        are_alike = len({job.open[rank][0].name for rank in ranks}) == 1
        call = job.open[ranks[0]][0] if are_alike else Call(source=job.open[ranks[0]][0].source)
        roots = [Root("silent", call, ranks, odd)] if odd and is_all_named else []
    odd_count = len({rank for root in roots for rank in root.odd})
    is_size_known = job.states.world_size or job.states.min_world_size or len(job.open) > 1
    is_few = bool(is_size_known) and odd_count <= max(1, max_share * len(job.world))
    is_named = all(root.call.peers and root.call.name not in ("send", "recv") for root in roots)
    return [Root("silent", one.call, one.waiters, one.odd, is_certain=is_few or is_named) for one in roots]


def _full_meetings(job: _Job) -> Iterator[Root]:
    """Yields the calls in which all members wait, or have been."""
    for (group, number), ranks in job.meetings.items():
        members = job.members(group)
        if number is not None and members and len(members) > 1:
            finished = job.finished.get(group or "", {})
            passed = sum(count >= number for count in finished.values()) if job.states.is_stuck else 0
            if len(ranks) + passed >= len(members):
                yield Root("inside", job.open[ranks[0]][0], ranks)


def _in_a_circle(job: _Job) -> Root:
    """Returns what is left where every rank waits: the few that wait in another call than all others, if any."""
    heads = {rank: calls[0] for rank, calls in job.open.items()}
    usual, others, is_most = _largest(dict(job.meetings.items()))
    call = heads[usual[0]]
    if not others:
        is_all = len(usual) >= len(job.world) > 1
        unnumbered = {rank: one for rank, one in heads.items() if one.name not in ("send", "recv")}
        return _mismatch(unnumbered) or Root("inside" if is_all else "unknown", call, usual)
    members = set(job.known_members(call.group)) if call.number is not None else set()
    odd = [rank for rank in others if rank in members]
    # They are behind this only if they in turn wait for the ranks that wait for them.
    is_circle = bool(odd) and all(
        set(usual) & {*heads[rank].peers, *(job.members(heads[rank].group) or usual)} for rank in odd[:8]
    )
    if is_circle:
        return Root("order", call, usual, odd, heads[odd[0]], is_most and len(job.meetings) == 2)
    return Root("unknown", call, usual)


def _roots(job: _Job, max_silent_share: float) -> list[Root]:
    """Returns the roots of the first kind that is found, from the best shown to the least."""
    heads = [(rank, calls[0]) for rank, calls in job.open.items()]
    roots = list(_in_meetings(job))
    if not roots:
        roots = [*_stalled(job), *_unstarted(job)]
    if not (roots or job.states.is_stuck) and any(_passed_by_others(job, rank, job.furthest) for rank in job.open):
        ranks = next(iter(job.meetings.values()))
        return [Root("unknown", job.open[ranks[0]][0], ranks)]
    explained = {rank for root in roots if root.is_certain for rank in root.odd}
    roots += _awaited(job, [(rank, call) for rank, call in heads if rank not in explained], "absent")
    all_calls = ((rank, call) for rank, calls in job.open.items() for call in calls)
    return (
        roots
        or list(_full_meetings(job))
        or _of_silence(job, heads, max_silent_share)
        or list(_awaited(job, all_calls, "absent"))
        or [_in_a_circle(job)]
    )


def follow_waits(states: RankStates, max_silent_share: float) -> Waits:
    """Returns the roots of the waits among a job's ranks. There are none if no call is open."""
    job = _Job(states)
    silent = [rank for rank in job.world if job.is_silent(rank)]
    if not job.open:
        return Waits(silent=silent)
    if not states.is_stuck and job.is_moving:
        return Waits(silent=silent, is_moving=True)
    return Waits(_roots(job, max_silent_share), job.open.keys(), silent)
