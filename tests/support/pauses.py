"""Simulated snapshots of ranks that have stopped."""

from stallwatch.samples import GroupCalls, JobPause, Pauses, RankSnapshot, ThreadState
from support.samples import Player, job, rank

LOOP = ("<module> (app/train.py:90)", "train (app/train.py:41)")
LOCKED = (*LOOP, "evict_cache (app/cache.py:88)")
BACKWARD = (*LOOP, "backward (torch/_tensor.py:625)")


def thread(pid, doing, frames=LOOP, **fields):
    own = max((at for at, frame in enumerate(frames) if "(app/" in frame), default=None)
    return ThreadState(
        **{"pid": pid, "tid": pid, "name": "python", "doing": doing, "frames": frames, "own": own} | fields
    )


def snapshot(number, doing, frames=LOOP, others=(), driver=(), **fields):
    threads = thread(70 + number, doing, frames, **dict(driver)), *others
    return RankSnapshot(pid=70 + number, rank=number, threads=threads, **fields)


def called(kind="all-reduce", number=5121, group="gloo", **fields):
    return GroupCalls(kind=kind, number=number, group=group, **fields)


def waiting(number, *calls, frames=BACKWARD):
    return snapshot(number, "native", frames, in_gloo=True, calls=calls or (called(),))


def paused(*snapshots, seconds=22, step_s=0.3, spans_nodes=False, beside=(), player=None, **of_job):
    """Plays a pause in which each snapshot comes again every second. A function is called with that second."""
    player = player or Player()
    for second in range(seconds):
        ranks = tuple(one(second) if callable(one) else one for one in snapshots)
        cards = {one.pid: ("0000:10:00.0",) * one.has_accelerator for one in ranks}
        jobs = job(*(rank(one.pid, 0.0, rank=one.rank, accelerators=cards[one.pid]) for one in ranks), **of_job)
        span_s = 1.0 if second else None
        pause = JobPause(
            id="slurm:8812", stopped_s=second + 2, step_s=step_s, ranks=ranks, span_s=span_s, spans_nodes=spans_nodes
        )
        player.play(1, jobs, Pauses(jobs=(pause,)), *beside)
    return player
