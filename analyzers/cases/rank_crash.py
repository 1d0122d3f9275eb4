"""Detects a job that has died, and names the first rank to fail."""

from stallwatch.analyzers.case import CannotTell, Case, Finding, Limits, Outcome, Page, fact, symptom_of
from stallwatch.analyzers.findings.job_errors import finding_of_failure
from stallwatch.analyzers.findings.rank_ends import (
    SUBJECT,
    VERIFY,
    Failure,
    ends_by_rank,
    error_finding,
    failure_finding,
    first_failure,
    how_it_ended,
    is_remote,
    left_early,
)
from stallwatch.analyzers.findings.rank_states import is_of_files, require_ranks
from stallwatch.analyzers.findings.rank_words import name_ranks, sentences
from stallwatch.analyzers.pauses.crash_findings import rank_crashes
from stallwatch.analyzers.window import Window
from stallwatch.samples.environment import SourcedValue
from stallwatch.samples.ranks import RankEnd, RankStates
from stallwatch.schema.verdicts import NO_FILE

FILES = "the job's log, with its launcher's last lines"
_NATIVE = "Native code has crashed. Run it with `PYTHONFAULTHANDLER=1`, which prints the Python line, or keep its core."
REMEDIES = {
    "SIGKILL": "Nothing in the job sends that signal. It is most often the OOM killer's: look for `Killed process` in"
    " `sudo dmesg -T` on its node, or for OOMKilled in its pod's status.",
    "SIGBUS": "A mapped file could not be read or grown. Most often /dev/shm is full, or a file was replaced in use.",
    "SIGTERM": "Something outside the job ended this one process. Ask the node's logs who sent the signal.",
    "SIGABRT": "Add that rank's last lines. They tell whether native code gave up, or PyTorch's watchdog ended a rank"
    " that only waited.",
}


def judge(window: Window, limits: Limits) -> Outcome:
    if not is_of_files(window):
        return rank_crashes(window)
    job = require_ranks(window, FILES)
    if job.ends is None:
        return CannotTell(NO_FILE, f"add {FILES}")
    if failure := first_failure(job):
        if failure.case is None:
            return [_finding(job, failure)]
        return [] if failure.case == CASE.id else symptom_of(failure.case)  # the engine adds a signature's finding
    ends = ends_by_rank(job)
    causes = {end.cause for end in ends}
    if job.is_stuck:
        gone = left_early(job)
        return [_of_followers(job, gone)] if gone else symptom_of("collective-hang")
    if job.progress and causes == {"own"}:
        return symptom_of("collective-hang")
    if causes & {"rendezvous", "watchdog"}:
        return symptom_of("job-hang")
    if job.stop and causes <= {"peer lost", "own", "passed on"}:
        return [_of_stop(job.stop)]
    return [_of_followers(job, ends)] if causes - {"own"} else []


def _of_stop(stop: SourcedValue) -> Finding:
    is_limit = "time limit" in stop.value
    return Finding(
        subject=SUBJECT,
        owner="job",
        advice=True,
        what=f"The job was ended from outside, by {stop.value}. The errors after that only follow from it",
        evidence=(fact("ended by", stop.value, "", stop.source),),
        remedy="Ask for more time, or save before the end: `sbatch --signal` warns the job."
        if is_limit
        else "If that was not meant, ask the scheduler who ended it, as with `sacct -j JOB`.",
        verify=VERIFY,
    )


def _vagueness(end: RankEnd) -> tuple[bool, bool, int]:
    """Orders echoes by how much they tell of the cause."""
    return end.cause == "passed on" and not end.match, end.cause == "peer lost", end.order


def _of_followers(job: RankStates, ends: list[RankEnd]) -> Finding:
    """Returns the finding on a job of which only the ranks that followed have left a report."""
    first = min((end for end in ends if end.cause != "own"), key=_vagueness)
    if first.match:
        followers = {end.rank for end in ends if end.rank is not None and end.rank != first.rank}
        failure = Failure(first, () if first.rank is None else (first.rank,), (), tuple(sorted(followers)))
        return finding_of_failure(job, failure)
    ranks = {end.rank for end in ends if end.rank is not None and end.cause == first.cause}
    who = name_ranks(ranks) if ranks else "a rank"
    blamed: list[int] = []
    if first.cause == "library":
        blamed = list(ranks) if len(ranks) == 1 and not is_remote(first) else []
        whose = "which may come from another rank or the network" if is_remote(first) else "and no other cause is shown"
        what = f"{who} ended with an error inside NCCL, {whose}: {how_it_ended(first)}"
        remedy = "Run the job with `NCCL_DEBUG=INFO`, and read the first line with NCCL WARN, on any rank."
    elif first.cause == "passed on":
        what = f"a process of the job has failed, and only its supervisor's report is here: {first.error}"
        remedy = "Add the lines before it, or the log of the process that failed. They have the cause."
    elif first.cause == "mismatch":
        what = f"{who} got a message of the wrong size, so the ranks have called different collectives"
        remedy = "Run the job with `TORCH_DISTRIBUTED_DEBUG=DETAIL`, which names the ranks and their calls."
    else:
        size = max(job.world_size or 0, max(ranks, default=0) + 1)
        silent = [rank for rank in range(size) if rank not in ranks]
        # A launcher that saw these ranks fail first has ended the silent one itself.
        is_alone = len(silent) == 1 and len(ranks) > 1 and not any(end.pid or end.rank is None for end in ends)
        blamed = silent if is_alone else []
        gone = f"only {name_ranks(blamed)} has not reported that" if blamed else "nothing tells which, or why it ended"
        what = sentences(f"{who} lost the connection to another rank", gone)
        remedy = "Add the logs of the other ranks and nodes, and look in `sudo dmesg -T` on the peer's node."
    return error_finding(job, first, what, remedy, blamed)


def _finding(job: RankStates, failure: Failure) -> Finding:
    first = failure.first
    if first.cause == "unreachable":
        what = "has died, or its node cannot be reached"
        remedy = "See whether its node is up and its process is there, and read `sudo dmesg -T` on that node."
    elif first.error:
        what = f"failed first, with {how_it_ended(first)}"
        remedy = "Start from that rank's traceback. What the other ranks and the launcher print after it only follows."
    elif first.signal:
        what, remedy = f"was ended by {first.signal}", REMEDIES.get(first.signal, _NATIVE)
    else:
        what = f"exited with status {first.status}"
        remedy = "Add that rank's own output, which has the reason. Under torchrun, `@record` puts it in the summary."
    return failure_finding(job, failure, what, "job", remedy, VERIFY)


CASE = Case(
    "rank-crash",
    Limits,
    judge,
    Page(
        title="A rank has crashed",
        raised="On a live node, a rank has been killed by a signal or has exited with an error, and nobody asked the"
        " job to end. The verdict names the first rank that left its process group. A server counts too, if it uses a"
        " GPU or a framework. It does not wait for a core dump to be written, and it names a DataLoader worker that"
        " a signal killed just before."
        "\n`stallwatch analyze` raises it if a job's log shows that a rank ended with an exception, a signal or an"
        " error status, or if NCCL's RAS reports a rank as dead. It names the rank that failed first, which is often"
        " not the one that torchrun calls the root cause."
        "\nSome errors are reported under their own case, with the rank: `memory-pressure`, `hbm-pressure`,"
        " `gpu-fault`, `nccl-init-failure` and `rdma-link`.",
        quiet="The job ends normally, or goes on making steps after an exception. Ranks are not blamed if they only"
        " lose a peer, time out, or are ended by their launcher. In a log, Ctrl-C, a cancellation, a preemption and a"
        " time limit are notes.",
        cost="It is a risk, and never warrants a drain.",
        fix="Start from the exception or signal of the rank that failed first.",
        proof="lab",
        proof_detail="Real jobs in which a rank raises an exception, crashes, dumps core, is killed, runs out of"
        " memory or ends early. The logs of real torchrun and spawn jobs on CPUs, and logs that we wrote from public"
        " bug reports. The logs of srun, mpirun, DeepSpeed and RAS are simulated.",
    ),
    needs_load=False,
    of_ranks=True,
    lowers=(),
    tenant_safe=True,
    cause=lambda _: "a crash",
    event="crash",
)
