"""The cases that follow a GPU over time, on simulated samples."""

import pytest
from msgspec.structs import replace

from stallwatch.samples import Holder, JobSteps, Missing, Nic, Nics, RankSteps, Rdma, RdmaPort, Steps
from stallwatch.samples.devices import DeviceEvent, Gpu, Gpus, Hang, KernelLog, PcieLink, Slice
from stallwatch.samples.environment import Collectives, ContainerInfo, DirectHost, SourcedValue, Views
from support.samples import Player, job, outcome, profile, rank

ADDRESS, GIB = "0000:18:00.0", 1 << 30
AT_WORK = Gpu(
    address=ADDRESS,
    utilisation=0.99,
    sm_active=0.8,
    memory_active=0.4,
    reasons=(),
    pids=(70,),
    power_w=600,
    limit_w=700,
    default_limit_w=700,
    memory_bytes=100 * GIB,
    used_bytes=60 * GIB,
)
IDLE = {"utilisation": 0.0, "sm_active": 0.0, "memory_active": 0.0, "power_w": 90}
WAITING = {"utilisation": 1.0, "sm_active": 0.1, "memory_active": 0.0, "power_w": 130}


def gpus(**fields):
    return Gpus(gpus=(replace(AT_WORK, **fields),))


def trainer(**fields):
    return job(rank(accelerators=(ADDRESS,), **fields))


def kind_of(end):
    return end if isinstance(end, str) else "drain" if end.drain else end.kind


@pytest.mark.parametrize(
    ("card", "of_rank", "end"),
    [
        (IDLE, {}, "stall"),
        (WAITING, {}, "stall"),
        (WAITING, {"running": 0.0}, "stall"),
        (WAITING | {"sm_active": None}, {}, "risk"),
        (WAITING | {"memory_active": 0.6}, {}, "ruled out"),
        (IDLE, {"running": 0.01}, "the job and its GPUs rest"),
        (IDLE | {"used_bytes": GIB}, {}, "start-up"),
        (IDLE, {"grown_pages": 50_000}, "start-up"),
        (WAITING, {"running": 0.5, "cpu_wait": 0.5, "holders": (Holder(pid=9, name="hog", wait_s=0.5),)}, "symptom"),
    ],
)
def test_a_starved_gpu_and_its_look_alikes(card, of_rank, end):
    assert end in kind_of(outcome("gpu-starved", gpus(**card), trainer(**of_rank)))


def test_a_gpu_that_waits_for_a_checkpoint_or_for_a_moment_is_not_starved():
    saving = profile((99, "", {"python": ("save_checkpoint (train.py:5)",)}), sees_python=True)
    assert "checkpoint" in outcome("gpu-starved", gpus(**IDLE), trainer(), saving)
    player = Player().play(20, gpus(), trainer()).play(8, gpus(**IDLE), trainer())
    assert player.events == []
    assert player.play(3, gpus(**IDLE), trainer()).outcome("gpu-starved").lost.share == 1.0


@pytest.mark.parametrize(("own", "card", "end"), [(0.7, 0.09, "ruled out"), (0.0, 0.8, "stall")])
def test_under_mig_a_job_is_judged_by_its_own_instance(own, card, end):
    part = Slice(name="1g", sm_active=own, pids=(70,), memory_bytes=10 * GIB, used_bytes=8 * GIB)
    assert kind_of(outcome("gpu-starved", gpus(utilisation=None, sm_active=card, slices=(part,)), trainer())) == end


def test_a_server_that_polls_for_requests_is_not_starved():
    polling = profile((99, "", {"python": ("event_loop_overlap (scheduler.py:5)",)}), sees_python=True)
    assert "rest" in outcome("gpu-starved", gpus(**IDLE), trainer(), polling)


def test_a_slowdown_of_a_moment_and_an_idle_gpus_low_limit_raise_nothing():
    assert Player().play(5, gpus()).play(2, gpus(reasons=("hardware slowdown",))).play(1, gpus()).events == []
    assert outcome("gpu-throttle", gpus(limit_w=300, **IDLE)).kind == "note"
    assert outcome("gpu-throttle", gpus(reasons=("hardware thermal slowdown",))).drain


@pytest.mark.parametrize(
    ("used", "end"), [((99, 99), "ruled out"), ((99, 80), "risk"), ((70, 40), "ruled out"), ((99, 98), "ruled out")]
)
def test_full_memory_is_a_risk_only_if_the_allocator_keeps_flushing(used, end):
    player = Player()
    for gib in used * 5:
        player.play(1, gpus(used_bytes=gib * GIB))
    assert kind_of(player.outcome("hbm-pressure")) == end


def test_full_memory_with_failed_allocations_or_slower_sms():
    full = gpus(used_bytes=99 * GIB)
    failed = DeviceEvent(kind="out of memory", address="", source="dmesg", age_s=1)
    assert "allocations fail" in outcome("hbm-pressure", full, KernelLog(events=(failed,))).summary
    assert outcome("hbm-pressure", full, KernelLog(events=(replace(failed, age_s=900),))) == "ruled out"
    slower = Player().play(5, gpus()).play(4, gpus(used_bytes=99 * GIB, sm_active=0.3))
    assert slower.outcome("hbm-pressure").kind == "risk"


@pytest.mark.parametrize(
    ("event", "sample", "end"),
    [
        ({"age_s": 30}, gpus(), "drain"),
        ({"age_s": 9000}, gpus(), "note"),
        ({"age_s": 9000}, gpus(uncorrected_errors=1), "drain"),
        ({"age_s": 9000, "code": 79}, gpus(address="0000:99:00.0"), "drain"),
        ({"age_s": 9000}, Gpus(hang=Hang(seconds=1.2)), "note"),
        ({"age_s": 9000}, gpus(remap_pending=True), "note"),
        ({"age_s": 9000}, Missing(kind="Gpus", reason="the library differs"), "note"),
        ({"age_s": 300}, replace(gpus(), resumed_s=100), "note"),
        ({"age_s": 30, "before_restart": True}, gpus(), "note"),
        ({"age_s": 9000, "code": 13}, gpus(), "ruled out"),
    ],
)
def test_an_xid_warrants_a_drain_until_the_gpu_is_seen_well_long_after_or_after_a_pause(event, sample, end):
    log = KernelLog(events=(DeviceEvent(**{"kind": "xid", "address": ADDRESS, "source": "dmesg", "code": 48} | event),))
    assert kind_of(outcome("gpu-fault", sample, log)) == end


@pytest.mark.parametrize(
    ("code", "text", "end", "remedy"),
    [
        (154, "changed from 0x1 (GPU Reset Required) to 0x2 (Node Reboot Required)", "drain", "power-cycle"),
        (154, "changed from 0x2 (Node Reboot Required) to 0x1 (GPU Reset Required)", "drain", "--gpu-reset"),
        (154, "changed from 0x0 (None) to 0x5 (Recover IMEX Domain)", "drain", "restart nvidia-imex"),
        (173, "", "drain", "power-cycle"),
        (175, "", "drain", "--gpu-reset"),
        (160, "", "note", "Nothing is wrong"),
    ],
)
def test_what_an_xid_calls_for(code, text, end, remedy):
    event = DeviceEvent(kind="xid", address=ADDRESS, source="dmesg", code=code, text=text, age_s=5)
    verdict = outcome("gpu-fault", gpus(), KernelLog(events=(event,)))
    assert kind_of(verdict) == end and remedy in verdict.remedy


def test_a_slow_start_of_the_library_is_no_hang_and_an_nvlink_that_was_up_is_missed():
    assert "not answered" in outcome("gpu-fault", Gpus(hang=Hang(seconds=10)))
    assert outcome("gpu-fault", Gpus(hang=Hang(seconds=70))).drain
    assert outcome("gpu-fault", gpus(nvlinks=16, most_nvlinks=18)).drain


@pytest.mark.parametrize(("name", "end"), [("NVIDIA H100 80GB HBM3", "drain"), ("Tesla V100-SXM2-16GB", "ruled out")])
def test_fewer_nvlinks_than_a_sibling_may_be_by_design_in_half_of_a_mesh(name, end):
    cards = tuple(replace(AT_WORK, address=f"0000:1{n}:00.0", name=name, nvlinks=n) for n in (4, 5))
    assert kind_of(outcome("gpu-fault", Gpus(gpus=cards))) == end


def test_a_link_that_is_slow_only_while_the_load_begins_and_replays_that_keep_coming():
    link = PcieLink(speed_gts=32, max_speed_gts=32, width=16, max_width=16)
    slow = replace(link, speed_gts=2.5)
    assert Player().play(5, gpus(link=slow, **IDLE)).play(1, gpus(link=slow)).play(5, gpus(link=link)).events == []
    assert outcome("pcie-link", gpus(link=link, replays=800)).drain


def test_one_queue_pair_is_a_risk_where_a_bond_is_uneven_or_underused():
    inside = ContainerInfo(source="", verbs_library=True, verbs_devices=True)
    view = Collectives(library="nccl", source="", job="slurm:8812", many_nodes=True, inside=inside)
    bond = RdmaPort(name="mlx5_bond_0:1", active=True, rate_gbps=400, netdevs=("a", "b"), sent_bytes=20 * 10**9)
    samples = Views(collectives=(view,), host=DirectHost(peermem=True)), Rdma(ports=(bond,)), trainer()

    def members(*sent):
        return Nics(nics=tuple(Nic(name=name, sent_bytes=n * 10**9) for name, n in zip("ab", sent, strict=True)))

    assert outcome("nccl-queue-pairs", *samples, members(10, 10), gpus()).kind == "note"
    assert "uneven" in outcome("nccl-queue-pairs", *samples, members(19, 1), gpus()).summary
    assert "underused" in outcome("nccl-queue-pairs", *samples, members(10, 10), gpus(sm_active=0.3)).summary


@pytest.mark.parametrize(
    ("values", "disabled"),
    [
        (["1", " 2", "-1", "0xa", "010", "1 # old"], True),
        (["", "0", "00", "0x0", "08", "true", "yes", "9" * 20], False),
    ],
)
def test_ib_disable_is_a_number_as_strtoll_reads_it(values, disabled):
    inside = ContainerInfo(source="", verbs_library=True, verbs_devices=True)
    view = Collectives(library="nccl", source="", job="slurm:8812", many_nodes=True, inside=inside)
    node = Rdma(ports=(RdmaPort(name="mlx5_0:1", active=True, rate_gbps=400),)), trainer()
    for value in values:
        told = replace(view, settings={"NCCL_IB_DISABLE": SourcedValue(value=value, source="")})
        found = outcome("nccl-socket-fallback", Views(collectives=(told,), host=DirectHost(peermem=True)), *node)
        assert found.kind == "risk" if disabled else found == "ruled out", value


@pytest.mark.parametrize("page_bytes", [4096, 65536])
def test_a_rank_that_grows_is_starting_up_whatever_the_page_size(page_bytes):
    growing = replace(trainer(grown_pages=(100 << 20) // page_bytes), page_bytes=page_bytes)
    assert "start-up" in outcome("gpu-starved", gpus(**IDLE), growing)


@pytest.mark.parametrize(
    ("frame", "end"),
    [
        ("_compile (_dynamo/convert_frame.py:1390)", "compilation"),
        ("backend_compile (_src/compiler.py:300)", "compilation"),
        ("CompiledFxGraph.__call__ (_inductor/output_code.py:600)", "stall"),
    ],
)
def test_a_gpu_that_waits_for_the_compiler_is_not_starved(frame, end):
    stacks = profile((99, "", {"python": ("train (app/train.py:5)", frame)}), sees_python=True)
    assert end in kind_of(outcome("gpu-starved", gpus(**IDLE), trainer(), stacks))


@pytest.mark.parametrize(
    ("age_s", "counted_by", "end"), [(60, None, "start-up"), (400, None, "stall"), (60, "optimizer", "stall")]
)
def test_a_young_job_with_its_model_on_the_gpu_may_take_time_to_its_first_step(age_s, counted_by, end):
    ranks = (RankSteps(pid=70, started=100 * (1000 - age_s), counted_by=counted_by),)
    steps = Steps(jobs=(JobSteps(id="slurm:8812", ranks=ranks),))
    assert end in kind_of(Player(second=1000).play(15, gpus(**IDLE), trainer(), steps).outcome("gpu-starved"))
