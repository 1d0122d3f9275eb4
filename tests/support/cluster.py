"""Simulated wide nodes: 256 CPUs, 8 GPUs, 16 ports and 32 disks, played through the real engine."""

import copy
import json
import random

import msgspec
from msgspec.structs import replace

from stallwatch.analyzers.answer.builder import AnswerBuilder
from stallwatch.samples import (
    Clocks,
    CpuLoad,
    Disk,
    Disks,
    Jobs,
    Memory,
    Nic,
    Nics,
    Pressure,
    Raid,
    Ram,
    Rdma,
    RdmaPort,
    Transfers,
    Wait,
)
from stallwatch.samples.devices import Gpu, Gpus, Pci, PciDevice, PcieLink
from support.samples import Player, job, rank

GIB = 1 << 30
CPUS = tuple(range(256))
SETTINGS = {"kernel": "6.8.0", "kernel_arguments": "iommu=pt", "bios": "2.1", "rdma_firmware": "28.39", "model": "X8"}


def address(index):
    return f"0000:{0x10 + index:02x}:00.0"


def gpus(busy=8, sm_active=0.6, sm_mhz=1980, **first):
    """`first` has what differs on GPU 0."""
    fixed = {"name": "H100", "memory_bytes": 80 * GIB, "max_sm_mhz": 1980, "temperature_c": 60, "power_w": 500}
    at_work = {
        "utilisation": 1.0,
        "sm_active": sm_active,
        "tensor_active": 0.4,
        "used_bytes": 60 * GIB,
        "sm_mhz": sm_mhz,
    }
    idle = {"utilisation": 0.0, "sm_active": 0.0, "used_bytes": 0, "sm_mhz": 345, "pids": ()}
    fields = [
        fixed | (at_work | {"pids": (70 + n,)} if n < busy else idle) | (first.get("gpu0", {}) if n == 0 else {})
        for n in range(8)
    ]
    return Gpus(gpus=tuple(Gpu(address=address(n), index=n, **own) for n, own in enumerate(fields)))


def ranks(count=8, waits=0.6, kind="accelerator", quota=0.0, **fields):
    def one(n):
        wait = Wait(kind=kind, wait_s=waits, whom="10.0.0.2:4000" if kind == "network" else "")
        return rank(70 + n, running=1 - waits - quota, quota=quota, waits=(wait,), accelerators=(address(n),))

    return job(
        *map(one, range(count)),
        waiting=(),
        lockstep=True,
        running_s=4.0 * count,
        resident_bytes=count * 50 * GIB,
        **fields,
    )


def disks(count=32, mb_per_s=50):
    moved = Transfers(requests=400, size_bytes=mb_per_s * 10**6, latency_s=0.08, histogram={140: 390, 160: 10})
    return Disks(
        disks=tuple(Disk(name=f"nvme{n}n1", kind="nvme", reads=moved, writes=moved, busy_s=0.1) for n in range(count))
    )


def samples(busy=8, *, ram_gib=1500, drives=32, mb_per_s=50):
    traffic = {"sent_bytes": busy * 10**9, "received_bytes": busy * 10**9}
    link = PcieLink(speed_gts=16, width=4, max_speed_gts=16, max_width=4)
    return (
        ranks(busy) if busy else replace(job(), jobs=()),
        gpus(busy),
        CpuLoad(
            cpus=CPUS,
            busy=tuple(float(n < 4 * busy) for n in CPUS),
            steal=(0.0,) * 256,
            irq=(0.0,) * 256,
            system=(0.0,) * 256,
        ),
        Clocks(cpus=CPUS, mhz=(3000,) * 256),
        Pressure(some={"cpu": 0.01, "io": 0.0, "memory": 0.0}),
        Memory(ram=Ram(total_bytes=2048 * GIB, available_bytes=ram_gib * GIB), events={}),
        disks(drives, mb_per_s),
        Pci(
            devices=tuple(
                PciDevice(address=f"0000:8{n:x}:00.0", role="nvme", name=f"nvme{n}", link=link) for n in range(drives)
            )
        ),
        Raid(),
        Rdma(
            ports=tuple(RdmaPort(name=f"mlx5_{n}", active=True, rate_gbps=400, events={}, **traffic) for n in range(16))
        ),
        Nics(nics=tuple(Nic(name=f"eth{n}", sent_bytes=0, received_bytes=0, pauses={}) for n in range(16))),
    )


def with_others(usual, *others):
    """A quota that holds up the ranks also leaves their GPUs idle for a part of the time."""
    by_kind = {type(one): one for one in usual} | {type(one): one for one in others}
    if any(rank.ledger.quota_s for one in by_kind[Jobs].jobs for rank in one.ranks):
        cards = (replace(gpu, utilisation=min(gpu.utilisation, gpu.sm_active)) for gpu in by_kind[Gpus].gpus)
        by_kind[Gpus] = replace(by_kind[Gpus], gpus=tuple(cards))
    return tuple(by_kind.values())


def node(*others, **load):
    """What `check --json` gives there. `others` take the place of the usual samples of their kinds."""
    engine = Player().play(6, *with_others(samples(**load), *others)).engine
    return msgspec.json.decode(msgspec.json.encode(AnswerBuilder().add(engine).answer(engine, SETTINGS, 5)))


def jittered(answer, chance):
    """As equal nodes differ. It shares with `answer` what it leaves alone."""
    signals = answer["signals"]
    own = copy.deepcopy({name: signals[name] for name in ("gpus", "jobs")}) | {"clocks": dict(signals["clocks"])}
    own["clocks"]["busy_mhz"] = round(own["clocks"]["busy_mhz"] * chance.gauss(1, 0.015))
    for gpu in own["gpus"]:
        gpu["sm_mhz"], gpu["temperature_c"] = round(gpu["sm_mhz"] * chance.gauss(1, 0.02)), round(chance.gauss(60, 4))
    slower = chance.lognormvariate(0, 0.2)
    own["disks"] = [
        disk | {"read": disk["read"] | {"mean_ms": disk["read"]["mean_ms"] * slower}} for disk in signals["disks"]
    ]
    for one in (one for of_job in own["jobs"] for one in of_job["ranks"]):
        one["sm_active"] = round(one["sm_active"] + chance.gauss(0, 0.015), 3)
        one["ledger"]["accelerator"] = round(one["ledger"]["accelerator"] + chance.gauss(0, 0.015), 3)
    memory = {"memory_gib": f"{2015 + chance.random():.1f}"}
    return answer | {"signals": signals | own, "configuration": answer["configuration"] | memory}


def save(folder, **answers):
    folder.mkdir(exist_ok=True)
    for name, answer in answers.items():
        (folder / f"{name}.json").write_text(json.dumps(answer | {"host": name}))
    return folder


def fleet_with_three_odd(folder, count, seed=1):
    """Returns the odd ones: a low CPU clock, a strict IOMMU, and slow drives."""
    chance, usual = random.Random(seed), node()
    names = [f"gpu{number:05}" for number in range(1, count + 1)]
    odd = chance.sample(names, 3)
    for name in names:
        answer = jittered(usual, chance)
        if name == odd[0]:
            answer["signals"]["clocks"]["busy_mhz"] = 2500
        elif name == odd[1]:
            answer["configuration"]["kernel_arguments"] = "iommu.strict=1"
        elif name == odd[2]:
            answer["signals"]["disks"][3]["read"]["mean_ms"] = 1.5
        save(folder, **{name: answer})
    return odd
