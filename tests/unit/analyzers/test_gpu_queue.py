"""What bursts of probes on a rank's launches do to a loss, and `launch-bound`, on simulated samples."""

import random

import pytest

from stallwatch.analyzers.engine.bounds import UPPER_BOUND
from stallwatch.samples import Feeding, Holder, Ledger, Missing, Profile, Queues, RankQueue, Stack
from stallwatch.samples.devices import Gpu, Gpus, Slice
from support.samples import Player, fed, job, loader, outcome, profile, rank

A, B = "0000:18:00.0", "0000:2a:00.0"
SILENT = {
    "no NVML": Missing(kind="Gpus", reason="no libnvidia-ml.so.1"),
    "MIG": Gpus(gpus=(Gpu(address=A, slices=(Slice(name="1g", pids=(70,)),)),)),
    "shared": Gpus(gpus=(Gpu(address=A, utilisation=1.0, pids=(70, 999)),)),
}
MIG = SILENT["MIG"]
AT_WORK = profile((99, "", {"library": "libtorch_cpu.so"}))


def gpus(utilisation):
    return Gpus(gpus=(Gpu(address=A, utilisation=utilisation, memory_bytes=100 << 30, used_bytes=60 << 30),))


def queue(pid=70, *, pending=False, on_call=False, **fields):
    usual = {"end": 1.0, "span_s": 1.0, "launches": 12_000, "slack": 0.0, "paused": 0.0, "library": "libcudart.so.13"}
    return RankQueue(pid=pid, feeding=Feeding(**usual | fields), pending=pending, on_call=on_call)


def burst(**fields):
    return Queues(ranks=(queue(**fields),))


def waits(share):
    return job(fed(loader(share), accelerators=(A,)))


def beside_a_hog(share):
    held = (Holder(pid=9, name="hog", wait_s=share),)
    return job(rank(running=1 - share, cpu_wait=share, holders=held, accelerators=(A,)), waiting=())


RUNS = job(rank(accelerators=(A,)), waiting=())


@pytest.mark.parametrize("nvml", SILENT)
def test_a_delay_costs_the_idle_time_that_a_burst_saw_and_not_what_slack_there_is(nvml):
    def cost(idle):
        return outcome("input-bound", waits(0.3), SILENT[nvml], burst(slack=0.4, paused=0.3, idle=idle))

    assert cost(0.0) == "ruled out"
    assert (cost(0.1).lost.share, cost(0.3).lost.share) == (0.1, 0.3)


def test_a_delay_is_priced_whole_where_nothing_tells_how_long_the_gpu_works():
    verdict = outcome("input-bound", waits(0.3), MIG, burst(paused=0.3))
    assert verdict.lost.share == 0.3 and UPPER_BOUND in verdict.evidence
    assert UPPER_BOUND not in outcome("input-bound", waits(0.3), MIG, burst(paused=0.3, idle=0.3)).evidence
    assert outcome("input-bound", waits(0.3), MIG, Missing(kind="Queues", reason="no eBPF")).lost.share == 0.3


def test_utilisation_overrules_a_burst():
    assert outcome("input-bound", waits(0.3), gpus(0.8), burst(slack=0.4, paused=0.3, idle=0.0)).lost.share == 0.2


def test_the_activity_of_a_mig_slice_caps_a_loss():
    slices = Slice(name="1g", pids=(70,), sm_active=0.9), Slice(name="1g", pids=(999,), sm_active=1.0)
    assert outcome("input-bound", waits(0.3), Gpus(gpus=(Gpu(address=A, slices=slices),))).lost.share == 0.1


def test_a_stall_that_the_burst_missed_is_not_taken_for_hidden():
    player, calm = Player(), burst(slack=0.4, paused=0.1, idle=0.0)
    for _ in range(3):
        player.play(4, waits(0.1), MIG, calm).play(1, waits(0.9), MIG, calm)
    assert player.outcome("input-bound").lost.seconds == pytest.approx(3 * 0.8, abs=0.01)


def test_a_new_delay_is_unchecked_until_its_burst_tells():
    def after_onset(idle):
        player = Player().play(5, RUNS, MIG, burst(slack=0.7, idle=0.0))
        player.play(3, waits(0.3), MIG, burst(slack=0.7, idle=0.0, on_call=True))
        player.play(2, waits(0.3), MIG, burst(slack=0.7, idle=0.0, pending=True))
        assert player.outcome("input-bound") == "not watched for long enough" and player.engine.losses
        return player.play(3, waits(0.3), MIG, burst(end=9.0, slack=0.4, paused=0.3, idle=idle))

    assert after_onset(0.0).events == []
    assert after_onset(0.3).outcome("input-bound").lost.share == 0.3


def test_a_cause_that_makes_no_pause_is_hidden_if_it_was_there_during_the_burst():
    fed_gpu = burst(end=3.0, slack=0.4, idle=0.0)
    assert outcome("cpu-contention", beside_a_hog(0.3), AT_WORK, MIG, fed_gpu) == "ruled out"
    later = Player().play(5, RUNS, AT_WORK, MIG, fed_gpu).play(5, beside_a_hog(0.3), AT_WORK, MIG, fed_gpu)
    assert later.outcome("cpu-contention").lost.share == 0.3


def test_a_cause_that_was_there_during_the_burst_costs_the_same_in_long_ticks():
    seen, held = burst(end=8.0, slack=0.4, idle=0.1), (Holder(pid=9, name="hog", wait_s=1.2),)
    player = Player().play(5, RUNS, AT_WORK, MIG).play(7, beside_a_hog(0.4), AT_WORK, MIG, seen)
    ledger = Ledger(wall_s=3.0, running_s=1.8, cpu_wait_s=1.2, quota_s=0.0, disk_s=0.0)
    player.play(4, job(rank(ledger=ledger, holders=held, accelerators=(A,)), waiting=()), AT_WORK, MIG, seen, tick_s=3)
    assert player.outcome("cpu-contention").lost.recent_share == 0.1


@pytest.mark.parametrize("hz", [3, 19])
def test_the_noise_of_samples_does_not_expose_a_hidden_delay(hz):
    chance, player = random.Random(1), Player()
    for _ in range(600):
        frames = [("fetch (_utils/fetch.py:44)" if chance.random() < 0.4 else "step (train.py:1)",) for _ in range(hz)]
        stacks = tuple(Stack(pid=70, tid=70, name="python", frames=(), count=1, python=one) for one in frames)
        player.play(
            1, RUNS, MIG, Profile(hz=hz, stacks=stacks, sees_python=True), burst(slack=0.4, paused=0.4, idle=0.0)
        )
    assert player.events == []


def test_in_lockstep_the_rank_whose_gpu_idles_counts_and_one_with_no_burst_may_be_it():
    ranks = job(fed(loader(0.3), accelerators=(A,)), rank(80, accelerators=(B,)), lockstep=True)
    late, ahead = queue(paused=0.3, slack=0.1, idle=0.2), queue(80, slack=0.7, idle=0.0)
    assert outcome("input-bound", ranks, Queues(ranks=(late, ahead))).lost.share == 0.2
    assert outcome("input-bound", ranks, Queues(ranks=(ahead,))).lost.share == 0.3


def test_with_no_utilisation_a_rank_that_never_blocks_launches_in_the_driver_and_does_not_wait():
    in_driver = profile((40, "", {"library": "libcuda.so.1"}), (60, ""))
    assert outcome("cpu-contention", beside_a_hog(0.3), in_driver, MIG, burst(paused=0.3)).lost.share == 0.3


def test_short_kernels_are_launch_bound():
    verdict = outcome("launch-bound", RUNS, AT_WORK, gpus(0.3), burst(paused=0.05))
    assert (verdict.kind, verdict.subject, verdict.lost.share) == ("stall", A, 0.65)
    assert "12,000 kernel launches a second" in verdict.summary and "idles 70%" in verdict.summary


@pytest.mark.parametrize(
    "samples",
    [
        (RUNS, gpus(0.98), Queues()),
        (RUNS, MIG, burst(slack=0.6, idle=0.0)),
        (RUNS, gpus(0.5), burst(slack=0.4)),
        (RUNS, gpus(0.5), burst(paused=0.45)),
        (RUNS, gpus(0.5), burst(launches=200)),
        (RUNS, gpus(0.85), burst()),
        (waits(0.6), gpus(0.4), Queues()),
    ],
    ids=["long kernels", "the same under MIG", "slack", "pauses", "few launches", "little idle time", "input"],
)
def test_look_alikes_are_not_launch_bound(samples):
    assert outcome("launch-bound", AT_WORK, *samples) == "ruled out"


def test_idle_time_is_not_charged_twice():
    assert outcome("launch-bound", beside_a_hog(0.4), AT_WORK, gpus(0.55), burst(paused=0.4)) == "ruled out"
    both = Player().play(5, beside_a_hog(0.3), AT_WORK, gpus(0.2), burst(paused=0.3))
    assert [both.outcome(case).lost.share for case in ("cpu-contention", "launch-bound")] == [0.3, 0.5]


def test_unseen_launches_are_unchecked():
    no_hits = Queues(ranks=(RankQueue(pid=70, reason="next to no launch was seen in libcudart.so.13"),))
    assert "no launch was seen" in outcome("launch-bound", RUNS, AT_WORK, gpus(0.3), no_hits)
    assert outcome("launch-bound", RUNS, AT_WORK, gpus(0.3), Missing(kind="Queues", reason="no eBPF")) == "no eBPF"


def test_with_no_utilisation_it_is_a_note_with_no_cost():
    verdict = outcome("launch-bound", RUNS, AT_WORK, MIG, burst())
    assert (verdict.kind, verdict.lost) == ("note", None)


def test_it_explains_a_starved_gpu_which_waits_for_the_count():
    player = Player().play(4, RUNS, AT_WORK, gpus(0.05), Queues(ranks=(RankQueue(pid=70, pending=True),)))
    player.play(3, RUNS, AT_WORK, gpus(0.05), burst())
    assert {verdict.case for _, verdict in player.events} == {"launch-bound"}
    assert player.outcome("gpu-starved") == "seen only as a symptom of launch-bound"
    assert outcome("gpu-starved", RUNS, AT_WORK, gpus(0.05), burst(launches=200)).kind == "stall"


def test_a_node_with_no_gpu_has_no_such_case():
    assert outcome("launch-bound", job(rank()), Missing(kind="Gpus", reason="none", absent=True)) == "not applicable"
