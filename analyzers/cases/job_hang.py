"""Detects a job that has stopped with no collective to blame."""

from stallwatch.analyzers.case import CannotTell, Case, Finding, Limits, Outcome, Page, combine, fact
from stallwatch.analyzers.findings import rank_stacks
from stallwatch.analyzers.findings.rank_ends import SUBJECT, VERIFY, ends_by_rank, error_finding, first_failure
from stallwatch.analyzers.findings.rank_states import is_of_files, require_ranks
from stallwatch.analyzers.findings.rank_words import name_ranks, sentences
from stallwatch.analyzers.pauses.hangs import job_hangs
from stallwatch.analyzers.pauses.servers import judge_scrapes
from stallwatch.analyzers.window import Window
from stallwatch.samples.ranks import RankEnd, RankStack, RankStates
from stallwatch.samples.requests import ServerMetrics
from stallwatch.schema.verdicts import NO_FILE

FILES = "the output of `py-spy dump --pid PID` for each rank, twice and a minute apart"
AT_START = (
    "Check that every node's launcher has started, with the same world size, and can reach MASTER_ADDR and its port."
)


def judge(window: Window, limits: Limits) -> Outcome:
    if not is_of_files(window):
        return job_hangs(window, CASE.id)
    if (scraped := window.latest(ServerMetrics)) and not window.latest(RankStates):
        return combine([judge_scrapes(window, reading) for reading in scraped.servers])
    job = require_ranks(window, FILES)
    if job.is_stuck or first_failure(job):
        return CannotTell(NO_FILE, f"add {FILES}")
    if ends := [end for end in ends_by_rank(job) if end.cause in ("rendezvous", "watchdog")]:
        return [_of_errors(job, [end for end in ends if end.cause == ends[0].cause])]
    if not job.stacks:
        return CannotTell(NO_FILE, f"add {FILES}")
    if any(stack.has_moved for stack in job.stacks):
        return []
    if not all(map(rank_stacks.is_still, job.stacks)):
        return CannotTell("one stack of a rank does not show that it has stopped", "add a second, a minute later")
    if rank_stacks.split_by_wait(job.stacks).waiters:
        return CannotTell("the ranks wait in collectives or for their GPUs")
    stuck = [stack for stack in job.stacks if _is_stuck(stack)]
    return [_finding(job, stuck)] if stuck else CannotTell("no rank waits in a training loop or in the rendezvous")


def _is_stuck(stack: RankStack) -> bool:
    """Tells whether a rank that has not moved is stuck. One that runs may just be in its hottest line."""
    if rank_stacks.awaited_by(stack) == rank_stacks.RENDEZVOUS:
        return True
    return stack.is_blocked and rank_stacks.is_in_training(stack) and not rank_stacks.long_phase_of(stack)


def _of_errors(job: RankStates, ends: list[RankEnd]) -> Finding:
    ranks = {end.rank for end in ends if end.rank is not None}
    who, first = name_ranks(ranks) if ranks else "a rank or its launcher", ends[0]
    blamed = ranks if first.cause == "watchdog" and len(ends) == 1 else set()
    if first.cause == "watchdog":
        what = f"on {who}, PyTorch's {first.error}: a call into CUDA or NCCL does not return, or holds the GIL"
        remedy = "Look for an Xid in `sudo dmesg -T` on its node. Next time, take `py-spy dump --native` of that rank."
    else:
        what, remedy = f"the job never started: {who} gave up waiting for the others, with {first.error}", AT_START
    return error_finding(job, first, what, remedy, blamed)


def _finding(job: RankStates, stuck: list[RankStack]) -> Finding:
    joining = [stack for stack in stuck if rank_stacks.awaited_by(stack) == rank_stacks.RENDEZVOUS]
    # The ranks in the rendezvous only wait for those that are not.
    odd = (
        [stack for stack in job.stacks if rank_stacks.awaited_by(stack) != rank_stacks.RENDEZVOUS] if joining else stuck
    )
    first = (odd or joining)[0]
    alike = [stack for stack in odd or joining if stack.frames == first.frames]
    return Finding(
        subject=SUBJECT,
        owner="job",
        what=sentences(
            "the job has not moved between two dumps",
            f"{rank_stacks.name_stacks(joining)} {'has' if len(joining) == 1 else 'have'} come to the rendezvous"
            if joining and odd
            else "",
            f"{'each of ' * (len(alike) > 1)}{rank_stacks.name_stacks(alike)} {rank_stacks.activity(first)}",
        ),
        evidence=(fact("dumps", first.looks, "", first.source),),
        remedy=AT_START if joining else rank_stacks.remedy_for(first),
        verify=VERIFY,
        ranks=rank_stacks.ranks_of(odd),
        hosts=rank_stacks.hosts_of_stacks(odd, job),
    )


CASE = Case(
    "job-hang",
    Limits,
    judge,
    Page(
        title="A job has stopped, with no collective to blame",
        raised="On a live node, a job that was making steps has made no progress for 18 s, and no rank waits in a"
        " collective. The limit is at least three step times, and 120 s where slow work can look like a hang, as while"
        " a file is flushed."
        "\nA server hangs if its requests have waited for 18 s while it computed nothing and sent no reply, whatever"
        " its health check says. One more sign is needed: a blocked thread, the server's own metrics, or several"
        " requests that have waited five times as long as the slowest before them (at most 120 s). One worker among"
        " several hangs if its own thread is blocked, or stays in one request for 120 s."
        "\n`stallwatch analyze` raises it if two py-spy dumps show the job blocked at the same place, in its training"
        " loop or in the rendezvous. It also does if the job's log shows that the rendezvous timed out or that"
        " PyTorch's watchdog was stuck, or if two scrapes of a server's metrics show running requests and no progress"
        " between them.",
        quiet="A rank is running, has moved between the dumps, or is saving, loading, evaluating or compiling. Idle"
        " servers, shells and notebooks raise nothing, and neither does a job in a debugger. One dump alone is not"
        " enough. Note that two dumps cannot tell a hang from a job that nearly always waits for its data loader."
        "\nFor a server, nothing is raised for a long request that computes or waits for its GPU, for a long poll or"
        " an event stream, or while a model loads.",
        cost="On a live node, all of the job's time, or one worker's share. From files it is a risk. It never"
        " warrants a drain.",
        fix="Look at the job's stacks, fix what it waits for, and restart it.",
        proof="lab",
        proof_detail="A real job that deadlocks, and real servers that deadlock or are stopped. Jobs that wait at a"
        " prompt, serve long requests or are being debugged raise nothing. A long kernel on an H100. The files for"
        " `analyze` are simulated.",
    ),
    needs_load=False,
    of_ranks=True,
    lowers=(),
    tenant_safe=True,
    cause=lambda one: f"a hang in {one.culprit}" if one.culprit else "a hang",
    event="hang",
)
