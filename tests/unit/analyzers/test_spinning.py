"""What a GPU's queue and a rank's spinning do to the cost of a fault on the host, on simulated samples."""

import random

import pytest
from msgspec.structs import replace

from stallwatch.samples import Holder, Missing, Profile, Stack, Wait
from stallwatch.samples.devices import Gpu, Gpus
from support.samples import Player, fed, job, loader, outcome, profile, rank
from support.stepping_node import SteppingJob

A, B = "0000:18:00.0", "0000:2a:00.0"
NO_PROFILER = Missing(kind="Profile", reason="perf events are forbidden")
ONLY_WAITS = {"utilisation": 1.0, "memory_active": 0.0, "power_w": 100, "limit_w": 700}


def gpu(address=A, **fields):
    return Gpu(address=address, **{"memory_bytes": 100 << 30, "used_bytes": 60 << 30} | fields)


def gpus(**fields):
    return Gpus(gpus=(gpu(**fields),))


def beside_a_hog():
    held = (Holder(pid=9, name="hog", wait_s=0.3),)
    return job(rank(running=0.7, cpu_wait=0.3, holders=held, accelerators=(A,)), waiting=())


def samples_in(**counts):
    places = {
        "cuda": {"library": "libcuda.so.1"},
        "vdso": {"library": "vdso"},
        "libc": {"library": "libc.so.6", "symbol": "clock_gettime"},
        "python": {"library": "libpython3.12.so"},
    }
    return profile(*((count, "", places[place]) for place, count in counts.items()))


@pytest.mark.parametrize("sm_active", [None, 0.6, 0.8])
def test_a_wait_for_loaders_costs_nothing_while_the_gpu_never_rests(sm_active):
    waiting = job(fed(loader(0.3), accelerators=(A,)))
    assert outcome("input-bound", waiting, gpus(utilisation=1.0, sm_active=sm_active)) == "ruled out"
    assert outcome("input-bound", waiting, gpus(utilisation=0.8, sm_active=sm_active)).lost.share == 0.2


def test_a_gpu_that_only_waits_or_that_another_job_keeps_busy_hides_no_loss():
    waiting = job(fed(loader(0.3), accelerators=(A,)))
    assert outcome("input-bound", waiting, gpus(**ONLY_WAITS)).lost.share == 0.3
    assert outcome("input-bound", waiting, gpus(utilisation=1.0, pids=(70, 999))).lost.share == 0.3


def test_in_lockstep_the_least_busy_gpu_counts():
    ranks = job(fed(loader(0.3), accelerators=(A,)), rank(80, accelerators=(B,)), lockstep=True)
    cards = Gpus(gpus=(gpu(A, utilisation=0.7), gpu(B, utilisation=1.0)))
    assert outcome("input-bound", ranks, cards).lost.share == 0.3


def test_reading_the_clock_is_a_spin_only_on_a_thread_that_is_also_in_a_spin_library():
    assert outcome("cpu-contention", beside_a_hog(), samples_in(cuda=20, vdso=70, libc=10)) == "ruled out"
    assert outcome("cpu-contention", beside_a_hog(), samples_in(python=20, vdso=70, libc=10)).lost.share == 0.3


def test_time_in_the_driver_is_a_wait_only_as_far_as_the_gpu_was_busy():
    player = Player().play(5, beside_a_hog(), samples_in(cuda=40, python=60), gpus(utilisation=0.3))
    assert player.outcome("cpu-contention").lost.share == pytest.approx(0.3 * (1 - 0.4 * 0.3))
    assert player.answer().signals.jobs[0].ledger.accelerator == pytest.approx(0.7 * 0.4 * 0.3)


def test_with_no_profiler_a_verdict_that_rests_on_spinning_is_unchecked():
    assert outcome("cpu-contention", beside_a_hog(), NO_PROFILER) == NO_PROFILER.reason
    assert outcome("cpu-quota", job(rank(running=0.7, quota=0.3, accelerators=(A,))), NO_PROFILER) == NO_PROFILER.reason
    idle_server = job(rank(accelerators=(A,))), gpus(utilisation=0.0, sm_active=0.0)
    assert outcome("gpu-starved", *idle_server, NO_PROFILER) == NO_PROFILER.reason


def test_with_no_profiler_a_rank_with_no_gpu_or_a_half_idle_one_is_still_priced():
    assert outcome("cpu-quota", job(rank(running=0.7, quota=0.3)), NO_PROFILER).lost.share == 0.3
    assert outcome("cpu-contention", beside_a_hog(), gpus(utilisation=0.6), NO_PROFILER).lost.share == 0.3


def test_a_rank_on_cpus_that_are_not_sampled_is_unchecked():
    assert "not sampled" in outcome("cpu-contention", beside_a_hog(), Profile(hz=19))


def test_a_straggler_is_found_when_the_others_spin_on_their_backward_thread():
    waits = fed(loader(0.5, 70, tid=71, busy=0.5, running=0.5))
    stacks = profile((50, "", {"tid": 71, "library": "libcuda.so.1"}), (50, ""), (99, "", {"pid": 80, "tid": 80}))
    ranks = job(waits, rank(80, rank=5), lockstep=True, collective=True, waiting=())
    verdict = outcome("straggler", ranks, stacks)
    assert (verdict.ranks, verdict.lost.share) == ((5,), 0.5)


def with_a_late_rank(late, **samples):
    """`samples` are those of the late rank in each second, by function. The other has 9 and 4 in the first two."""

    def inside(pid, function, count):
        return count, "", {"pid": pid, "tid": pid, "python": ("train (app/train.py:1)", f"{function} (app/train.py:9)")}

    other = 150 - late
    waits = rank(other, running=0.75, waits=(Wait(kind="rank", wait_s=0.25, whom=str(late)),))
    stacks = inside(other, "conv", 9), inside(other, "relu", 4), *(inside(late, *row) for row in samples.items())
    ranks = job(waits, rank(late), lockstep=True, collective=True, waiting=())
    return ranks, replace(profile(*stacks, sees_python=True), hz=19)


def test_a_rank_with_work_of_its_own_is_named_at_once_and_not_for_what_it_is_seen_in_by_chance():
    verdict = outcome("straggler", *with_a_late_rank(80, conv=14, log=4), seconds=3)
    assert "extra time is in log " in verdict.summary


def test_a_rank_that_does_the_same_work_more_slowly_must_do_so_for_long():
    player = Player().play(8, *with_a_late_rank(80, conv=12, relu=6))
    assert "by chance" in player.outcome("straggler")
    assert player.play(3, *with_a_late_rank(80, conv=12, relu=6)).outcome("straggler").lost.share == 0.25


def with_a_mild_gap(growth, function, *, was_there):
    """After 40 s, the steps grow by `growth`. Rank 0 waits for 9% of its time, which rank 1 spends in `function`."""

    def inside(pid, name, count):
        line = f"{name} (app/train.py:9)"
        return count, "", {"pid": pid, "tid": pid, "python": ("train (app/train.py:1)", line), "own_line": line}

    def pair(gap):
        first = rank(70, rank=0, running=1 - gap, waits=(Wait(kind="rank", wait_s=gap, whom="80"),))
        return job(first, rank(80, rank=1), lockstep=True, collective=True, waiting=())

    player, training = Player(), SteppingJob(pair(0.09 * was_there))
    for second in range(70):
        has_gap = was_there or second >= 40
        steps, _ = training.tick(extra_s=growth * training.step_s * (second >= 40))
        stacks = [inside(pid, name, 20) for pid in (70, 80) for name in ("conv", "relu")]
        stacks += [inside(80, function, 12)] * has_gap
        player.play(1, pair(0.09 * has_gap), steps, profile(*stacks, sees_python=True))
    return player.outcome("straggler")


def test_a_mild_gap_is_a_straggler_if_new_work_of_that_rank_has_slowed_the_steps():
    verdict = with_a_mild_gap(0.15, "log", was_there=False)
    assert (verdict.ranks, verdict.lost.share) == ((1,), 0.09) and "extra time is in log " in verdict.summary


@pytest.mark.parametrize(
    ("growth", "function", "was_there"), [(0.05, "log", False), (0.15, "conv", False), (0.15, "log", True)]
)
def test_it_is_none_if_the_steps_hold_or_the_work_is_common_or_old(growth, function, was_there):
    assert with_a_mild_gap(growth, function, was_there=was_there) == "ruled out"


def test_another_late_rank_is_another_verdict():
    player = Player().play(5, *with_a_late_rank(80, conv=9, log=6)).play(12, *with_a_late_rank(70, conv=9, log=6))
    (first, second) = player.engine.verdicts()
    assert (first.subject, first.state, second.subject, second.state) == ("PID 80", "closed", "PID 70", "open")


def on_a_wide_node(seconds, spin_of, seed):
    """Plays eight ranks that each get 2.7 samples a second, as on 224 CPUs."""
    chance, player = random.Random(seed), Player()
    ranks = job(*(rank(70 + n, rank=n) for n in range(8)), lockstep=True, collective=True, waiting=())
    for _ in range(seconds):
        usual = chance.uniform(0.5, 0.7)
        stacks = (
            Stack(pid=70 + n, tid=70 + n, name="python", frames=(), count=1, library=library)
            for n in range(8)
            for _ in range(2 + (chance.random() < 0.7))
            for library in ["libcuda.so.1" if chance.random() < spin_of(n, usual) else "libtorch_cpu.so"]
        )
        player.play(1, ranks, Profile(hz=2.7, stacks=tuple(stacks)))
    return [verdict for _, verdict in player.events if verdict.case == "straggler"]


def test_an_hour_of_few_samples_invents_no_straggler():
    assert on_a_wide_node(3600, lambda _, usual: usual, seed=1) == []


@pytest.mark.parametrize("seed", [1, 2, 3])
def test_few_samples_still_show_a_real_gap(seed):
    verdicts = on_a_wide_node(150, lambda n, usual: usual - 0.3 * (n == 3), seed)
    assert {(one.ranks, one.count, one.state) for one in verdicts} == {((3,), 1, "open")}
    assert verdicts[-1].lost.share == pytest.approx(0.3, abs=0.1)


def test_two_launches_in_one_job_are_compared_apart():
    def spins(pid, share):
        own = {"pid": pid, "tid": pid}
        return (share, "", own | {"library": "libcuda.so.1"}), (100 - share, "", own)

    ranks = [rank(70 + n, rank=n % 2, launcher=60 + n // 2) for n in range(4)]
    both = job(*ranks, lockstep=True, collective=True, waiting=())
    assert (
        outcome("straggler", both, profile(*spins(70, 5), *spins(71, 5), *spins(72, 60), *spins(73, 60))) == "ruled out"
    )
    late = outcome("straggler", both, profile(*spins(70, 5), *spins(71, 5), *spins(72, 60), *spins(73, 5)))
    assert (late.subject, late.ranks) == ("PID 73", (1,))


def test_a_backward_thread_that_yields_waits_for_the_ranks_gpu():
    yielding = profile((99, "do_syscall_64;__x64_sys_sched_yield", {"tid": 71}))
    player = Player().play(5, job(fed(loader(0.6), accelerators=(A,)), waiting=()), yielding, gpus(utilisation=1.0))
    assert player.answer().signals.jobs[0].ledger.accelerator == 0.6
