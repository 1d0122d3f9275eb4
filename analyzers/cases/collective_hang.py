"""Detects ranks that wait in a collective which does not complete, and names the ranks that they wait for."""

from collections.abc import Iterator

from stallwatch.analyzers.case import CannotTell, Case, Finding, Limits, Outcome, Page, fact, symptom_of
from stallwatch.analyzers.findings import hang_words, rank_stacks
from stallwatch.analyzers.findings.rank_ends import SUBJECT, first_failure, left_early
from stallwatch.analyzers.findings.rank_stacks import Split, name_stacks
from stallwatch.analyzers.findings.rank_states import is_of_files, require_ranks
from stallwatch.analyzers.findings.rank_waits import Waits, follow_waits
from stallwatch.analyzers.findings.rank_words import hosts_of, known_ranks, name_call, name_ranks, sentences, verb
from stallwatch.analyzers.pauses.hangs import collective_hangs
from stallwatch.analyzers.window import Window
from stallwatch.config import Share
from stallwatch.samples.ranks import Call, RankStack, RankStates
from stallwatch.schema.verdicts import NO_FILE, Evidence
from stallwatch.text import duration

FILES = "the job's log, or its ranks' Flight Recorder dumps"
AGAIN = "take the same again a minute later, and give both"
VERIFY = "The job makes steps again."
ONE_MOMENT = "This shows one moment. If no timeout brought it about, look again in a minute before you end the job."


class HangLimits(Limits, frozen=True):
    """Sets when ranks of which nothing is known are blamed."""

    # Of the job's ranks. Where more are silent, it is likelier that their files were left out.
    max_silent_share: Share = 0.25


def judge(window: Window, limits: HangLimits) -> Outcome:
    if not is_of_files(window):
        return collective_hangs(window, CASE.id)
    job = require_ranks(window, FILES)
    waits = follow_waits(job, limits.max_silent_share)
    if (failure := first_failure(job)) and (waits.roots or job.is_stuck or job.progress):
        return symptom_of(failure.case or "rank-crash")
    if job.is_stuck and left_early(job):
        return symptom_of("rank-crash")
    of_calls, of_stacks = _judge_calls(job, waits), _judge_stacks(job)
    findings = [one for outcome in (of_calls, of_stacks) if isinstance(outcome, list) for one in outcome]
    if findings:
        return [max(findings, key=lambda finding: bool(finding.ranks))]
    return of_calls if of_stacks is None else of_stacks


def _judge_calls(job: RankStates, waits: Waits) -> Outcome:
    if unresponsive := [one.rank for one in job.progress if one.is_unresponsive]:
        return [_of_unresponsive(job, unresponsive)]
    if waits.is_moving or (job.is_moving and not job.is_stuck):
        return []
    if waits.roots and (job.is_stuck or _is_shown_by_one_look(job, waits)):
        return [_finding(job, waits)]
    if waits.roots:
        return CannotTell("calls are open, as they also are in a job that runs", AGAIN)
    if any(one.is_whole for one in job.progress):
        if waits.silent:
            return CannotTell(f"no call is open, but nothing shows {name_ranks(waits.silent)}", "add every rank's dump")
        if any(one.calls and one.calls[-1].state == "over" for one in job.progress):
            return CannotTell("no call is open, but gloo records a timeout as an end", "add the job's log")
        return []
    if job.is_stuck:
        return [_of_unnamed(job)]
    if job.ends is None and job.world_size:
        return CannotTell("no rank is seen to stay behind the others", AGAIN)
    return CannotTell(NO_FILE, f"add {FILES}")


def _is_shown_by_one_look(job: RankStates, waits: Waits) -> bool:
    """Tells whether these waits are a hang, though nothing shows that they last."""
    if len(job.progress) < 2 and not any(root.is_certain and root.odd for root in waits.roots):
        return False
    return any(
        (root.is_certain and root.reason != "unknown") or root.reason in ("mismatch", "order", "silent", "late")
        for root in waits.roots
    )


def _judge_stacks(job: RankStates) -> Outcome | None:
    """Judges the stacks, or returns None if there are too few to compare."""
    if len(job.stacks) < 2:
        return None
    split = rank_stacks.split_by_wait(job.stacks)
    if any(stack.has_moved for stack in split.waiters):
        return []
    is_lasting = job.is_stuck or all(map(rank_stacks.is_still, split.waiters))
    if len(split.others) > len(split.waiters):
        if any(stack.has_moved for stack in split.others) and not split.waiters:
            return []
        return CannotTell("most ranks are in no collective", AGAIN)
    for stack in () if job.is_stuck else split.others:
        who = name_stacks([stack])
        if phase := rank_stacks.long_phase_of(stack):
            return CannotTell(f"the ranks wait for {who}, which is in {phase}", "see whether that ends")
        if stack.has_moved or not (stack.is_blocked or rank_stacks.is_still(stack)):
            return CannotTell(f"the ranks wait for {who}, which is at work", AGAIN)
    if not (split.others or job.is_stuck or all(map(rank_stacks.collective_in, split.waiters))):
        return CannotTell(
            "the ranks wait for their GPUs or gradients, as they also do in a job that runs", f"add {FILES}"
        )
    return [_of_stacks(job, split, is_lasting)]


def _of_stacks(job: RankStates, split: Split, is_lasting: bool) -> Finding:
    called = [(stack, rank_stacks.collective_in(stack)) for stack in split.waiters]
    usual = (None, split.collective)
    strays = [stack for stack, name in called if name not in usual and not split.others]
    waiters = [stack for stack, name in called if name in usual or split.others]
    shown = next((stack for stack, name in called if name == split.collective), waiters[0])
    call = f"in {name_call(Call(name=split.collective))}" if split.collective else "for gradients or for the GPU"
    wait = f"{name_stacks(waiters)} {'waits' if len(waiters) == 1 else 'wait'} {call}"
    odd: list[RankStack] = split.others or (strays if len(strays) < len(waiters) else [])
    if split.others:
        causes = [f"{name_stacks([stack])} {rank_stacks.activity(stack)}" for stack in split.others[:3]]
        causes += [f"{name_stacks(split.others[3:])} did not come either"] if split.others[3:] else []
        remedy = rank_stacks.remedy_for(split.others[0])
    elif strays:
        other = name_call(Call(name=rank_stacks.collective_in(strays[0])))
        causes = [f"{name_stacks(strays)} called {other} instead{hang_words.at(strays[0].line)}"]
        remedy = hang_words.REMEDIES["mismatch"]
    else:
        causes, remedy = ["every rank that was dumped is there, so none of them is to blame"], hang_words.FABRIC
    return Finding(
        subject=SUBJECT,
        owner="job" if split.others or strays else "shared",
        what=sentences(wait + hang_words.at(shown.line), *causes),
        evidence=tuple(fact(f"dumps of {name_stacks([one])}", one.looks, "", one.source) for one in (*odd[:3], shown)),
        remedy=remedy if is_lasting else f"{remedy} {ONE_MOMENT}",
        verify=VERIFY,
        ranks=rank_stacks.ranks_of(odd),
        hosts=rank_stacks.hosts_of_stacks(odd, job),
    )


def _duration(job: RankStates, source: str) -> Iterator[Evidence]:
    if job.stuck_s:
        yield fact("no progress for", duration(job.stuck_s), "", source)


def _of_unresponsive(job: RankStates, ranks: list[int]) -> Finding:
    source = next(one.source for one in job.progress if one.is_unresponsive)
    return Finding(
        subject=SUBJECT,
        owner="job",
        what=sentences(
            f"{name_ranks(ranks, job)} {verb(ranks, 'does', 'do')} not answer NCCL's RAS, so no collective can complete"
        ),
        evidence=(fact("ranks that do not answer", len(ranks), "", source), *_duration(job, source)),
        remedy="On its node, see with `ps -o stat,wchan -p PID` whether the process is stopped, blocked or gone.",
        verify=VERIFY,
        ranks=known_ranks(ranks),
        hosts=hosts_of(ranks, job),
    )


def _of_unnamed(job: RankStates) -> Finding:
    return Finding(
        subject=SUBJECT,
        owner="job",
        what="A collective has timed out, but on none of the ranks that are shown",
        evidence=(fact("ranks shown", len(job.progress), "", job.source),),
        remedy=hang_words.REMEDIES["unknown"],
        verify=VERIFY,
    )


def _finding(job: RankStates, waits: Waits) -> Finding:
    blamed = {rank for root in waits.roots if root.is_certain for rank in root.odd}
    root = next((root for root in waits.roots if root.is_certain), waits.roots[0])
    evidence = [fact("ranks that wait", len(set(waits.waiting) - blamed), "", root.call.source)]
    evidence += _duration(job, root.call.source)
    at_fault = sorted((one for one in job.progress if one.rank in blamed), key=lambda one: one.rank)
    evidence += (hang_words.evidence_on(job, one, root) for one in at_fault[: hang_words.MAX_ROOTS])
    remedy = hang_words.remedy(job, root)
    return Finding(
        subject=SUBJECT,
        owner="shared" if root.reason == "inside" else "job",
        what=hang_words.summary(job, waits),
        evidence=tuple(evidence),
        remedy=remedy if job.is_stuck or root.reason in ("mismatch", "late") else f"{remedy} {ONE_MOMENT}",
        verify=VERIFY,
        ranks=known_ranks(blamed),
        hosts=hosts_of(blamed, job),
    )


CASE = Case(
    "collective-hang",
    HangLimits,
    judge,
    Page(
        title="Ranks wait in a collective that does not complete",
        raised="On a live node, ranks wait in a collective or in the rendezvous, and no rank has made any progress for"
        " 18 s. The verdict says what the ranks are waiting for, and keeps the stacks of all of them. The limit is at"
        " least three step times, and 120 s where slow work can look like a hang, as in a rendezvous with other nodes."
        "\n`stallwatch analyze` finds it in timeouts in a job's log, in Flight Recorder dumps, in py-spy dumps, or in"
        " two NCCL RAS reports that show the same uneven counts of collectives."
        "\nThe waits are followed across process groups. The blame goes to the ranks that have not entered the"
        " collective, have called a different one, or have enqueued it without running it. If all ranks are inside the"
        " same collective, none is blamed, and the verdict points to the network.",
        quiet="On a live node, a rank is making progress with a checkpoint, loading, evaluation or compilation. A"
        " suspended job and an idle server raise nothing either."
        "\nIn files, every call has completed, or the job moved on between two dumps or RAS reports. One RAS report"
        " with uneven counts is not enough, and an all-to-all may have different sizes on different ranks. A rank"
        " whose stack shows useful work is not blamed, unless the others have timed out. Waits that follow a crash are"
        " reported as that crash.",
        cost="On a live node, all of the job's time. From files it is a risk. It never warrants a drain.",
        fix="Look at the stack of the rank at fault, fix what it waits for, and restart the job.",
        proof="lab",
        proof_detail="Real jobs over gloo, in which a rank is stopped, calls the wrong collective, loops, or blocks on"
        " a lock, a file or a socket. The dumps, logs and stacks of real gloo jobs with three ranks. The Flight"
        " Recorder dumps of two 16-rank jobs with injected faults, from NVIDIA's resiliency extension. Two ranks over"
        " NCCL on one H100, live and by their log and dumps. RAS reports are simulated.",
    ),
    needs_load=False,
    of_ranks=True,
    lowers=(),
    tenant_safe=True,
    cause=lambda one: f"a hang in {one.culprit}" if one.culprit else "a hang in a collective",
    event="hang",
)
