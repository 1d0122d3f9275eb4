"""Puts the roots of a job's waits into the sentences of a verdict."""

from collections.abc import Collection, Iterator

from stallwatch.analyzers.case import fact
from stallwatch.analyzers.findings import rank_stacks
from stallwatch.analyzers.findings.rank_waits import Reason, Root, Waits
from stallwatch.analyzers.findings.rank_words import name_call, name_ranks, sentences, verb
from stallwatch.samples.ranks import WORLD, Call, RankProgress, RankStates
from stallwatch.schema.verdicts import Evidence
from stallwatch.text import duration

MAX_ROOTS = 3
FABRIC = (
    "If these are all of the job's ranks, look at the fabric: `stallwatch fleet` on its nodes shows ports that are down"
    " or have errors, and NCCL's log any completion that failed. Otherwise add the files of the other ranks."
)
_FIND_IT = (
    "While it hangs, `py-spy dump` of that rank shows where it is. Look for what only it does, such as a checkpoint, a"
    " slow or empty shard, or a branch that skips a collective."
)
_SAME_ORDER = (
    "Every rank must call the same collectives, in the same order and with the same sizes. Look for a branch on the"
    " rank or on its data. `TORCH_DISTRIBUTED_DEBUG=DETAIL` stops the job at the first difference."
)
REMEDIES: dict[Reason, str] = {
    "absent": _FIND_IT,
    "silent": f"Read that rank's own log, and see whether its node is up. {_FIND_IT}",
    "late": f"{_FIND_IT} If that has to take so long, raise the timeout of `init_process_group`.",
    "stalled": "Its GPU is stuck before or in that call. Look for a CUDA error in that rank's log, and for an Xid in"
    " `sudo dmesg -T` on its node.",
    "mismatch": _SAME_ORDER,
    "order": _SAME_ORDER,
    "inside": FABRIC,
    "unknown": "Add the logs of all ranks, or their Flight Recorder dumps. `TORCH_NCCL_DUMP_ON_TIMEOUT=1` with"
    " `TORCH_NCCL_TRACE_BUFFER_SIZE=2000` has PyTorch write those. Of RAS, take `ncclras -v` or `ncclras -f json`.",
}


def at(line: str | None) -> str:
    return f", in {line}" if line else ""


def _call_in_group(job: RankStates, call: Call, *, sized: bool = False) -> str:
    named = (group.description for group in job.groups if group.name == call.group != WORLD)
    description = next(named, None)
    return f"{name_call(call, sized=sized)}{f' of {description}' if description else ''}{at(call.line)}"


def evidence_on(job: RankStates, progress: RankProgress, root: Root) -> Evidence:
    """Returns how far a rank at fault has come."""
    who, number = name_ranks([progress.rank], job), progress.entered.get(root.call.group or "")
    if open_calls := [call for call in progress.calls if call.is_open]:
        return fact(f"oldest open call of {who}", name_call(open_calls[0]), "", progress.source)
    if progress.calls:
        return fact(f"last call of {who}", _call_in_group(job, progress.calls[-1]), "", progress.source)
    if number:
        return fact(f"collectives that {who} has entered", number, "", progress.source)
    return fact(f"open calls of {who}", 0, "", progress.source)


def _cause(job: RankStates, root: Root) -> str:
    """Returns why the call of a root does not end."""
    odd, other = root.odd, root.odd_call
    who, has = name_ranks(odd, job), verb(odd, "has", "have")
    if root.reason == "absent":
        return f"{who} {has} not entered it"
    if root.reason == "silent":
        dumped = {one.rank for one in job.progress if one.is_whole}
        trace = "left no dump that can be read" if dumped and dumped.isdisjoint(odd) else "reported no timeout"
        return f"only {who} {has} {trace}" if root.is_certain else f"{who} {has} {trace}, so none can be blamed"
    if root.reason == "late" and other:
        return f"{who} entered it {duration((other.time or 0) - (root.call.time or 0))} later, after the timeout"
    if root.reason == "stalled":
        if other is None:
            return f"{who} {has} enqueued it, but {verb(odd, 'its GPU has', 'their GPUs have')} not begun it"
        return f"{who} {has} not finished {_call_in_group(job, other)}, which the others have"
    if root.reason == "mismatch" and other:
        return f"{who} called {name_call(other, sized=other.name == root.call.name)} instead{at(other.line)}"
    if root.reason == "order" and other:
        return f"{who} {verb(odd, 'waits', 'wait')} for them in {_call_in_group(job, other)}"
    if root.reason == "inside":
        is_all = job.world_size or root.call.group != WORLD
        who = "every rank of its group" if is_all else "every rank that is shown"
        return f"{who} has entered it, so none is to blame; that points to the fabric"
    return "nothing shows which rank they wait for"


def _wait(job: RankStates, root: Root) -> str:
    is_sized = root.reason == "mismatch" and root.odd_call is not None and root.odd_call.name == root.call.name
    wait = verb(root.waiters, "waits", "wait")
    return f"{name_ranks(root.waiters, job)} {wait} in {_call_in_group(job, root.call, sized=is_sized)}"


def _stacks_of(job: RankStates, ranks: Collection[int]) -> Iterator[str]:
    stacks = [stack for stack in job.stacks if stack.rank in ranks]
    return (f"rank {stack.rank} {rank_stacks.activity(stack)}" for stack in stacks[:MAX_ROOTS])


def summary(job: RankStates, waits: Waits) -> str:
    """Returns who waits in which call, and for whom."""
    roots = [root for root in waits.roots if root.is_certain] or waits.roots[:1]
    blamed = {rank for root in roots if root.is_certain for rank in root.odd}
    parts, told, direct = list[str](), set[int](), set[int]()
    for root in sorted(roots, key=lambda root: (-len(root.odd), min(root.odd, default=0))):
        if len(parts) < 2 * MAX_ROOTS and (not parts or not told.issuperset(root.odd)):
            wait = _wait(job, root)
            parts += [_cause(job, root)] if wait in parts[-2:] else [wait, _cause(job, root)]
            told.update(root.odd)
            direct.update(root.waiters)
    if untold := blamed - told:
        parts.append(f"{name_ranks(untold, job)} also {verb(untold, 'holds', 'hold')} others up")
    parts += _stacks_of(job, blamed)
    if behind := set(waits.waiting) - direct - told - blamed:
        parts.append(f"{name_ranks(behind, job)} {verb(behind, 'waits', 'wait')} in other calls")
    if any(one.is_whole for one in job.progress) and (unseen := set(waits.silent) - told - blamed):
        parts.append(f"nothing shows {name_ranks(unseen)}")
    return sentences(*parts)


def remedy(job: RankStates, root: Root) -> str:
    """Returns what to do about the first root."""
    if stack := next((stack for stack in job.stacks if root.is_certain and stack.rank in root.odd), None):
        return rank_stacks.remedy_for(stack)
    if root.is_certain:
        can_be_found = all(rank >= 0 or rank in job.pids for rank in root.odd)
        return REMEDIES[root.reason if can_be_found else "unknown"]
    uncertain: dict[Reason, Reason] = {"silent": "unknown", "absent": "order", "late": "order", "stalled": "inside"}
    return REMEDIES[uncertain.get(root.reason, root.reason)]
