"""The kernel's signatures as the daemon sees them, on simulated records of /dev/kmsg."""

import pytest

from stallwatch.probes.files.reader import Block
from stallwatch.probes.files.system.kernel_messages import KernelMessages
from stallwatch.samples.devices import Pci, PciDevice
from stallwatch.signatures.kernel.table import SIGNATURES
from support.kernel_lines import AMD_VI, EXAMPLES, GPU, NVME_RESET
from support.samples import Player, outcome

START_S = 5000


def fed(lines, reader=None, start_s=START_S):
    reader = reader or KernelMessages("dmesg", numbered=False)
    reader.feed(Block("".join(f"3,{at},{(start_s + 11 * at) * 10**6},-;{line}\n" for at, line in enumerate(lines))))
    return reader


@pytest.mark.parametrize("signature", SIGNATURES, ids=lambda one: one.id)
def test_a_message_counts_for_its_time_and_names_no_process(signature):
    lines = EXAMPLES[signature.id][1]
    reader, end_s = fed(lines), START_S + 11 * len(lines)
    now, later = (reader.sample(end_s + age_s) for age_s in (0, signature.live_s))
    assert (signature.id in [one.signature for one in now.matches]) == bool(signature.live_s)
    assert signature.id not in [one.signature for one in later.matches]
    assert "secret" not in repr(now)


def test_a_verdict_closes_and_a_new_fault_is_counted_anew():
    reader = fed([NVME_RESET] * 3)
    player = Player().play(2, reader.sample(START_S + 60)).play(10, reader.sample(START_S + 4000))
    assert [(one.case, one.state) for _, one in player.events] == [
        ("storage-health", "open"),
        ("storage-health", "closed"),
    ]
    assert [one.count for one in fed([NVME_RESET], reader, 90_000).sample(90_001).matches] == [1]


def test_the_node_s_devices_decide_on_an_iommu_fault():
    log = fed([AMD_VI]).sample(START_S)
    assert outcome("iommu-fault", log, Pci(devices=(PciDevice(address=GPU, role="gpu"),))).kind == "risk"
    assert outcome("iommu-fault", log, Pci()) == "ruled out"


def test_the_start_skips_old_records_only():
    reader = KernelMessages("dmesg", numbered=False, uptime_s=90_000)
    times_us = (second * 10**6 for second in (100, 80_000, 89_000, 89_500))
    reader.feed(Block("".join(f"3,1,{time_us},-;{NVME_RESET}\n DEVICE=c243:1\n" for time_us in times_us)))
    assert reader.changes == reader.sample(90_000).matches[0].count == 2
