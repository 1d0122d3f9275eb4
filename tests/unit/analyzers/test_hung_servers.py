"""`job-hang` for servers, on simulated snapshots."""

import pytest

from stallwatch.samples import JobPause, Pauses, RankSnapshot
from stallwatch.samples.pauses import Unanswered
from stallwatch.samples.requests import SilentWorker
from support.pauses import thread
from support.samples import Player, job, profile, rank

LOOP = thread(70, "input", ("main (app/serve.py:9)", "select (python3.12/selectors.py:468)"), running_s=0.2, wakeups=90)
POOL = ("_worker (futures/thread.py:89)",)
STEP = (*POOL, "step (app/engine.py:41)")
SPINNING = profile((99, "", {"tid": 71, "library": "libcuda.so.1"}))


def engine(doing, frames=STEP, **fields):
    return thread(70, doing, frames, tid=71, name="engine", **fields)


def silent(one, seconds=20, beside=(), process=(), others=(), **requests):
    player, cards = Player(), ("0000:10:00.0",) * (SPINNING in beside)
    jobs = job(rank(running=0.0, tid=71, accelerators=cards), serves=True)
    for second in range(4, seconds + 1):
        unanswered = Unanswered(**{"waiting": 1, "answered": 500, "slowest_s": 0.5} | requests)
        ranks = (RankSnapshot(pid=70, threads=(LOOP, one, *others), has_accelerator=bool(cards), **dict(process)),)
        span_s = 1.0 if second > 4 else None
        pause = JobPause(id="slurm:8812", stopped_s=second, ranks=ranks, span_s=span_s, requests=unanswered)
        player.play(1, jobs, Pauses(jobs=(pause,)), *beside)
    return player


def test_a_blocked_engine_is_named_with_its_stack_until_it_goes_on():
    player = silent(engine("lock"))
    verdict = player.outcome("job-hang")
    assert verdict.summary == (
        "Job 8812 has made no progress for 20 s, and 1 request is unanswered. Its thread engine waits for a lock in"
        " step (app/engine.py:41)"
    )
    assert (verdict.lost.share, verdict.stacks[0].threads[0].frames) == (1, STEP)
    assert player.outcome("collective-hang") == "ruled out"
    assert player.play(9, job(rank()), Pauses()).events[-1][1].state == "closed"


@pytest.mark.parametrize(
    ("one", "options", "words"),
    [
        (engine("lock", POOL), {"waiting": 4}, "None of its threads works on them"),
        (engine("sleep", ends_in_s=9000.0), {}, "sleeps in step"),
        (engine("sleep", wakeups=10, running_s=0.001), {"waiting": 4}, "sleeps in step"),
        (engine("running", running_s=1.0), {"waiting": 4, "beside": [SPINNING]}, "waits for its GPU in step"),
        (engine("event"), {"engine_is_flat": True}, "waits for an event"),
    ],
)
def test_other_hangs(one, options, words):
    assert words in silent(one, **options).outcome("job-hang").summary


COMPUTING = profile((99, "", {"tid": 71, "library": "libtorch_cpu.so"}))
LOOK_ALIKES = {
    "a long poll": (engine("lock", POOL), {}),
    "streams that are always open": (engine("lock"), {"waiting": 0}),
    "a request that computes": (engine("running", running_s=1.0), {"waiting": 4, "beside": [COMPUTING]}),
    "one that computes in native threads": (engine("native"), {"waiting": 4, "process": {"native_s": 0.9}}),
    "one that waits for its GPU": (engine("running", running_s=1.0), {"beside": [SPINNING]}),
    "one that sleeps for a known time": (engine("sleep", ends_in_s=2.0), {"waiting": 4}),
    "one that holds the lock meanwhile": (
        engine("lock"),
        {"others": [thread(70, "sleep", STEP, tid=72, ends_in_s=9.0)]},
    ),
    "a long poll beside a thread that slept before": (engine("sleep", ends_in_s=3000.0, asleep_s=600.0), {}),
    "requests that are always long": (engine("socket"), {"waiting": 4, "slowest_s": 30.0}),
    "a model that is read": (engine("file"), {"waiting": 4, "answered": 0, "process": {"io_bytes": 1 << 26}}),
    "a model that is fetched": (engine("socket"), {"waiting": 4, "answered": 0}),
    "a debugger": (engine("debugger"), {"waiting": 4}),
}


@pytest.mark.parametrize("name", LOOK_ALIKES)
def test_look_alikes_are_quiet(name):
    one, options = LOOK_ALIKES[name]
    player = silent(one, 26, **options)
    assert not [verdict for _, verdict in player.events if verdict.case == "job-hang"]
    assert "failed" not in player.outcome("job-hang")


def one_of_four(*threads, seconds=26, waiting=1, process=(), **requests):
    """Process 70 is silent, while three other workers answer."""
    player, jobs = Player(), job(rank(running=0.0), serves=True)
    for second in range(4, seconds + 1):
        pause = JobPause(
            id="slurm:8812",
            stopped_s=second,
            ranks=(RankSnapshot(pid=70, threads=threads, **dict(process)),),
            span_s=1.0 if second > 4 else None,
            requests=Unanswered(**{"answered": 500, "slowest_s": 0.5} | requests),
            workers=4,
            silent_workers=(SilentWorker(70, second, waiting, 100),),
        )
        player.play(1, jobs, Pauses(jobs=(pause,)))
    return player


def test_a_blocked_worker_costs_its_share():
    verdict = one_of_four(LOOP, engine("lock")).outcome("job-hang")
    assert verdict.summary == (
        "One of the 4 workers of Job 8812 has made no progress for 26 s, and 1 request is unanswered. Its thread engine"
        " waits for a lock in step (app/engine.py:41)"
    )
    assert (verdict.subject, verdict.lost.share, verdict.stacks[0].threads[0].frames) == ("PID 70", 0.25, STEP)


def test_a_worker_that_waits_on_a_socket_hangs_only_after_two_minutes():
    assert "too short" in one_of_four(thread(70, "socket", STEP), seconds=110).outcome("job-hang")
    assert "on a socket" in one_of_four(thread(70, "socket", STEP), seconds=130).outcome("job-hang").summary


@pytest.mark.parametrize(
    ("threads", "options"),
    [
        ([LOOP], {"waiting": 30, "seconds": 130}),
        ([LOOP, engine("event")], {"waiting": 30, "seconds": 130}),
        ([LOOP, engine("lock", asleep_s=900.0)], {}),
        ([LOOP, engine("lock")], {"slowest_s": 20.0}),
        ([thread(70, "socket", STEP)], {"seconds": 130, "process": {"helpers_s": 0.9}}),
    ],
    ids=["long polls", "an engine elsewhere", "a bystander", "long requests", "its own engine works"],
)
def test_a_worker_that_only_waits_is_quiet(threads, options):
    player = one_of_four(*threads, **options)
    assert not [verdict for _, verdict in player.events if verdict.case == "job-hang"]
    assert "failed" not in player.outcome("job-hang")
