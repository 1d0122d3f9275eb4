"""Hangs of live jobs, on simulated snapshots. The lab has real ones."""

import pytest

from stallwatch.analyzers.cluster.fleet import survey
from stallwatch.analyzers.cluster.node_answers import NodeAnswers
from stallwatch.samples import Pauses, Rdma, RdmaPort
from stallwatch.samples.devices import Gpu, Gpus
from support.pauses import BACKWARD, LOCKED, LOOP, called, paused, snapshot, thread, waiting
from support.samples import job, profile, rank

HANG, ALONE = "collective-hang", "job-hang"
PREFETCH = thread(72, "lock", ("prefetch (app/cache.py:30)",), tid=99, name="prefetch")
DEADLOCKED = snapshot(2, "lock", LOCKED, [PREFETCH])
SAVING = (*LOOP, "save_checkpoint (app/train.py:12)")


def raised(player):
    return [(one.case, one.ranks) for one in player.answer().verdicts]


def sampled(library, *numbers):
    return profile(*((19, "", {"pid": 70 + n, "tid": 70 + n, "library": library, "python": LOOP}) for n in numbers))


def on_gpu(number, *calls):
    return snapshot(number, "running", driver={"running_s": 1.0}, calls=calls, has_accelerator=True)


def test_the_rank_outside_the_collective_is_named_with_its_lock():
    verdict = paused(waiting(0), waiting(1), DEADLOCKED, waiting(3), seconds=23).outcome(HANG)
    assert verdict.summary == (
        "Job 8812 has made no step for 24 s. Ranks 0, 1 and 3 wait in all-reduce 5,121. Rank 2 has not entered it:"
        " it waits for a lock in evict_cache (app/cache.py:88), as does its thread prefetch"
    )
    assert (verdict.kind, verdict.lost.share, verdict.ranks, verdict.drain) == ("stall", 1.0, (2,), False)
    assert [group.ranks for group in verdict.stacks] == [(2,), (0, 1, 3)]


def test_a_rank_whose_program_has_ended_is_told_from_the_thread_that_keeps_it_alive():
    uploader = {"tid": 99, "name": "upload"}
    exiting = snapshot(1, "queue", ("upload (app/logs.py:10)",), driver=uploader, is_exiting=True)
    verdict = paused(waiting(0), exiting).outcome(HANG)
    assert verdict.summary.endswith("cannot exit, since its thread upload waits on a queue in upload (app/logs.py:10)")
    assert verdict.remedy.startswith("Look for an exception in its output.")


def test_a_join_is_not_taken_to_wait_for_a_heartbeat():
    heartbeat = thread(70, "sleep", ("beat (app/logs.py:3)",), tid=98, name="beat", ends_in_s=0.2, wakeups=4)
    uploader = thread(70, "queue", ("upload (app/logs.py:10)",), tid=99, name="upload")
    assert paused(snapshot(0, "join", others=[heartbeat, uploader])).outcome(ALONE).culprit == uploader.own_line


def test_a_short_pause_is_not_ruled_out():
    player = paused(waiting(0), DEADLOCKED, seconds=10)
    assert "too short a time to tell" in player.outcome(HANG) and player.answer().signals.jobs[0].pause.may_hang


def test_a_hang_outlasts_the_window_and_closes_when_the_job_goes_on():
    player = paused(waiting(0), snapshot(1, "sleep", SAVING, driver={"wakeups": 1}), seconds=100)
    assert raised(player) == []
    assert raised(paused(waiting(0), snapshot(1, "sleep", SAVING, driver={"wakeups": 1}), seconds=130)) == [
        (HANG, (1,))
    ]
    player = paused(waiting(0), DEADLOCKED, seconds=80).play(9, job(rank()), Pauses())
    assert [(one.state, round(one.lost.seconds, -1)) for _, one in player.events[-1:]] == [("closed", 80)]


def test_a_job_that_went_on_after_a_hang_gets_more_time_at_that_place():
    player = paused(waiting(0), DEADLOCKED, seconds=30).play(20, job(rank()), Pauses())
    assert "has gone on before" in paused(waiting(0), DEADLOCKED, seconds=40, player=player).outcome(HANG)
    player = paused(waiting(0), DEADLOCKED, seconds=30).play(20, job(rank()), Pauses())
    assert paused(waiting(0), DEADLOCKED, seconds=70, player=player).outcome(HANG).ranks == (2,)


def test_a_job_with_long_steps_gets_three_of_them():
    assert raised(paused(waiting(0), DEADLOCKED, step_s=15, seconds=40)) == []
    assert raised(paused(waiting(0), DEADLOCKED, step_s=15, seconds=46)) == [(HANG, (2,))]


@pytest.mark.parametrize(
    "working",
    [
        lambda second: snapshot(1, "sleep", driver={"io_bytes": (second % 5 == 0) << 20, "wakeups": 1}),
        lambda second: snapshot(1, "join", grown_bytes=(second % 5 == 0) << 30),
        lambda second: snapshot(1, "sleep", (*LOOP, f"part{second // 5} (app/a.py:1)")),
        snapshot(1, "child", helpers_s=0.9),
        snapshot(1, "sleep", driver={"running_s": 0.03, "wakeups": 3}),
        snapshot(1, "file", driver={"wakeups": 20}),
        snapshot(1, "sleep", driver={"wakeups": 10}, made_tensors=True),
        snapshot(1, "running", (*LOOP, "compile_fx (_inductor/compile_fx.py:9)"), driver={"running_s": 1.0}),
        lambda second: snapshot(1, "sleep", driver={"ends_in_s": 90 - second}),
    ],
    ids=["writes", "loads", "moves on", "helper", "works in bits", "disk", "tensors", "compiles", "one sleep"],
)
def test_a_rank_that_makes_progress_is_no_hang(working):
    assert paused(waiting(0), working, seconds=50, beside=[sampled("python3.11", 1)]).events == []


def test_a_loop_in_python_hangs_and_one_in_a_library_works():
    looping = snapshot(1, "running", driver={"running_s": 1.0})
    assert raised(paused(waiting(0), looping, beside=[sampled("python3.11", 1)])) == [(HANG, (1,))]
    assert raised(paused(waiting(0), looping, beside=[sampled("libtorch_cpu.so", 1)])) == []
    assert raised(paused(waiting(0), looping)) == []
    for number, hangs in ((3, False), (300, True)):
        unstepped = paused(waiting(0, called(number=number)), looping, step_s=None, beside=[sampled("python3.11", 1)])
        assert raised(unstepped) == [(HANG, (1,))] * hangs


def test_the_rank_in_another_collective_is_named_and_a_tie_names_none():
    barrier = called("barrier")
    assert raised(paused(waiting(0), waiting(1, barrier), waiting(2))) == [(HANG, (1,))]
    assert raised(paused(waiting(0), waiting(1, barrier))) == [(HANG, ())]
    assert raised(paused(waiting(0), waiting(1, called("barrier", is_new=True)))) == [(HANG, (1,))]


def test_on_gpus_the_counts_lead_through_the_groups_to_the_root():
    """Rank 0 waits for rank 1 in group a, which waits for rank 2 in group b."""
    ranks = (
        on_gpu(0, called(number=9, group="a")),
        on_gpu(1, called(number=4, group="b"), called(number=8, group="a")),
        on_gpu(2, called(number=3, group="b")),
    )
    assert raised(paused(*ranks, beside=[sampled("libcuda.so.1", 0, 1, 2)])) == [(HANG, (2,))]


def test_with_all_ranks_inside_none_is_blamed():
    verdict = paused(on_gpu(0, called()), on_gpu(1, called()), beside=[sampled("libcuda.so.1", 0, 1)]).outcome(HANG)
    assert (verdict.ranks, verdict.owner, verdict.drain) == ((), "shared", False) and "network" in verdict.remedy


def test_ranks_that_spin_on_a_gpu_with_no_probes_may_be_healthy():
    ranks = (snapshot(n, "running", driver={"running_s": 1.0}, has_accelerator=True) for n in (0, 1))
    assert paused(*ranks, step_s=None, seconds=50, beside=[sampled("libcuda.so.1", 0, 1)]).events == []


def test_a_rendezvous_names_the_missing_rank_only_on_one_node():
    joining = [snapshot(n, "socket", (*LOOP, "init_process_group (distributed/distributed_c10d.py:1)")) for n in (0, 1)]
    assert raised(paused(*joining, step_s=None, world_size=3)) == [(HANG, (2,))]
    assert raised(paused(*joining, step_s=None, world_size=4, spans_nodes=True, seconds=100)) == []
    assert raised(paused(*joining, step_s=None, world_size=4, spans_nodes=True, seconds=125)) == [(HANG, ())]


@pytest.mark.parametrize(
    ("doing", "step_s", "hangs"),
    [("lock", 0.3, True), ("socket", 0.3, True), ("lock", None, True), ("event", None, False)]
    + [(doing, 0.3, False) for doing in ("input", "debugger", "stopped")],
)
def test_a_lone_process(doing, step_s, hangs):
    assert raised(paused(snapshot(0, doing), step_s=step_s)) == [(ALONE, (0,))] * hangs


def test_an_idle_servers_workers_wait_in_a_broadcast():
    ranks = snapshot(0, "socket"), waiting(1, called("broadcast"))
    assert raised(paused(*ranks, step_s=None)) == [] and raised(paused(*ranks)) == [(HANG, (0,))]


def node(*ranks, **more):
    return paused(*ranks, world_size=4, spans_nodes=True, **more).answer()


def across(other, *silent):
    answers = {"gpu1": node(waiting(0), waiting(1))} | ({"gpu2": other} if other else {})
    return survey(NodeAnswers(answers, [(name, "unreachable") for name in silent]), "8812")


def test_a_node_whose_ranks_all_wait_blames_none_and_the_fleet_names_the_rank():
    assert [(one.case, one.ranks) for one in node(waiting(0), waiting(1)).verdicts] == [(HANG, ())]
    fleet = across(node(DEADLOCKED, waiting(3)))
    assert (fleet.job.failure.ranks, fleet.job.failure.hosts, fleet.groups) == ((2,), ("gpu2",), ())
    assert "Ranks 0, 1 and 3 wait" in fleet.job.summary and fleet.exit_status() == 3
    assert across(node(snapshot(2, "stopped"), snapshot(3, "stopped"))).job.failure.ranks == (2, 3)


def test_the_fleet_sees_that_the_rank_elsewhere_only_saves():
    fleet = across(node(snapshot(2, "file", driver={"io_bytes": 1 << 30}), waiting(3)))
    assert (fleet.job.failure, fleet.groups, fleet.exit_status()) == (None, (), 0)
    assert "rank 2 on gpu2 makes progress" in fleet.job.summary


def test_the_fleet_names_the_node_that_does_not_answer():
    failure = across(None, "gpu2").job.failure
    assert (failure.ranks, failure.hosts) == ((2, 3), ("gpu2",)) and "gpu2 gave no answer" in failure.summary


def test_with_all_ranks_inside_the_fleet_names_a_port_with_errors():
    ports = Rdma(ports=(RdmaPort(name="mlx5_3", active=True, events={"local_ack_timeout_err": 2}),))
    failure = across(node(waiting(2), waiting(3), beside=[ports])).job.failure
    assert (failure.ranks, failure.hosts) == ((), ("gpu2",)) and "rose on mlx5_3" in failure.summary


def test_the_time_in_which_a_job_was_suspended_does_not_count():
    def resumes(number):
        return lambda second: snapshot(number, "stopped" if second < 30 else "lock")

    assert paused(resumes(0), resumes(1), seconds=40).events == []


@pytest.mark.parametrize(("doing", "step_s"), [("input", 0.3), ("sleep", None)])
def test_a_process_that_only_rests_keeps_no_check_waiting(doing, step_s):
    assert not paused(snapshot(0, doing), step_s=step_s, seconds=5).answer().signals.jobs[0].pause.may_hang


def test_a_loop_hangs_a_job_that_was_found_waiting_in_its_backward_pass():
    def asleep(second):
        return snapshot(0, "native", BACKWARD, driver={"asleep_s": 300.0 + second}, in_gloo=True)

    looping = snapshot(1, "running", driver={"running_s": 1.0})
    assert raised(paused(asleep, looping, step_s=None, beside=[sampled("python3.11", 1)])) == [(HANG, (1,))]


def test_an_interrupt_in_a_spin_is_no_progress():
    spins = (19, "", {"library": "libcuda.so.1"}), (1, "handle_irq", {"library": "libcuda.so.1"})
    assert raised(paused(on_gpu(0, called()), snapshot(1, "lock"), beside=[profile(*spins)])) == [(HANG, (1,))]


def test_a_lone_job_hangs_on_a_child_that_runs_no_python():
    child = thread(90, "socket", (), name="rsync")
    assert (
        "its child rsync (PID 90) waits on a socket"
        in paused(snapshot(0, "child", others=[child])).outcome(ALONE).summary
    )


def test_one_sleep_of_a_known_length_is_no_hang():
    assert paused(snapshot(0, "sleep", driver={"lasts_s": 90.0}), seconds=85).events == []


def test_the_fleet_sees_a_rank_evaluate_on_its_gpu():
    work = profile(
        (15, "", {"pid": 72, "tid": 72, "library": "libcuda.so.1"}),
        (4, "", {"pid": 72, "tid": 72, "library": "libtorch_cuda.so"}),
    )
    assert across(node(on_gpu(2, called(number=5120)), waiting(3), beside=[work])).job.failure is None


def waiting_gpu():
    readings = {"utilisation": 1.0, "sm_active": 0.015, "memory_active": 0.0, "power_w": 120, "limit_w": 700}
    return Gpus(gpus=(Gpu(address="0000:10:00.0", **readings),))


def test_a_hang_on_a_gpu_is_one_verdict_from_its_start_to_after_its_end():
    beside = waiting_gpu(), sampled("libcuda.so.1", 0)
    stuck = snapshot(1, "lock", LOCKED, has_accelerator=True)
    player = paused(on_gpu(0, called()), stuck, seconds=30, beside=beside, lockstep=True, collective="nccl")
    verdict = player.outcome(HANG)
    assert verdict.lost.seconds >= 27
    assert [group.threads[0].doing for group in verdict.stacks] == ["waits for a lock", "waits for its GPU"]
    ranks = (rank(70 + number, 1.0 - number, rank=number, accelerators=("0000:10:00.0",)) for number in range(2))
    player.play(3, job(*ranks, waiting=(), lockstep=True, collective="nccl"), Pauses(), *beside)
    assert {one.case for _, one in player.events} == {HANG}


def test_a_kernel_that_does_not_end_is_not_taken_for_a_loop():
    verdict = paused(on_gpu(0), beside=[waiting_gpu(), sampled("libcuda.so.1", 0)]).outcome(ALONE)
    assert "waits for its GPU in train" in verdict.summary and verdict.remedy.startswith("A kernel does not end")
