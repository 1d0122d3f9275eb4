"""Causes on the host of a server: they count while requests are in flight, and only as far as those slow down."""

import pytest
from msgspec.structs import replace

from stallwatch.samples import Holder, JobPause, Pauses, Pool, Raid, RaidArray, RankSnapshot
from stallwatch.samples.pauses import Unanswered
from stallwatch.samples.requests import JobRequests, Requests, SilentWorker
from stallwatch.util.step_times import bucket_of
from support.pauses import thread
from support.samples import Player, fed, job, loader, rank
from support.simulated_servers import Queue

LEARN_S = 22


def requests(count, each_s, busy_s=None):
    figures = {"started": count, "count": count, "total_s": count * each_s, "flight_s": count * each_s}
    times = {bucket_of(each_s): count} if count else {}
    busy_s = count * each_s if busy_s is None else busy_s
    return Requests(jobs=(JobRequests(id="slurm:8812", times=times, busy_s=busy_s, **figures),))


def server(running, held=0.0, by="greedy", **fields):
    holders = (Holder(pid=9, name=by, wait_s=held, in_kernel=by != "greedy"),) if held else ()
    pool = Pool(threads=2, longest_runnable_s=running + held + fields.get("quota", 0.0))
    return job(rank(running=running, cpu_wait=held, holders=holders, pool=pool, **fields), serves=True)


def learnt(*samples):
    return Player().play(LEARN_S, *samples)


def stalls(player):
    return {verdict.case: verdict for _, verdict in player.events if verdict.kind == "stall"}


def test_a_neighbour_of_a_server_that_is_hardly_busy_is_found():
    player = learnt(server(0.02), requests(4, 0.005)).play(8, server(0.02, 0.02), requests(4, 0.01))
    verdict = player.outcome("cpu-contention")
    assert verdict.summary == (
        "python's p99 latency is 9.98 ms, up from 5.02 ms, at the same load. Requests wait 5 ms for CPU 0, held by"
        " greedy (PID 9). More replicas on this node will not help."
    )
    assert (verdict.requests.cause, verdict.requests.added_s) == ("host", 0.005)
    assert (verdict.lost.share, verdict.lost.seconds) == (0.5, 0.2)
    assert list(stalls(player)) == ["cpu-contention"]


def test_the_added_latency_includes_the_queue():
    player = learnt(server(0.5), requests(10, 0.08, 0.5)).play(8, server(0.5, quota=0.4), requests(10, 0.7, 0.9))
    assert player.outcome("cpu-quota").requests.added_s == pytest.approx(0.62)
    assert list(stalls(player)) == ["cpu-quota"]


def test_an_idle_engine_that_polls_loses_nothing():
    assert not stalls(learnt(server(1.0), requests(4, 0.01)).play(8, server(0.4, 0.6), requests(0, 0.0)))


def test_an_engine_that_polls_loses_while_requests_are_in_flight():
    player = learnt(server(1.0), requests(4, 0.01)).play(8, server(0.5, 0.5), requests(4, 0.02))
    assert player.outcome("cpu-contention").lost.seconds == pytest.approx(0.3, abs=0.05)


def test_a_delay_that_slows_no_request_is_no_stall():
    player = learnt(server(0.3), requests(10, 0.09)).play(8, server(0.3, 0.3), requests(10, 0.09))
    assert player.outcome("cpu-contention") == "ruled out"


def test_a_rebuild_that_slows_no_request_stays_a_risk():
    raid = Raid(arrays=(RaidArray(name="md0", action="recover", source="/proc/mdstat"),))
    player = learnt(server(0.3), requests(10, 0.09)).play(8, server(0.3, 0.3, "md0_resync"), requests(10, 0.09), raid)
    assert player.outcome("raid-rebuild").kind == "risk"


def test_more_load_is_not_blamed_on_a_small_delay_that_grows_with_it():
    player = learnt(server(0.4, 0.01), requests(20, 0.03, 0.41)).play(12, server(0.8, 0.12), requests(40, 0.2, 0.92))
    assert "cpu-contention" not in stalls(player)


def test_a_small_delay_that_was_always_there_explains_no_rise():
    player = learnt(server(0.36, 0.04), requests(10, 0.04)).play(12, server(0.45, 0.05), requests(10, 0.05))
    assert "cpu-contention" not in stalls(player)


@pytest.mark.parametrize(("held", "quiet_s"), [(0.012, 0), (0.012, 12), (0.035, 12)])
def test_an_earlier_harmless_delay_does_not_dilute_the_cost_of_a_large_one(held, quiet_s):
    player = learnt(server(0.1), requests(10, 0.01)).play(12, server(0.1, held), requests(10, 0.01))
    player.play(quiet_s, server(0.1), requests(10, 0.01)).play(6, server(0.1, 0.1), requests(10, 0.02))
    assert player.outcome("cpu-contention").requests.added_s == pytest.approx(0.01, rel=0.05)


def test_nor_does_an_earlier_hiccup():
    player = learnt(server(0.1), requests(10, 0.01)).play(2, server(0.1, 0.012), requests(10, 0.01))
    player.play(1, server(0.1, 0.2), requests(10, 0.03)).play(12, server(0.1), requests(10, 0.01))
    player.play(6, server(0.1, 0.1), requests(10, 0.02))
    # The hiccup has raised the baseline by 0.6 ms.
    assert player.outcome("cpu-contention").requests.added_s == pytest.approx(0.0094, rel=0.02)


def test_nor_do_slight_waits_now_and_then():
    player = learnt(server(0.1), requests(10, 0.01))
    for _ in range(6):
        player.play(1, server(0.1, 0.012), requests(10, 0.01)).play(2, server(0.1), requests(10, 0.01))
    player.play(12, server(0.1, 0.1), requests(10, 0.02))
    assert player.outcome("cpu-contention").requests.added_s == pytest.approx(0.01, rel=0.05)


def test_a_delay_that_grows_while_its_stall_is_open_gets_its_new_cost():
    player = learnt(server(0.1), requests(10, 0.01)).play(15, server(0.1, 0.04), requests(10, 0.014))
    player.play(6, server(0.1, 0.3), requests(10, 0.04))
    assert player.outcome("cpu-contention").requests.added_s == pytest.approx(0.03, rel=0.05)


def test_a_delay_that_comes_in_bursts_is_measured_over_its_calm_ticks_too():
    player = learnt(server(0.1), requests(10, 0.01))
    for _ in range(8):
        player.play(2, server(0.1), requests(10, 0.01)).play(1, server(0.1, 0.3), requests(10, 0.04))
    assert player.outcome("cpu-contention").requests.added_s == pytest.approx(0.01, rel=0.1)


def test_a_large_delay_from_the_start_is_a_stall_with_no_before():
    verdict = Player().play(LEARN_S, server(0.2, quota=0.2), requests(10, 0.04)).outcome("cpu-quota")
    assert (verdict.requests.cause, verdict.requests.before_p99_s) == ("host", None)
    assert "up from" not in verdict.summary


def test_a_server_is_not_input_bound():
    player = Player().play(5, job(fed(loader(0.6)), waiting=(), serves=True), requests(10, 0.1))
    assert player.outcome("input-bound") == "not applicable"


def resumed_after_a_hang():
    """Returns a player whose server has just answered the requests that waited through a hang of 22 s."""
    player = learnt(server(0.1), requests(10, 0.01))
    engine = thread(70, "lock", ("step (app/engine.py:41)",))
    for second in range(1, 23):
        waiting = 10 * second
        silent = JobRequests(
            id="slurm:8812", started=10, in_flight=waiting, busy_s=1, flight_s=waiting, silent_s=second
        )
        unanswered = Unanswered(waiting=waiting, answered=200, slowest_s=0.01)
        ranks = (RankSnapshot(pid=70, threads=(engine,)),)
        pause = JobPause(id="slurm:8812", stopped_s=second, ranks=ranks, span_s=1.0, requests=unanswered)
        player.play(1, server(0.0), Requests(jobs=(silent,)), Pauses(jobs=(pause,)))
    assert list(stalls(player)) == ["job-hang"]
    return player.play(3, server(0.5, 0.5), requests(80, 11.0, 1.0), Pauses())


def test_a_harmless_delay_is_not_blamed_for_the_requests_that_waited_through_a_hang():
    player = resumed_after_a_hang().play(25, server(0.08, 0.02), requests(10, 0.01), Pauses())
    assert list(stalls(player)) == ["job-hang"]


def test_a_neighbour_after_a_hang_gets_only_its_own_cost():
    player = resumed_after_a_hang().play(15, server(0.1, 0.1), requests(10, 0.02), Pauses())
    assert player.outcome("cpu-contention").requests.added_s == pytest.approx(0.01)


def beside_a_hung_worker(each_s, *phases):
    """Returns a player of a server with one of four workers blocked. A phase is its seconds, job and slowdown."""
    player, blocked = learnt(server(0.3), requests(10, each_s, 0.3)), thread(71, "lock", ("step (app/engine.py:41)",))
    player.play(20, server(0.3), requests(10, each_s, 0.3))
    ticks = [(jobs, factor) for seconds, jobs, factor in phases for _ in range(seconds)]
    for second, (jobs, factor) in enumerate(ticks, 4):
        silent = {"workers": 4, "silent_workers": (SilentWorker(71, second, 1, 100),)}
        (served,) = requests(10, factor * each_s, 0.3 * factor).jobs
        pause = JobPause(
            id="slurm:8812",
            stopped_s=second,
            ranks=(RankSnapshot(pid=71, threads=(blocked,)),),
            span_s=1.0,
            requests=Unanswered(answered=200, slowest_s=each_s),
            **silent,
        )
        served = replace(served, silent_workers=silent["silent_workers"])
        player.play(1, jobs, Requests(jobs=(served,)), Pauses(jobs=(pause,)))
    return player


@pytest.mark.parametrize("each_s", [0.03, 2.0])
def test_a_hung_worker_does_not_hide_a_quota_that_slows_the_others(each_s):
    player = beside_a_hung_worker(each_s, (25, server(0.3), 1), (15, server(0.3, quota=0.3), 2))
    assert list(stalls(player)) == ["job-hang", "cpu-quota"]
    assert player.outcome("cpu-quota").requests.added_s == pytest.approx(each_s, rel=0.1)


def test_the_load_that_a_hung_worker_leaves_to_the_others_gets_no_verdict_of_its_own():
    player = beside_a_hung_worker(0.03, (25, server(0.3), 1), (30, server(0.4, 0.06), 1.5))
    assert list(stalls(player)) == ["job-hang"]


def test_a_small_delay_does_not_explain_a_server_that_has_fallen_silent():
    silent = Requests(jobs=(JobRequests(id="slurm:8812", in_flight=9, busy_s=1.0, flight_s=9.0, silent_s=8.0),))
    player = learnt(server(0.2), requests(10, 0.02)).play(6, server(0.2, 0.2), requests(10, 0.04))
    player.play(10, server(0.02, 0.12), silent)
    assert stalls(player)["cpu-contention"].state == "closed"


def beside_a_neighbour(seed, slows):
    """Returns the stalls of a server with requests of very different sizes, once it loses half of its CPU."""
    player, queue = Player(), Queue(0.08, 1.5, 1, "lognormal", seed=seed)
    for seconds, held_share in ((60, 0.0), (120, 0.5)):
        queue.service_s /= 1 - held_share * slows
        for _ in range(seconds):
            tick = queue.tick(1.0)
            busy_s = min(1.0, tick.busy_s)
            player.play(1, server(busy_s * (1 - held_share), busy_s * held_share), Requests(jobs=(tick,)))
    return list(stalls(player))


@pytest.mark.parametrize(("slows", "least", "most"), [(True, 8, 10), (False, 0, 1)])
def test_a_neighbour_is_judged_by_the_typical_request_where_the_mean_is_noisy(slows, least, most):
    found = [case for seed in range(10) for case in beside_a_neighbour(seed, slows)]
    assert "request-latency" not in found and least <= len(found) <= most


@pytest.mark.parametrize("gap_s", [2, 3, 5])
@pytest.mark.parametrize("healthy_s", [0, LEARN_S])
def test_one_hiccup_among_slight_delays_is_no_stall(gap_s, healthy_s):
    player = Player().play(healthy_s, server(0.006), requests(2, 0.003))
    for held_s in (0.0005, 0.0005, 0.04, 0.0005):
        player.play(gap_s - 1, server(0.006), requests(2, 0.003))
        player.play(1, server(0.006, held_s, "kdamond.0"), requests(2, 0.003 + held_s / 2))
    assert not stalls(player)


@pytest.mark.parametrize("slight_s", [0.0, 0.008])
@pytest.mark.parametrize("healthy_s", [0, LEARN_S])
def test_pauses_that_keep_returning_are_a_stall(healthy_s, slight_s):
    player = Player().play(healthy_s, server(0.1), requests(10, 0.01))
    for _ in range(3):
        player.play(3, server(0.1, slight_s), requests(10, 0.01))
        player.play(1, server(0.1, 0.4), requests(10, 0.05))
    assert player.outcome("cpu-contention").kind == "stall"
