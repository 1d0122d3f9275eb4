"""An SMMUv3 and an Intel IOMMU under NVMe load. The fault is the mode that the guest boots in."""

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


def reads_hard(rig):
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
