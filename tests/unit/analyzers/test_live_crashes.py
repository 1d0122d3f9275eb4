"""Crashes of live jobs, on simulated exits. The lab has real ones."""

import pytest
from msgspec.structs import replace

from stallwatch.analyzers.cluster.fleet import survey
from stallwatch.analyzers.cluster.node_answers import NodeAnswers
from stallwatch.samples import Exits, JobExits, Pauses, RankExit, StopRequest
from stallwatch.samples.devices import DeviceEvent, KernelLog
from stallwatch.samples.exits import WorkerDeath
from support.pauses import LOCKED, paused, snapshot, waiting
from support.samples import Player, job, rank

INT, ABRT, KILL, SEGV, TERM = 2, 6, 9, 11, 15


def ended(number, at, left=None, **fields):
    return RankExit(
        **{"pid": 70 + number, "rank": number, "left": left or at, "ended": at, "has_stepped": True} | fields
    )


def asked(at, signal=TERM, *, from_job=True):
    return StopRequest(
        at=at, signal=signal, sender=60, sender_name="torchrun" if from_job else "bash", from_job=from_job
    )


def play(*ranks, launcher=None, beside=(), **of_job):
    running = job(*(rank(one.pid, rank=one.rank) for one in ranks), **of_job)
    exits = Exits(jobs=(JobExits(id="slurm:8812", ranks=ranks, launcher_asked=launcher),))
    return Player().play(10, running, Exits()).play(3, replace(running, jobs=()), exits, *beside)


def blamed(*ranks, **more):
    return [one.ranks for one in play(*ranks, **more).answer().verdicts if one.case == "rank-crash"]


def test_the_rank_that_left_its_group_first_is_named_though_it_exits_last():
    victims = ended(0, 10.3, 10.01, status=1), ended(2, 10.4, signal=TERM, asked=asked(10.39))
    assert blamed(*victims, ended(1, 10.35, 10.0, status=1)) == [(1,)]
    assert blamed(*victims, ended(1, 10.4, 10.0, signal=TERM, asked=asked(10.39))) == [(1,)]


def dumping(number, at, **fields):
    return ended(number, None, at, crashed=at, dumps_core=True, signal=SEGV, **fields)


def test_a_crash_is_reported_while_its_core_is_written_and_is_no_hang():
    exits = Exits(jobs=(JobExits(id="slurm:8812", ranks=(RankExit(pid=70, rank=0, seen=0.5), dumping(1, 1.0))),))
    dead = snapshot(1, "dead", (), driver={"target": "its core dump"})
    (verdict,) = paused(waiting(0), dead, seconds=40, beside=[exits]).answer().verdicts
    assert verdict.summary == "Rank 1 of job 8812 died of SIGSEGV. It is still writing its core dump"
    assert "has crashed, and is writing its core dump" in paused(waiting(0), dead).outcome("collective-hang").summary


def test_a_cancel_during_a_core_dump_does_not_hide_the_crash():
    ranks = replace(dumping(1, 1.0), ended=10.0), ended(0, 9.1, signal=TERM, asked=asked(9.05))
    verdict = play(*ranks, launcher=asked(9.0, from_job=False)).outcome("rank-crash")
    assert verdict.summary.startswith("Rank 1 of job 8812 died of SIGSEGV. Its core dump delayed its end by 9")


def test_one_rank_that_is_killed_is_a_crash_with_its_sender():
    killed = ended(1, 10.0, signal=KILL, asked=asked(9.99, KILL, from_job=False))
    verdict = play(killed, ended(0, 10.1, signal=TERM, asked=asked(10.09))).outcome("rank-crash")
    assert verdict.summary == "Rank 1 of job 8812 was ended by SIGKILL from bash (PID 60). Rank 0 ended only after that"
    assert (verdict.kind, verdict.ranks, verdict.drain) == ("risk", (1,), False)


@pytest.mark.parametrize("signal", [INT, KILL, TERM])
@pytest.mark.parametrize("from_job", [True, False])
def test_a_request_to_all_ranks_is_a_cancel_however_they_then_end(signal, from_job):
    request = asked(9.9, signal, from_job=from_job)
    assert blamed(ended(0, 10.0, signal=signal, asked=request), ended(1, 10.1, status=1, asked=request)) == []
    assert blamed(ended(0, 10.0, signal=signal, asked=request)) == []


def test_ranks_that_fail_after_their_launcher_was_asked_to_end_are_quiet():
    assert blamed(ended(0, 10.0, status=1), ended(1, 10.1, status=1), launcher=asked(9.0, from_job=False)) == []


def test_a_rank_that_ended_well_is_at_fault_only_if_the_others_went_on():
    assert blamed(ended(1, 10.0, collectives=50), ended(0, 10.2, status=1, collectives=51)) == [(1,)]
    assert blamed(ended(1, 10.0, collectives=50), ended(0, 10.2, status=1, collectives=50)) == [(0,)]


def test_a_script_that_never_trained_may_exit_with_an_error():
    assert blamed(ended(0, 10.0, status=2, has_stepped=False)) == []
    assert blamed(ended(0, 10.0, signal=SEGV, has_stepped=False)) == [(0,)]


def test_each_run_of_an_elastic_job_has_its_own_first_failure():
    first = ended(0, 5.0, signal=SEGV), ended(1, 5.1, status=1)
    second = ended(0, 10.1, status=1, pid=80, seen=7.0), ended(1, 10.0, signal=SEGV, pid=81, seen=7.0)
    assert sorted(blamed(*first, *second)) == [(0,), (1,)]


def test_the_oom_killer_and_an_xid_are_named():
    player = play(ended(0, 10.0, signal=KILL, out_of_memory=True, asked=asked(9.99, KILL)))
    assert player.outcome("memory-pressure").ranks == (0,) and "OOM killer" in player.outcome("rank-crash").summary
    log = KernelLog(events=(DeviceEvent(kind="xid", address="0000:10:00.0", source="", code=31, age_s=4),))
    player = play(ended(0, 10.0, status=1, accelerators=("0000:10:00.0",)), beside=[log])
    assert "had Xid 31" in player.outcome("rank-crash").summary


def test_a_loader_worker_that_was_killed_just_before_is_named():
    player = play(ended(0, 10.0, status=1, worker=WorkerDeath(pid=90, at=9.9, signal=KILL, out_of_memory=True)))
    assert "after its DataLoader worker (PID 90) was killed by the kernel's OOM" in player.outcome("rank-crash").summary
    assert player.outcome("memory-pressure").summary.startswith("A DataLoader worker of rank 0 of job 8812 ran out")
    player = play(ended(0, 10.0, status=1, worker=WorkerDeath(pid=90, at=9.9, signal=7)))
    assert "/dev/shm" in player.outcome("rank-crash").remedy
    long_ago = WorkerDeath(pid=90, at=-60.0, signal=KILL, out_of_memory=True)
    (verdict,) = play(ended(0, 10.0, status=1, worker=long_ago)).answer().verdicts
    assert "worker" not in verdict.summary


def test_the_fleet_names_the_node_that_failed_first():
    exits = {"gpu1": ended(0, 10.2, status=1), "gpu2": ended(1, 10.0, status=1)}
    answers = {node: play(one, world_size=2).answer() for node, one in exits.items()}
    fleet = survey(NodeAnswers(answers), "8812")
    assert (fleet.job.failure.ranks, fleet.job.failure.hosts, fleet.groups) == ((1,), ("gpu2",), ())


def test_an_earlier_run_that_ended_well_is_no_part_of_a_later_crash():
    earlier = ended(1, 4.0, pid=50, collectives=20)
    assert blamed(earlier, ended(0, 10.0, status=1, seen=6.0, collectives=200)) == [(0,)]


def test_a_sweep_may_stop_one_of_its_trials():
    ranks = ended(0, 10.0, signal=TERM, asked=asked(9.99)), RankExit(pid=71)
    assert blamed(*ranks) == [] and blamed(*ranks, collective=True) == [(0,)]


def test_a_cancel_of_ranks_that_have_left_their_group_to_save_is_quiet():
    ranks = [ended(number, 10.0, 3.0, signal=TERM, asked=asked(9.99)) for number in (0, 1)]
    assert blamed(*ranks, collective=True) == []


@pytest.mark.parametrize(("goes_on_s", "at_fault"), [(2, (1,)), (40, (0,))])
def test_a_rank_that_the_watchdog_aborts_is_not_at_fault_though_it_went_on_for_a_moment(goes_on_s, at_fault):
    running = job(rank(70, rank=0), rank(71, rank=1))
    player = paused(waiting(0), snapshot(1, "lock", LOCKED), seconds=30, beside=[Exits()])
    now = player.play(goes_on_s, running, Pauses(), Exits()).second
    ranks = ended(0, now, signal=ABRT), ended(1, now + 0.2, signal=TERM, asked=asked(now + 0.1))
    player.play(3, replace(running, jobs=()), Exits(jobs=(JobExits(id="slurm:8812", ranks=ranks),)))
    assert player.outcome("rank-crash").ranks == at_fault


def test_a_lone_rank_has_no_others_whose_errors_follow():
    assert play(ended(0, 10.0, status=1)).outcome("rank-crash").remedy == "Its own output has the cause."
