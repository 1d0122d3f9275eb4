"""Names the ranks that hold up a job whose other ranks wait in a collective. It serves one node and `fleet`."""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from typing import Literal, NamedTuple

from stallwatch.analyzers.pauses.ranks import GPU_WAIT, RENDEZVOUS
from stallwatch.schema.stacks import SURELY_STUCK, PauseSignal, RankPause
from stallwatch.text import duration
from stallwatch.util.stacks import ranges_text, ranks_text

MAX_PARTS = 3
# The workers of an idle server wait in these for its next request.
_SERVING = ("broadcast", "receive", "scatter", GPU_WAIT)


class Blame(NamedTuple):
    """Holds who is at fault for a hang, and the sentences that say so."""

    kind: Literal["outside", "mismatch", "missing", "fabric", "elsewhere"]
    """The ranks at fault are outside the collective, in another, or gone. Else all wait: here, or on all nodes."""
    text: str
    at_fault: Sequence[RankPause] = ()
    missing: tuple[int, ...] = ()

    @property
    def ranks(self) -> tuple[int, ...]:
        return tuple(sorted({*self.missing, *(one.rank for one in self.at_fault if one.rank is not None)}))


def stop_text(pause: PauseSignal) -> str:
    """Says for how long a job has stood still. It follows the job's name."""
    return f"has made no {'step' if pause.has_stepped else 'progress'} for {duration(pause.stopped_s)}."


def who(ranks: Sequence[RankPause]) -> str:
    return ranks_text([one.rank for one in ranks], [one.pid for one in ranks])


def _grouped(ranks: Sequence[RankPause], key: Callable[[RankPause], Hashable]) -> list[list[RankPause]]:
    """Returns the ranks that are alike, the largest group first."""
    groups: dict[Hashable, list[RankPause]] = {}
    for rank in ranks:
        groups.setdefault(key(rank), []).append(rank)
    return sorted(groups.values(), key=len, reverse=True)


def collective_text(rank: RankPause) -> str:
    if rank.number:
        return f"{rank.collective} {rank.number:,}"
    name = rank.collective or ""
    article = "the" if name in (RENDEZVOUS, "shutdown") else "an" if name.startswith("all") else "a"
    return name if name == GPU_WAIT else f"{article} {name}"


def _sentences(groups: Sequence[Sequence[RankPause]], say: Callable[[Sequence[RankPause]], str]) -> str:
    rest = [rank for group in groups[MAX_PARTS:] for rank in group]
    return " ".join([*map(say, groups[:MAX_PARTS]), *[f"{who(rest)}: elsewhere."] * bool(rest)])


def _waits_text(waiting: Sequence[RankPause], *, with_place: bool = False) -> str:
    def say(group: Sequence[RankPause]) -> str:
        place = f", in {group[0].function}" if with_place and group[0].function else ""
        verb = (
            ("are" if len(group) > 1 else "is") if group[0].collective == GPU_WAIT else f"wait{'s' * (len(group) < 2)}"
        )
        return f"{who(group)} {verb} in {collective_text(group[0])}{place}."

    return _sentences(_grouped(waiting, lambda one: (collective_text(one), with_place and one.function)), say)


def stuck_text(ranks: Sequence[RankPause], *, outside: bool = False) -> str:
    """Says what each of the ranks does. With `outside`, also that it has not entered the others' collective."""

    def say(group: Sequence[RankPause]) -> str:
        several = len(group) > 1
        if outside and group[0].state != "stopped":  # that may have come inside it
            verb, each = ("have", "each") if several else ("has", "it")
            return f"{who(group)} {verb} not entered it: {each} {group[0].what}."
        return f"{who(group)}{': each' * several} {group[0].what}."

    return _sentences(_grouped(ranks, lambda one: one.what), say)


def _behind(ranks: Sequence[RankPause]) -> list[RankPause]:
    """Returns the ranks that have yet to call a collective which others have, and that wait for nobody themselves."""
    numbers: dict[str, set[int]] = {}
    for rank in ranks:
        for group, number in rank.counts.items():
            numbers.setdefault(group, set()).add(number)
    least = {group: min(seen) for group, seen in numbers.items() if len(seen) > 1}

    def is_root(rank: RankPause) -> bool:
        own = [number == least[group] for group, number in rank.counts.items() if group in least]
        return bool(own) and all(own)

    return list(filter(is_root, ranks))


def _odd_ones(ranks: Sequence[RankPause]) -> list[RankPause]:
    """Returns the ranks that wait in another collective than most do, when all of a job's ranks wait."""
    by_kind = _grouped(ranks, lambda one: one.collective)
    is_counted = all(one.number for one in ranks)
    by_call = _grouped(ranks, lambda one: (one.collective, one.number if is_counted else one.function))
    for groups in (by_kind, by_call if is_counted or not any(one.collective == GPU_WAIT for one in ranks) else []):
        if len(groups) > 1 and len(new := [one for one in ranks if one.is_new]) in range(1, len(ranks)):
            return new
        if len(groups) > 1 and 2 * len(groups[0]) > len(ranks):
            return [one for group in groups[1:] for one in group]
    return _behind(ranks)


def is_hung(pause: PauseSignal) -> bool:
    """Tells whether ranks wait in a collective, and none of the others can be on its way."""
    states = Counter(rank.state for rank in pause.ranks)
    if not states["waiting"] or states["working"] or states["unsure"]:
        return False
    kinds = {rank.collective for rank in pause.ranks if rank.collective}
    others = [rank for rank in pause.ranks if not rank.collective]
    may_serve = kinds <= {*_SERVING} or (kinds <= {*_SERVING, "barrier"} and any(one.state == "idle" for one in others))
    return pause.has_stepped or not may_serve or any(rank.doing in SURELY_STUCK for rank in others)


def blame(pause: PauseSignal) -> Blame:
    """Explains a job whose ranks wait in a collective, as far as `pause` has its ranks."""
    waiting = [rank for rank in pause.ranks if rank.collective]
    if outside := [rank for rank in pause.ranks if not rank.collective]:
        outside = [rank for rank in outside if rank.doing != "native"] or outside  # that may be a receive
        return Blame("outside", f"{_waits_text(waiting)} {stuck_text(outside, outside=True)}", outside)
    known = {rank.rank for rank in waiting}
    if pause.spans_nodes or len(waiting) < (pause.world_size or 0):
        if pause.spans_nodes is False and None not in known:
            missing = tuple(rank for rank in range(pause.world_size or 0) if rank not in known)
            are = "Ranks {} are" if len(missing) > 1 else "Rank {} is"
            return Blame(
                "missing", f"{_waits_text(waiting)} {are.format(ranges_text(missing))} not running.", (), missing
            )
        return Blame("elsewhere", f"{_waits_text(waiting)} No rank here holds them up, so one on another node does.")
    if odd := _odd_ones(waiting):
        chosen = set(map(id, odd))
        rest = [rank for rank in waiting if id(rank) not in chosen]
        return Blame("mismatch", f"{_waits_text(rest)} {_waits_text(odd, with_place=True)}", odd)
    if len({collective_text(rank) for rank in waiting}) > 1:
        return Blame("mismatch", f"{_waits_text(waiting, with_place=True)} Which of them is right cannot be told.")
    return Blame("fabric", f"{_waits_text(waiting, with_place=True)} All have entered it, so no rank is at fault.")
