"""Ranks nodes for a job, from their headroom and their verdicts."""

import math
from collections.abc import Mapping, Sequence
from statistics import fmean

from stallwatch.analyzers.answer.headroom import shares_lost
from stallwatch.analyzers.answer.usage import HELD
from stallwatch.analyzers.cluster import packing
from stallwatch.analyzers.cluster.node_answers import NodeAnswers
from stallwatch.analyzers.cluster.packing import Future
from stallwatch.schema.fleets import fold, remarks_of
from stallwatch.schema.placements import Choice, Placement, Refusal
from stallwatch.schema.resources import Amounts, Headroom, amount_text, amounts_text
from stallwatch.schema.signals import JobSignal
from stallwatch.schema.verdicts import Answer, iso_time
from stallwatch.text import count, figure, some_of

MAX_FUTURES = 24
# With no job to go by, a future one is taken to want this much of a GPU's even share of the node.
MODEST_SHARE = 0.5
_OF_GPUS = ("gpus", "sm", "hbm")
_TO_KNOW = {"storage": "storage=6GB/s", "net": "net=100Gb/s"}


def need_of(job: JobSignal) -> Amounts:
    """Returns what a job needs: what it used, with its rates as they would be without its stalls."""
    speed = max(0.1, 1 - job.lost_s / job.watched_s) if job.watched_s else 1.0
    need = {name: amount if name in HELD else round(amount / speed, 2) for name, amount in job.usage.items() if amount}
    return need | ({"sm": min(need["sm"], need["gpus"])} if "sm" in need and "gpus" in need else {})


def _taken_from(need: Amounts, headrooms: Mapping[str, Headroom]) -> Amounts:
    """Returns what the job takes from a node. A whole GPU is taken with all its SMs and its memory."""
    if not (gpus := need.get("gpus")) or not ("gpus" in headrooms and headrooms["gpus"].capacity):
        return need
    whole = headrooms["gpus"].capacity
    return need | {name: gpus * headrooms[name].capacity / whole for name in ("sm", "hbm") if name in headrooms}


def futures_of(needs: Sequence[Amounts], headrooms: Mapping[str, Headroom], anchor: str) -> list[Future]:
    """Returns the kinds of jobs to expect.

    Each kind is the mean of the jobs of one size whose needs are about alike, and is weighted by what they hold.
    """
    kinds: dict[object, list[Amounts]] = {}
    left_out = _OF_GPUS[1:] if anchor == "gpus" else ()
    for given in needs:
        need = {name: amount for name, amount in given.items() if amount > 0 and name not in left_out}
        if need.get(anchor):
            sizes = tuple((name, round(math.log(amount / need[anchor], 4))) for name, amount in sorted(need.items()))
            kinds.setdefault((round(4 * math.log2(need[anchor])), sizes), []).append(need)
    means = (({name: fmean(one[name] for one in jobs) for name in jobs[0]}, len(jobs)) for jobs in kinds.values())
    if futures := [Future(need, jobs * need[anchor]) for need, jobs in means]:
        return sorted(futures, key=lambda one: -one.weight)[:MAX_FUTURES]
    each = MODEST_SHARE / (headrooms[anchor].capacity or 1) if anchor in headrooms else 0.0
    need = {name: each * headroom.capacity for name, headroom in headrooms.items() if name not in _OF_GPUS}
    return [Future(need | {anchor: 1}, 1)]


def _headrooms(answer: Answer, capacities: Amounts) -> dict[str, Headroom]:
    """Returns a node's headroom by dimension. `capacities` stand in for those that the node does not know."""
    signals, headrooms = answer.signals, dict(answer.headroom)
    used = {
        "storage": sum(disk.bytes_per_s or 0 for disk in signals.disks or ()),
        "net": sum(
            max(p.sent_bytes_per_s or 0, p.received_bytes_per_s or 0)
            for p in (*(signals.rdma or ()), *(signals.nics or ()))
        ),
    }
    for name, capacity in capacities.items():
        if name not in headrooms or headrooms[name].basis in ("measured", "assumed"):
            shares = shares_lost(answer.verdicts, signals.raid or (), name)
            cut, cases = max(shares.values(), default=0.0), tuple(shares)
            taken, left = headrooms[name].used if name in headrooms else used.get(name, 0.0), capacity * (1 - cut)
            headrooms[name] = Headroom(
                capacity=left, used=taken, free=max(0.0, left - taken), basis="configured", lowered_by=cases
            )
    return headrooms


def _single_gpu_shortfall(answer: Answer, need: Amounts) -> str | None:
    """Returns the dimension in which no single GPU has room for the job, if any. The node's sums may hide that."""
    gpus, sm, hbm = (need.get(name, 0.0) for name in _OF_GPUS)
    cards = [gpu for gpu in answer.signals.gpus or () if gpu.memory_bytes and not gpu.lost]
    if not cards or not (sm or hbm):
        return None
    if gpus:
        return "hbm" if hbm / gpus > max(gpu.memory_bytes or 0 for gpu in cards) else "sm" if sm > gpus else None
    if sm > 1 or hbm > max(gpu.memory_bytes or 0 for gpu in cards):
        return None  # it spreads over several
    roomy = [gpu for gpu in cards if (gpu.memory_bytes or 0) - (gpu.used_bytes or 0) >= hbm]
    loads = ((gpu.utilisation if gpu.sm_active is None else gpu.sm_active) or 0.0 for gpu in roomy)
    return "hbm" if not roomy else "sm" if min(loads) + sm > 1.02 else None


def _lowered(headroom: Headroom) -> str:
    return f", lowered by {' and '.join(headroom.lowered_by)}" if headroom.lowered_by else ""


def _refusal(
    node: str, answer: Answer, headrooms: Mapping[str, Headroom], need: Amounts, stranded: float
) -> Refusal | None:
    """Returns why a node cannot take the job, or None if it can."""
    if drain := next((one for one in answer.verdicts if one.drain and one.alarming), None):
        return Refusal(node=node, dimension=None, reason=f"its {drain.case} warrants a drain")
    free = {name: headroom.free for name, headroom in headrooms.items()}
    if short := packing.shortfalls(free, need):
        first = short[0]
        text = f"{first}: needs {amount_text(first, need[first])}, has {amount_text(first, free[first])}"
        text += _lowered(headrooms[first])
        if len(short) > 1:
            text += f"; short of {' and '.join(short[1:])} too"
        amounts = {"need": need[first], "free": free[first], "stranded_gpus": stranded}
        return Refusal(node=node, dimension=first, dimensions=tuple(short), reason=text, **amounts)
    if unknown := [name for name, amount in need.items() if amount and name not in headrooms]:
        hint = f"; give it as in --capacity {_TO_KNOW[unknown[0]]}" if unknown[0] in _TO_KNOW else ""
        text = f"{unknown[0]}: its headroom is unknown{hint}" if headrooms else "its answer has no headroom"
        return Refusal(node=node, dimension=unknown[0], dimensions=tuple(unknown), need=need[unknown[0]], reason=text)
    if name := _single_gpu_shortfall(answer, need):
        text = f"{name}: no single GPU has the room"
        return Refusal(
            node=node, dimension=name, dimensions=(name,), need=need[name], reason=text, stranded_gpus=stranded
        )
    return None


def _reason(free: Amounts, left: Amounts, futures: Sequence[Future], anchor: str) -> str:
    """Explains a node's place in the ranking by what the job would leave to future jobs."""
    unit = "core" if anchor == "cpu" else "GPU"
    if anchor not in free:
        return f"its {unit}s are unknown"
    if not left.get(anchor):
        return f"takes its last {unit}s" if free[anchor] else f"has no free {unit}s to strand"
    before, after = (packing.stranded(amounts, futures, anchor) for amounts in (free, left))
    amount, name = amount_text(anchor, left[anchor]), packing.scarcest(left, futures)
    rest = f"1 {unit} left" if amount == "1" else f"{amount} {unit}s left"
    if after < 0.05:
        return f"future jobs can use {'the' if amount == '1' else 'all'} {rest}"
    why = "as they come in larger sizes" if name == anchor else f"for want of {name}"
    return f"future jobs cannot use {after:.1f} of the {rest} ({before:.1f} now), {why}"


def _faults(answer: Answer, headrooms: Mapping[str, Headroom], need: Amounts) -> list[str]:
    """Returns the node's faults that may slow the job.

    A need of 0 says that the job does not mind that dimension; one that is not given says nothing.
    """
    lowered = [name for name, headroom in headrooms.items() if headroom.lowered_by and need.get(name, 1)]
    remarks = [f"{name}{_lowered(headrooms[name])[1:]}" for name in lowered]
    faults = {one.case for one in answer.verdicts if one.alarming and one.state == "open" and one.owner != "job"}
    faults -= {case for headroom in headrooms.values() for case in headroom.lowered_by}
    return [*remarks, f"has {some_of(sorted(faults))}"] if faults else remarks


def _nodelist(nodes: Sequence[str]) -> str:
    """Returns the nodes as a list for Slurm, by their short names where those are distinct."""
    short = {node if node[:1].isdigit() else node.partition(".")[0] for node in nodes}
    return fold(short if len(short) == len(nodes) else nodes, suffixes=False)


def place(
    gathered: NodeAnswers, need: Amounts, wanted: int, expected: Sequence[Amounts], capacities: Amounts
) -> Placement:
    """Builds the result of `place` for a job that needs `need` on each of `wanted` nodes."""
    doubts = gathered.doubts()
    answers = {node: answer for node, answer in gathered.briefs.items() if node not in doubts}
    by_node = {node: _headrooms((gathered.answers if capacities else answers)[node], capacities) for node in answers}
    has_gpus = any(headrooms["gpus"].capacity for headrooms in by_node.values() if "gpus" in headrooms)
    anchor = "cpu" if not has_gpus else "sm" if need.get("sm") and not need.get("gpus") else "gpus"
    running = [need_of(job) for answer in answers.values() for job in answer.signals.jobs or ()]
    largest = max(by_node.values(), key=lambda one: one[anchor].capacity if anchor in one else 0, default={})
    futures = futures_of(expected or [need, *running], largest, anchor)

    def stranded_gpus(amounts: Amounts) -> float:
        return round(packing.stranded(amounts, futures, anchor), 2) if has_gpus else 0.0

    scored, refused, total = [], [], 0.0
    for node, headrooms in by_node.items():
        free, taken = {name: headroom.free for name, headroom in headrooms.items()}, _taken_from(need, headrooms)
        total += (before := stranded_gpus(free))
        if refusal := _refusal(node, gathered.answers[node], headrooms, need, before):
            refused.append(refusal)
            continue
        left, faults = packing.leftovers(free, taken), _faults(answers[node], headrooms, need)
        choice = Choice(
            node=node,
            left={name: round(amount, 2) for name, amount in left.items()},
            stranded_gpus=stranded_gpus(left),
            stranded_before=before,
            reason="; ".join((_reason(free, left, futures, anchor), *faults)),
        )
        cost = packing.cost(free, taken, futures, anchor)
        scored.append(((bool(faults), anchor not in free, cost, node), choice))
    ranking = tuple(choice for _, choice in sorted(scored, key=lambda row: row[0]))
    fit = f"{len(ranking) or 'None'} of {count(len(by_node), 'node')} can take {amounts_text(need)}"
    return Placement(
        summary=f"{fit}, and {figure(wanted)} are wanted" if 0 < len(ranking) < wanted else fit,
        time=iso_time(gathered.time) if gathered.time else None,
        need=need,
        nodelist=_nodelist([one.node for one in ranking[:wanted]]) if len(ranking) >= wanted else None,
        ranking=ranking,
        refused=tuple(refused),
        unanswered=remarks_of([*gathered.unanswered, *doubts.items()]),
        remarks=remarks_of(gathered.remarks),
        stranded_gpus=round(total, 2),
        futures=tuple(one.need for one in futures),
    )
