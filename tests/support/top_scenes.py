"""Simulated answers for the screens of `top`: a job of eight ranks on eight GPUs, many jobs, a server."""

from msgspec.structs import replace

from stallwatch.samples import Clocks, Disk, Disks, Transfers
from stallwatch.samples.devices import Gpu, Gpus
from stallwatch.schema.verdicts import worst_first
from support.pauses import LOCKED, paused, snapshot, waiting
from support.request_signals import OWN_METRICS, requests, serving, slowed
from support.samples import Player, cpu_load, job, profile, rank
from support.step_signals import stall, steps, with_jobs

ADDRESSES = [f"0000:1{number}:00.0" for number in range(8)]
WIDE_NAME, LONG_NAME = "数据预处理与分词脚本.py", "finetune_llama3_70b_instruct_lora_rank64_seed_7.py"
POD = "pod:3f9a61c0-7b2e-4c1d-9a55-0123456789ab"


def hardware(throttled=None):
    readings = {"utilisation": 0.98, "sm_active": 0.71, "memory_bytes": 80 << 30, "used_bytes": 61 << 30}
    readings |= {"sm_mhz": 1980, "power_w": 612, "temperature_c": 68}
    gpus = tuple(
        Gpu(address=address, index=index, reasons=("power brake",) * (index == throttled), **readings)
        for index, address in enumerate(ADDRESSES)
    )
    reads = Transfers(requests=100, size_bytes=12 << 20, latency_s=0.01, histogram={130: 100})
    disks = tuple(Disk(name=f"nvme{number}n1", kind="nvme", reads=reads) for number in range(8))
    clocks = Clocks(cpus=tuple(range(128)), mhz=(2900,) * 128)
    return Gpus(gpus=gpus), Disks(disks=disks), cpu_load(*[0.9] * 128), clocks, profile((9, "read;copy_page"))


def eight_ranks(state="healthy"):
    """One job, which is healthy, stalled by rank 5, hung by rank 3, or crashed; or whose GPU 6 is throttled."""
    ranks = (rank(70 + number, rank=number, accelerators=(address,)) for number, address in enumerate(ADDRESSES))
    answer = Player().play(5, job(*ranks), *hardware(6 if state == "throttled" else None)).answer()
    (one,) = answer.signals.jobs
    own = steps(input=127) if state == "stalled" else steps(0, idle_s=23) if state == "hung" else steps()
    ledger = replace(one.ledger, running=0.27, accelerator=0.73)
    ranks = tuple(replace(its, steps=own, ledger=ledger) for its in one.ranks)
    one = replace(one, name="train.py", user="alice", steps=own, ranks=ranks, ledger=ledger, goodput=0.95)
    if state == "stalled":
        answer = replace(answer, verdicts=(stall(ranks=(5,)),))
    elif state == "hung":
        hung = paused(*(snapshot(3, "lock", LOCKED) if n == 3 else waiting(n) for n in range(8))).answer()
        answer, one = replace(answer, verdicts=hung.verdicts), replace(one, pause=hung.signals.jobs[0].pause)
    elif state == "crashed":
        summary = "Rank 3 of job 8812 (train.py, alice) exited with status 1. The other ranks ended only after that"
        crash = replace(stall(None, case="rank-crash", kind="risk", summary=summary, ranks=(3,)), lost=None)
        return with_jobs(replace(answer, verdicts=(crash,)))
    return with_jobs(answer, one)


def twenty_jobs(stalled=()):
    """Jobs with awkward names. Those with the numbers in `stalled` lose the more, the higher their number is."""
    answer = eight_ranks()
    (one,) = answer.signals.jobs
    names = [WIDE_NAME, LONG_NAME, *(f"sweep_{number}.py" for number in range(2, 20))]
    ids = [POD if number == 1 else f"slurm:{9000 + number}" for number in range(20)]
    jobs = [replace(one, id=its, name=name, ranks=one.ranks[:1]) for its, name in zip(ids, names, strict=True)]
    verdict = stall()
    verdicts = (
        replace(verdict, id=f"v{n}", job=ids[n], lost=replace(verdict.lost, share=0.1 + n / 50)) for n in stalled
    )
    return with_jobs(replace(answer, verdicts=worst_first(verdicts)), *jobs)


def server(state="healthy"):
    answer = serving(requests(), OWN_METRICS, *hardware(), seconds=20, user="alice")
    return replace(answer, verdicts=(slowed(),)) if state == "stalled" else answer
