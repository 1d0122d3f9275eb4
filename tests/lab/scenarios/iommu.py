"""An SMMUv3 and an Intel IOMMU under NVMe load. The fault is the mode that the guest boots in."""

import os
from dataclasses import replace

from lab.machine import Machine
from lab.scenario import Scenario

MODES = {"strict": "iommu.strict=1", "lazy": "iommu.strict=0", "passthrough": "iommu.passthrough=1"}
WAITERS = {"arm64": "arm_smmu_cmdq_issue_cmdlist", "amd64": "qi_submit_sync"}
NAMES = {"arm64": "smmu", "amd64": "intel"}


def machine(arch, mode, *, threaded=False):
    arguments = f"{MODES[mode]} nvme.use_threaded_interrupts={int(threaded)}" + " intel_iommu=on" * (arch == "amd64")
    return Machine(
        arch, kernel=-1 if threaded else 0, arguments=arguments, drives="a", drive_options="ioeventfd=on", iommu=True
    )


def keep_block_tracepoints_on(rig):
    """Keeps a guest's kernel from patching its hot I/O code whenever the block probe attaches or detaches.

    QEMU for x86 can crash on that (`EmulatorCrash`). A tracepoint that has two users is not patched for a third.
    """
    tracing = "/sys/kernel/tracing"
    rig.run(f"mountpoint -q {tracing} || mount -t tracefs none {tracing}")
    for user in (f"{tracing}/instances/first", f"{tracing}/instances/second"):
        rig.run(f"mkdir {user}; echo 0 > {user}/tracing_on")
        rig.callback(rig.run, f"rmdir {user}")
        for event in ("insert", "issue", "complete"):
            rig.run(f"echo 1 > {user}/events/block/block_rq_{event}/enable")


def reads_hard(rig):
    if os.uname().machine == "x86_64":
        keep_block_tracepoints_on(rig)
    return rig.job("read_deep", rig.nvme(), rig.draw("depth", 32, 64))


def reads_hard_through_a_slow_iommu(rig):
    rig.slow_the_iommu()
    return reads_hard(rig)


def reads_little(rig):
    return rig.job("train", rig.nvme(), rig.draw("step_s", 0.02, 0.1))


def _scenarios(arch):
    name, job, case = NAMES[arch], reads_hard_through_a_slow_iommu, "iommu-contention"
    for suffix, threaded in (("", False), ("-threaded", True)):
        strict, lazy = (machine(arch, mode, threaded=threaded) for mode in ("strict", "lazy"))
        yield Scenario(f"{name}-strict{suffix}", strict, job, verdict=case, words=(WAITERS[arch], "DMA unmap"))
        yield Scenario(f"{name}-lazy{suffix}", lazy, job, like=case, watch_s=15)
    yield Scenario(f"{name}-passthrough", machine(arch, "passthrough"), job, like=case, watch_s=15)
    yield Scenario(f"{name}-strict-light-load", machine(arch, "strict"), reads_little, like=case, watch_s=15)


SCENARIOS = [scenario for arch in NAMES for scenario in _scenarios(arch)]
SCENARIOS.append(replace(SCENARIOS[0], name="smmu-strict-at-full-speed", job=reads_hard))
