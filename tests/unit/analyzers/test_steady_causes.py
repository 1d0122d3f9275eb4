"""Causes that every job has a little of: page faults, and the loading of data in or beside the loop. Simulated."""

import random

import pytest
from msgspec.structs import replace

from stallwatch.analyzers.answer.builder import AnswerBuilder
from stallwatch.samples import (
    DATA_WORKER,
    Connection,
    Holder,
    JobPause,
    Jobs,
    Memory,
    Missing,
    Numa,
    NumaNode,
    Pauses,
    Quota,
    Stack,
    Wait,
)
from support.samples import Player, cpu_load, fed, job, loader, outcome, profile, rank
from support.stepping_node import SteppingJob

FAULT = "asm_exc_page_fault;handle_mm_fault;clear_page_erms"
LOOP = ("train (app/train.py:1)",)
LOADING = (*LOOP, "_MapDatasetFetcher.fetch (_utils/fetch.py:1)", "random_crop (app/data.py:9)")


def sampled(share, chance, hz=19):
    faults = sum(chance.random() < share for _ in range(hz))
    return replace(profile(*(row for row in ((faults, FAULT), (hz - faults, "")) if row[0])), hz=hz)


def with_page_faults(*stretches, seed):
    chance, player = random.Random(seed), Player()
    for seconds, share in stretches:
        for _ in range(seconds):
            player.play(1, job(rank()), sampled(share, chance))
    return player


@pytest.mark.parametrize("seed", range(5))
def test_a_steady_cause_near_the_threshold_gets_one_verdict_with_its_true_cost(seed):
    player = with_page_faults((300, 0.21), seed=seed)
    verdict = player.outcome("kernel-hotspot")
    assert {(one.count, one.state) for _, one in player.events} == {(1, "open")} and player.events[0][0] < 60
    assert verdict.lost.share == pytest.approx(0.21, abs=0.02) and "MALLOC_TRIM_THRESHOLD_=1073741824" in verdict.remedy


@pytest.mark.parametrize(("seconds", "faults"), [(20, 2), (70, 8)])
def test_a_share_that_wanders_gets_one_verdict_which_closes_once_it_stays_low(seconds, faults):
    player = Player()
    for lasts_s, count in ((25, 22), (20, 8)) * 3:
        player.play(lasts_s, job(rank()), profile((count, FAULT), (99 - count, "")))
    assert {(one.count, one.state) for _, one in player.events} == {(1, "open")}
    player.play(seconds, job(rank()), profile((faults, FAULT), (99 - faults, "")))
    assert player.events[-1][1].state == "closed"


@pytest.mark.parametrize("seed", range(5))
def test_a_warm_up_and_a_small_share_get_none(seed):
    assert with_page_faults((3, 0.0), (4, 0.36), (300, 0.05), seed=seed).events == []


@pytest.mark.parametrize(("faults", "lost"), [(20, 0.2), (60, 0.06)])
def test_page_faults_that_the_baseline_may_hold_are_not_capped_by_the_steps(faults, lost):
    player, training = Player(), SteppingJob(job(rank()))
    for seconds, count, extra_s in ((60, 9, 0.0), (60, faults, 0.016)):
        for _ in range(seconds):
            steps, _ = training.tick(extra_s)
            player.play(1, training.jobs, steps, profile((count, FAULT), (99 - count, "")))
    assert player.outcome("kernel-hotspot").lost.recent_share == pytest.approx(lost, abs=0.01)


def test_a_look_at_a_higher_rate_does_not_confirm_the_chance_that_led_to_it():
    player = Player()
    for seconds, faults, hz in ((7, 4, 19), (3, 12, 99)):
        player.play(seconds, job(rank()), replace(profile((faults, FAULT), (hz - faults, "")), hz=hz))
    assert player.events == []


def test_the_named_function_does_not_change_by_chance():
    player = Player()
    for hottest in ("clear_page_erms", "clear_page_erms", "post_alloc_hook", "clear_page_erms"):
        player.play(15, job(rank()), profile((10, FAULT), (20, f"{FAULT};{hottest}"), (69, "")))
    assert {verdict.culprit for _, verdict in player.events} == {"clear_page_erms"}


def loads(share):
    return profile((share, "", {"python": LOADING}), (100 - share, "", {"python": LOOP}), sees_python=True)


def test_a_loop_with_no_workers_is_input_bound_by_its_time_in_the_loader():
    alone = job(rank(allowed_cpus="0-7"))
    verdict = outcome("input-bound", alone, loads(75), cpu_load(1, *[0] * 7))
    assert (verdict.culprit, verdict.lost.share) == ("random_crop", 0.75) and "num_workers=3." in verdict.remedy
    assert outcome("input-bound", alone, loads(12)) == "ruled out"


def sleeping_in(python, share):
    stack = Stack(pid=70, tid=70, name="python", frames=("do_nanosleep",), python=python, count=round(share * 1e6))
    return job(rank(running=1 - share, waits=(Wait(kind="sleep", wait_s=share),)), waiting=(stack,))


@pytest.mark.parametrize(("place", "advice"), [(LOOP, "No CPU is free"), (LOADING, "It mostly sleeps")])
def test_only_sleeps_inside_the_loader_make_workers_free_of_cost(place, advice):
    assert advice in outcome("input-bound", sleeping_in(place, 0.6), loads(100), cpu_load(1)).remedy


@pytest.mark.parametrize(("step_s", "advice"), [(0.6, "Its steps have stopped"), (None, "set num_workers=19")])
def test_no_number_of_workers_is_advised_once_the_steps_have_stopped(step_s, advice):
    paused = Pauses(jobs=(JobPause(id="slurm:8812", stopped_s=5.0, step_s=step_s),))
    assert advice in outcome("input-bound", sleeping_in(LOADING, 0.99), loads(100), paused).remedy


@pytest.mark.parametrize(
    ("busy", "quota", "advice"),
    [
        ((1, 1, 1, 0, 0, 0, 0, 0), None, "5 CPUs are free, so set num_workers=4."),
        ((1, 1, 1, 1, 1, 1, 1, 0), None, "1 CPU is free, so set num_workers=3."),
        ((1,) * 8, None, "more workers would not help"),
        ((1, 1, 1, 0, 0, 0, 0, 0), 2.5, "more workers would not help"),
    ],
)
def test_more_workers_are_advised_only_as_far_as_cpus_are_free(busy, quota, advice):
    workers = [loader(0.25, pid, allowed_cpus="0-7") for pid in (71, 72)]
    limit = Quota(cgroup="/job", limit_file="cpu.max", period_us=100_000, cpus=quota)
    starved = job(fed(*workers, workers=2, allowed_cpus="0-7"), quotas=(limit,), running_s=2.5)
    assert advice in outcome("input-bound", starved, cpu_load(*busy)).remedy


def test_no_more_workers_are_advised_than_the_job_has_cpus():
    workers = [loader(0.46, pid, allowed_cpus="0-7") for pid in (71, 72)]
    starved = job(fed(*workers, workers=2, allowed_cpus="0-7"))
    assert "set num_workers=8." in outcome("input-bound", starved, cpu_load(0.7, 0.7, *[0] * 6)).remedy


def test_the_threads_of_one_worker_are_one_loader():
    threads = loader(0.5, 71), loader(0.16, 71, tid=72)
    assert "for 1 loader," in outcome("input-bound", job(fed(*threads))).summary


def test_a_dataloaders_worker_that_sleeps_holds_up_the_loop_too():
    sleeper = loader(0.5, name=DATA_WORKER, running=0.1, waits=(Wait(kind="sleep", wait_s=0.9),))
    verdict = outcome("input-bound", job(fed(sleeper, workers=1)))
    assert verdict.lost.share == 0.5 and "need no more CPUs: set num_workers=2" in verdict.remedy
    assert verdict.summary.endswith("waiting for 1 loader, mostly asleep")


@pytest.mark.parametrize(
    ("name", "share", "lost"), [(DATA_WORKER, 0.45, 0.45), (DATA_WORKER, 0.12, None), ("cc1", 0.45, None)]
)
def test_loaders_that_take_the_loops_cpus(name, share, lost):
    ahead = (Holder(pid=71, name=name, wait_s=share),)
    crowded = job(rank(running=1 - share, cpu_wait=share, own_wait_s=share, behind_loaders=ahead))
    stacks = profile((99, "", {"pid": 71, "tid": 71, "python": ("random_crop (app/data.py:9)",)}), sees_python=True)
    end = outcome("input-bound", crowded, stacks)
    assert (end.lost.share, end.culprit) == (lost, "random_crop") if lost else end == "ruled out"


@pytest.mark.parametrize(("library", "lost"), [("libgomp.so.1", 0.4), ("libtorch_cpu.so", None)])
def test_too_many_threads_cost_what_they_spin_away(library, lost):
    fields = {"running": 0.5, "cpu_wait": 0.5, "own_wait_s": 0.5, "busy_threads": 8, "allowed_cpus": "0-7"}
    ranks = job(rank(70, **fields), rank(80, **fields), lockstep=True)
    end = outcome("cpu-contention", ranks, profile((40, "", {"library": library}), (60, "")))
    assert (
        (end.lost.share, end.owner, "OMP_NUM_THREADS=4" in end.remedy) == (lost, "job", True)
        if lost
        else end == "ruled out"
    )


def test_a_loop_that_polls_beside_a_busy_loader_is_not_ruled_out():
    polls = rank(running=0.4, waits=(Wait(kind="sleep", wait_s=0.6, count=60),))
    assert "polling" in outcome("input-bound", job(polls, running_s=1.4))
    assert outcome("input-bound", job(polls, running_s=0.6)) == "ruled out"


def test_with_no_python_frames_the_verdict_says_what_would_name_the_function():
    no_spy = Missing(kind="Spied", reason="py-spy is not installed", enable="install py-spy")
    assert "To have the function named, install py-spy." in outcome("input-bound", job(fed(loader(0.5))), no_spy).remedy
    assert "unknown" in outcome("input-bound", job(rank(), has_framework=True), no_spy)


def test_a_wait_for_another_rank_is_never_storage():
    counts = {"received_bytes": 10**9, "sent_bytes": 10**3, "retransmits": 0, "out_of_order": 0}
    link = Connection(accepted=False, round_trip_s=0.001, to_rank=True, **counts)
    wait = Wait(kind="network", wait_s=0.4, whom="192.0.2.7:41234", count=8, connection=link)
    assert outcome("remote-storage", job(rank(running=0.6, waits=(wait,)), waiting=())) == "ruled out"


@pytest.mark.parametrize("page_bytes", [4096, 65536])
def test_the_same_bytes_give_the_same_verdict_whatever_the_page_size(page_bytes):
    def grows(mib, one):
        return replace(job(replace(one, grown_pages=(mib << 20) // page_bytes), waiting=()), page_bytes=page_bytes)

    collecting = profile((70, ""), (30, "", {"collection": 3, "python": ("train (a.py:1)",)}), sees_python=True)
    assert outcome("python-gc", grows(100, rank()), collecting) == "ruled out"
    assert outcome("python-gc", grows(1, rank()), collecting).kind == "stall"
    on_nfs = rank(running=0.1, waits=(Wait(kind="file system", wait_s=0.9, whom="/data", system="NFS"),))
    assert "start-up" in outcome("remote-storage", grows(10, on_nfs))
    spilled = (40 << 20) // page_bytes
    nodes = NumaNode(node=0, cpus="0", foreign_pages=spilled), NumaNode(node=1, cpus="1", miss_pages=spilled)
    assert outcome("numa-misplacement", Numa(nodes=nodes, page_bytes=page_bytes)).subject == "node 0"
    refaults = Memory(events={"pgscan": 1, "workingset_refault": (4 << 20) // page_bytes}, page_bytes=page_bytes)
    assert "memory is short" in outcome("memory-pressure", job(rank()), refaults)


def test_a_neighbour_that_was_busy_before_the_job_is_no_victim_in_an_answer_on_both():
    def held(pid, name, origin):
        behind = (Holder(pid=99, name="sha256sum", wait_s=0.6),)
        (one,) = job(rank(pid, running=0.4, cpu_wait=0.6, holders=behind)).jobs
        return Jobs(jobs=(replace(one, id=f"pid:{pid}", name=name, origin=origin),))

    player, review = Player(), AnswerBuilder(whole=True)
    for sample in [held(90, "sha256sum", "busiest")] * 10:
        review.add(player.play(1, sample).engine)
    assert [one.job for one in review.answer(player.engine, {}, 5).verdicts] == ["pid:90"]
    for sample in [held(70, "train.py", "framework")] * 5:
        review.add(player.play(1, sample).engine)
    answer = review.answer(player.engine, {}, 5)
    assert [one.job for one in answer.verdicts] == [one.id for one in answer.signals.jobs] == ["pid:70"]
