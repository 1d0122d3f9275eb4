"""Following a wait to its root, and sharing a job's time among its causes, on simulated ledgers."""

import pytest

from stallwatch.config import Config, PriceConfig
from stallwatch.samples import GIL, Checkpoint, Connection, CpuLoad, Holder, JobSteps, Stack, Steps, Wait
from stallwatch.samples.devices import Gpu, Gpus
from support.samples import Player, fed, job, loader, outcome, profile, rank

MAIN = "<module> (app/train.py:1)"
GPUS = {70: "0000:18:00.0", 80: "0000:2a:00.0"}


def at(pid, *frames, **fields):
    return {"pid": pid, "tid": pid, "python": (MAIN, *(f"{name} (app/train.py:9)" for name in frames))} | fields


def python(*stacks):
    return profile(*((count, "", fields) for count, fields in stacks), sees_python=True)


def hogged(share):
    return {"running": 1 - share, "cpu_wait": share, "holders": (Holder(pid=9, name="backup", wait_s=share),)}


def waits_for(other, share, pid=70, **fields):
    return rank(pid, running=1 - share, waits=(Wait(kind="rank", wait_s=share, whom=str(other)),), **fields)


def together(*ranks, waiting=()):
    return job(*ranks, lockstep=True, collective=True, waiting=waiting)


def shares(*samples, seconds=5):
    return {v.case: v.lost.share for v in Player().play(seconds, *samples).answer().verdicts if v.lost}


@pytest.mark.parametrize(("waited", "held", "lost"), [(0.6, 0.8, 0.6), (0.6, 0.2, 0.2), (0.1, 0.5, 0.1)])
def test_a_fault_on_a_loader_costs_what_it_takes_of_the_loader_and_at_most_the_wait(waited, held, lost):
    assert outcome("cpu-contention", job(fed(loader(waited, **hogged(held))))).lost.share == pytest.approx(lost)


@pytest.mark.parametrize(("busy", "lost"), [(1.0, 0.2), (0.4, 0.3)])
def test_a_hog_on_both_the_loop_and_its_loader_counts_twice_only_if_they_take_turns(busy, lost):
    worker = loader(0.4, busy=busy, **hogged(0.2) | {"running": busy - 0.2})
    assert outcome("cpu-contention", job(fed(worker, **hogged(0.1) | {"running": 0.5}))).lost.share == lost


def test_a_fault_on_a_loader_that_keeps_ahead_costs_nothing():
    assert outcome("cpu-contention", job(fed(loader(0.01, **hogged(0.8))))) == "ruled out"


@pytest.mark.parametrize(
    ("waited", "steal", "expected"),
    [(0.08, 0.12, {}), (0.08, 0.0, {"input-bound": 0.08}), (0.4, 0.12, {"input-bound": 0.4})],
)
def test_a_wait_that_steal_time_explains_is_not_blamed_on_the_loaders(waited, steal, expected):
    assert shares(job(fed(loader(waited))), CpuLoad(cpus=(0,), busy=(1.0,), steal=(steal,))) == expected


def test_a_compiler_that_a_rank_waits_for_is_no_loader():
    assert "in compilation" in outcome("input-bound", job(fed(loader(0.4, name="cc1plus"))))
    assert shares(job(fed(loader(0.4), loader(0.05, 72, name="cc1plus")))) == {"input-bound": 0.45}


def test_loaders_that_work_in_turn_are_priced_by_the_wait():
    pool = [loader(0.2, pid, busy=0.2, running=0.1, quota=0.1) for pid in (71, 72, 73)]
    assert outcome("cpu-quota", job(fed(*pool))).lost.share == pytest.approx(0.3)


def test_causes_share_one_wait_and_input_bound_gets_the_rest():
    both = loader(0.5, **hogged(0.45) | {"running": 0.1, "quota": 0.45})
    assert shares(job(fed(both))) == {"cpu-contention": 0.25, "cpu-quota": 0.25}
    assert shares(job(fed(loader(0.8, **hogged(0.2))))) == {"input-bound": 0.6, "cpu-contention": 0.2}
    assert shares(job(fed(loader(0.4, **hogged(0.4))))) == {"cpu-contention": 0.4}


def test_the_worst_ranks_of_two_causes_do_not_add_up_to_more_than_the_whole():
    found = shares(job(rank(70, **hogged(0.8)), rank(80, running=0.2, quota=0.8), lockstep=True))
    assert found == {"cpu-contention": 0.5, "cpu-quota": 0.5}


def test_input_bound_names_the_function_and_not_the_library_that_it_calls():
    in_library = at(71, "load", "decode")
    in_library["python"] += ("loads (json/__init__.py:299)",)
    verdict = outcome("input-bound", job(fed(loader(0.5))), python((70, in_library), (29, at(71, "load"))))
    assert (verdict.culprit, verdict.lost.share) == ("decode", 0.5) and "decode (app/train.py:9)" in verdict.summary


@pytest.mark.parametrize(
    ("function", "phase"),
    [("validation_step", "evaluation"), ("Trainer._save_checkpoint", "a checkpoint"), ("_find_and_load", "start-up")],
)
def test_a_phase_is_not_input_bound_but_a_hog_is_a_fault_in_any_phase(function, phase):
    stacks = python((50, at(70, function)))
    assert phase in outcome("input-bound", job(fed(loader(0.5))), stacks)
    assert outcome("cpu-contention", job(fed(loader(0.5, **hogged(0.7)))), stacks).kind == "stall"


@pytest.mark.parametrize(
    ("fields", "raised"),
    [
        ({"frames": ("vfs_read", "pipe_read")}, True),
        ({"frames": ("vfs_write", "pipe_write")}, False),
        ({"frames": ("pipe_read",), "python": ()}, False),
        ({"symbol": GIL}, False),
        ({"python": (MAIN, "BaseEventLoop._run_once (asyncio/base_events.py:1845)")}, False),
        ({"python": (MAIN, "AsyncCompile.wait (_inductor/async_compile.py:1)")}, False),
        ({"python": (MAIN, "_EvaluationLoop.run (loops/evaluation_loop.py:1)")}, False),
    ],
)
def test_not_every_wait_for_a_busy_child_is_for_a_batch(fields, raised):
    stack = Stack(**{"name": "python", "frames": ("futex_wait",), "count": 500_000} | at(70) | fields)
    assert ("input-bound" in shares(job(fed(loader(0.5)), waiting=(stack,)))) == raised


def test_recomputing_activations_is_training():
    assert outcome("input-bound", job(fed(loader(0.5))), python((50, at(70, "checkpoint")))).kind == "stall"


def test_the_first_batch_and_a_loader_that_sleeps_are_not_input_bound():
    assert "no steps" in outcome("input-bound", job(fed(loader(0.9, handovers=0))))
    assert outcome("input-bound", job(fed(loader(0.5, running=0.1)))) == "ruled out"


@pytest.mark.parametrize(
    ("root", "raised"), [("backward (autograd/function.py:1)", False), ("_bootstrap (python3.12/threading.py:9)", True)]
)
def test_only_a_python_thread_of_the_rank_is_a_loader(root, raised):
    stacks = python((99, {"tid": 71, "python": (root,)}))
    assert ("input-bound" in shares(job(fed(loader(0.6, 70, tid=71))), stacks)) == raised


def test_the_host_cannot_cost_more_than_the_sms_were_idle():
    held = job(rank(accelerators=(GPUS[70],), **hogged(0.3) | {"running": 0.4, "quota": 0.3}))
    assert shares(held, Gpus(gpus=(Gpu(address=GPUS[70], sm_active=0.8),))) == {"cpu-contention": 0.1, "cpu-quota": 0.1}
    assert shares(held, Gpus(gpus=(Gpu(address=GPUS[70], sm_active=0.98),))) == {}
    assert shares(held, Gpus(gpus=(Gpu(address=GPUS[80], sm_active=0.98),))) == {
        "cpu-contention": 0.3,
        "cpu-quota": 0.3,
    }


def test_a_late_rank_is_blamed_and_not_those_that_wait():
    stacks = python(
        (60, at(70, "train", "step")), (1, at(70, "train")), (60, at(80, "train", "step")), (39, at(80, "train", "log"))
    )
    verdict = outcome("straggler", together(waits_for(80, 0.4), rank(80)), stacks)
    assert (verdict.subject, verdict.lost.share) == ("PID 80", 0.4) and "log (app/train.py:9)" in verdict.summary


def test_the_time_in_which_a_rank_alone_saves_does_not_make_it_a_straggler():
    stacks = python((60, at(70, "train", "step")), (1, at(70, "train")), (99, at(80, "train", "step")))

    def judged(saves_s):
        player = Player()
        for second in range(1, 16):
            saved = tuple(Checkpoint(end=end, span_s=saves_s, written_bytes=1, rank=1) for end in range(second + 1))
            steps = Steps(jobs=(JobSteps(id="slurm:8812", checkpoints=saved),))
            player.play(1, together(waits_for(80, 0.6), rank(80, rank=1)), stacks, steps)
        return player.outcome("straggler")

    assert "in a checkpoint" in judged(0.55) and judged(0.2).lost.share == 0.4


def test_ranks_with_other_roles_or_equal_waits_are_no_stragglers():
    pipeline = python((60, at(70)), (99, at(80) | {"python": ("<module> (app/filter.py:1)",)}))
    assert outcome("straggler", together(waits_for(80, 0.4), rank(80)), pipeline) == "ruled out"
    roles = python((60, at(70, "work", "step")), (1, at(70, "work")), (99, at(80, "serve")))
    assert outcome("straggler", together(waits_for(80, 0.4), rank(80)), roles) == "ruled out"
    assert outcome("straggler", together(waits_for(80, 0.3), waits_for(70, 0.25, 80))) == "ruled out"


def test_more_cpu_work_on_a_rank_that_waits_for_its_gpu_delays_nobody():
    def spins(pid, share):
        return (share, at(pid, library="libcuda.so.1")), (100 - share, at(pid))

    replicas = job(rank(70), rank(80), lockstep=True, waiting=())
    assert "replicas" in outcome("straggler", replicas, python(*spins(70, 80), *spins(80, 5)))
    ranks = together(rank(70), rank(80))
    assert outcome("straggler", ranks, python(*spins(70, 80), *spins(80, 60))) == "ruled out"
    assert outcome("straggler", ranks, python(*spins(70, 80), *spins(80, 5))).subject == "PID 80"


def test_in_a_hang_the_rank_that_is_elsewhere_is_named():
    where = {70: "barrier", 80: "read_shard", 90: "barrier"}
    stacks = tuple(
        Stack(name="python", frames=(), count=10**6, **at(pid, "train", name)) for pid, name in where.items()
    )
    stuck = rank(80, running=0.0, waits=(Wait(kind="sleep", wait_s=1.0),))
    verdict = outcome("straggler", together(waits_for(80, 1.0), stuck, waits_for(80, 1.0, 90), waiting=stacks))
    assert (verdict.subject, verdict.lost.share) == ("PID 80", 1.0) and "read_shard" in verdict.summary


def test_a_rank_that_is_late_for_a_known_cause_gets_one_verdict_which_names_it():
    ranks = together(waits_for(80, 0.5), rank(80, **hogged(0.5)))
    player = Player().play(5, ranks)
    assert "by chance" in player.outcome("straggler")
    player.play(15, ranks)
    assert "rank PID 80 holds up the others" in player.outcome("cpu-contention").summary
    assert player.outcome("straggler") == "seen only as a symptom of cpu-contention"


@pytest.mark.parametrize(("waited", "cases"), [(0.4, {"python-gc"}), (0.7, {"python-gc", "straggler"})])
def test_the_scatter_of_a_sampled_cause_is_not_left_over_for_a_straggler(waited, cases):
    player = Player()
    for number, samples in enumerate((20, 20, 80) * 5):
        stacks = python((60, at(70)), (100 - samples, at(80)), (samples, at(80, collection=4 * number + 3)))
        player.play(1, together(waits_for(80, waited), rank(80)), stacks)
    assert {verdict.case for _, verdict in player.events} == cases


def test_a_fault_on_a_rank_with_time_to_spare_costs_nothing():
    waiter = rank(70, waits=(Wait(kind="rank", wait_s=0.4, whom="80"),), **hogged(0.2) | {"running": 0.4})
    assert shares(together(waiter, rank(80))) == {"straggler": 0.4}


def test_long_passes_of_the_collector_count_and_short_ones_do_not():
    young = [(1, at(70, collection=4 * number + 2)) for number in range(30)]
    assert outcome("python-gc", job(rank()), python((70, at(70)), *young)) == "ruled out"
    assert outcome("python-gc", job(rank()), python((99, at(70, collection=3) | {"python": ()}))) == "ruled out"
    for long in ([(30, at(70, collection=2))], [(1, at(70, collection=4 * number + 3)) for number in range(30)]):
        assert outcome("python-gc", job(rank()), python((70, at(70)), *long)).lost.share == 0.3
        assert outcome("python-gc", job(rank(grown_pages=50_000)), python((70, at(70)), *long)) == "ruled out"


@pytest.mark.parametrize(("pauses", "is_raised"), [(2, False), (3, True)])
def test_a_pass_across_two_intervals_counts_once(pauses, is_raised):
    player = Player()
    for number in range(pauses):
        player.play(4, job(rank()), python((99, at(70))))
        player.play(2, job(rank()), python((74, at(70)), (25, at(70, collection=4 * number + 3))))
    assert bool(player.events) == is_raised


def reads(whom="192.0.2.7:443", count=8, **link):
    fields = {"accepted": False, "received_bytes": 10**8, "sent_bytes": 10**5, "round_trip_s": 0.03} | link
    connection = Connection(retransmits=7, out_of_order=0, **fields)
    wait = Wait(kind="network", wait_s=0.4, whom=whom, count=count, connection=connection)
    return job(rank(running=0.6, waits=(wait,)), waiting=())


def test_only_a_connection_that_brings_data_on_request_is_storage():
    verdict = outcome("remote-storage", reads())
    assert (verdict.subject, verdict.owner, verdict.lost.share, verdict.drain) == (
        "192.0.2.7:443",
        "shared",
        0.4,
        False,
    )
    for other in ({"accepted": True}, {"sent_bytes": 10**8}, {"received_bytes": 900, "sent_bytes": 10}):
        assert outcome("remote-storage", reads(**other)) == "ruled out"


def test_a_worker_that_waits_for_tasks_does_not_wait_for_storage():
    assert outcome("remote-storage", reads("192.0.2.7:6379")) == "ruled out"
    assert "idle or stuck" in outcome("remote-storage", reads(count=0))


def test_a_checkpoint_or_a_model_that_loads_is_no_stall_but_writes_that_go_on_are():
    def on_lustre(writing, **fields):
        wait = Wait(kind="file system", wait_s=0.9, whom="/scratch", system="Lustre", writing=writing)
        return job(rank(running=0.1, waits=(wait,), **fields), waiting=())

    assert "checkpoint" in outcome("remote-storage", on_lustre(True), seconds=10)
    assert "Lustre mount /scratch" in outcome("remote-storage", on_lustre(True), seconds=17).summary
    assert "start-up" in outcome("remote-storage", on_lustre(False, grown_pages=20_000))


def test_lost_time_is_given_in_gpu_hours_and_money():
    ranks = [rank(pid, running=0.75, quota=0.25, accelerators=(gpu,)) for pid, gpu in GPUS.items()]
    player = Player(Config(price=PriceConfig(gpu_hour=3600.0, currency="EUR"))).play(20, job(*ranks, lockstep=True))
    lost, (signal,) = player.outcome("cpu-quota").lost, player.answer().signals.jobs
    assert (lost.seconds, lost.currency) == (5.0, "EUR")
    assert (lost.gpu_hours * 3600, lost.money) == pytest.approx((10, 10), abs=0.01)
    assert (signal.gpus, signal.watched_s) == (2, 5.0)
    assert (signal.lost_money, signal.productive_gpu_hours * 3600) == pytest.approx((2.5, 7.5), abs=0.01)
    without = outcome("cpu-quota", job(rank(running=0.5, quota=0.5))).lost
    assert (without.gpu_hours, without.money, without.currency) == (None, None, None)


def test_the_ledger_adds_up_and_tells_what_the_awaited_threads_do():
    spinning = python((50, at(70, library="libcuda.so.1")), (50, at(70)))
    (signal,) = Player().play(5, job(fed(loader(0.4, **hogged(0.75))), waiting=()), spinning).answer().signals.jobs
    ledger = signal.ledger
    assert (ledger.running, ledger.accelerator, ledger.thread, ledger.other) == (0.3, 0.3, 0.4, 0)
    assert {one.name: one.share for one in signal.details if one.part == "thread"} == {
        "one that is waiting for a CPU": 0.3,
        "one that is running": 0.1,
    }


def test_the_books_keep_the_ranks_when_only_their_launcher_is_left():
    ranks = [rank(pid, accelerators=(gpu,)) for pid, gpu in GPUS.items()]
    (signal,) = Player().play(4, job(*ranks)).play(1, job(rank(60, running=0.0))).answer().signals.jobs
    assert signal.gpus == 2 and [one.ledger.running for one in signal.ranks if one.pid in GPUS] == [1, 1]


@pytest.mark.parametrize(
    ("cpus", "busy", "is_stall"),
    [("0-1", 0.15, False), ("0-1", 0.9, True), ("0-2", 0.15, True)],
    ids=["too many ranks", "too many ranks, and a loader with no time to spare", "a CPU for each rank"],
)
def test_a_batch_that_is_handed_over_late_behind_too_many_ranks_is_no_slow_loading(cpus, busy, is_stall):
    def waiting(pid):
        times = {"running": 0.1 * busy, "cpu_wait": 0.9 * busy, "own_wait_s": 0.9 * busy}
        worker = loader(0.1, pid + 1, busy, name="pt_data_worker", allowed_cpus=cpus, **times)
        return fed(worker, pid=pid, allowed_cpus=cpus, busy_threads=1, workers=1)

    assert (outcome("input-bound", job(*map(waiting, (70, 80, 90)))) != "ruled out") is is_stall
