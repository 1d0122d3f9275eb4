"""The faults that a kernel log shows besides Xids, and their look-alikes."""

import pytest

from stallwatch.probes.files.reader import Block
from stallwatch.probes.files.system.kernel_messages import KernelMessages
from stallwatch.probes.files.system.kernel_signatures import MAX_SUBJECTS
from stallwatch.signatures.kernel.table import SIGNATURES
from support import kernel_lines as k
from support.files import ends, lspci, of_texts, raised, xid
from support.kernel_lines import BOOT, EXAMPLES, stamped
from support.wrappers import clock, prefixed

each_signature = pytest.mark.parametrize("signature", SIGNATURES, ids=lambda one: one.id)
OLD_OOM = [
    "python invoked oom-killer: gfp_mask=0xd0, order=0, oom_score_adj=0",
    "Task in /slurm/uid_70/job_912/step_0 killed as a result of limit of /slurm/uid_70/job_912",
    k.limit(16 << 20),
    "Memory cgroup out of memory: Kill process 5149 (bash) score 1000 or sacrifice child",
    "Killed process 5150 (python) total-vm:9100200kB, anon-rss:8100200kB, file-rss:0kB",
]
CORRECTED = "{}: PCIe Bus Error: severity=Corrected, type=Physical Layer, (Receiver ID)"


def matches(text):
    reader = KernelMessages("log")
    reader.feed(Block(text))
    return {one.signature: one for one in reader.sample().matches}


def journal(lines, start=0):
    return "".join(f"Dec 25 {clock(start + 30 * at)} gpu17 kernel: {line}\n" for at, line in enumerate(lines))


def test_no_example_is_left_over():
    assert sorted(EXAMPLES) == sorted(one.id for one in SIGNATURES)


@each_signature
def test_a_pasted_message_raises_its_case_alone(tmp_path, signature):
    end, lines = EXAMPLES[signature.id]
    result = of_texts(tmp_path, "\n".join(lines) + "\n")
    assert ends(result)[signature.case] == end
    assert raised(result) == ({signature.case} if end != "note" else set())
    assert "unknown" not in result.verdicts[0].summary and "file0:" in result.verdicts[0].evidence[0].source


@each_signature
def test_a_later_boot_ends_it(signature):
    lines = EXAMPLES[signature.id][1]
    current, old = (matches(stamped(some))[signature.id] for some in (lines, [*lines, BOOT]))
    assert not (current.over or current.since)
    assert (old.since if signature.ends_jobs else old.over) == "the node has restarted since"


QUIET = {
    "a server that came back": stamped([k.NFS_DOWN, k.NFS_BACK, k.LUSTRE_LOST, k.LUSTRE_BACK]),
    "the same, newest first": "".join(reversed(journal([k.NFS_DOWN, k.NFS_BACK]).splitlines(keepends=True))),
    "a kill of a service": stamped(["Out of memory: Killed process 77, UID 48, (httpd)."]),
    "one burst of timeouts": stamped([k.NVME_TIMEOUT] * 8, step=0.001),
    "timeouts days apart": stamped([k.NVME_TIMEOUT] * 8, step=90_000),
    "no drive": stamped([k.IO_ERROR.replace("nvme1n1", name) for name in ("loop3", "sr0", "fd0", "nbd0") * 2]),
    "a refused discard": stamped([k.IO_ERROR.replace("0x1:(WRITE)", "0x3:(DISCARD)")] * 3),
    "links at boot": stamped([k.LINK_DOWN, k.LINK_UP] * 3 + [k.LINK_DOWN], start=12, step=2),
    "an unused port": journal([f"mlx5_core {k.NIC}: firmware version: 28.39.1002", k.LINK_DOWN]),
    "a card's second port": journal([f"mlx5_core {k.NIC[:-1]}1: firmware version: 28.39.1002", k.LINK_DOWN]),
    "one flap": stamped([k.LINK_DOWN, k.LINK_UP]),
    "a slot's power": k.mlx5("Detected insufficient power on the PCIe slot (27W).") + "\n",
    "no cable": stamped([k.mlx5("Port module event: module 1, Cable unplugged")]),
    "a fault at boot": stamped([k.AMD_VI], start=4),
    "the built-in display": stamped([k.DMAR.replace("3b:00", "00:02")] * 12),
    "another card's DMA": stamped([f"ahci {k.GPU}: version 3.0", *[k.DMAR] * 12]),
    "one fault of an unknown device": stamped([k.DMAR]),
    "a Wi-Fi card": stamped([CORRECTED.format(f"iwlwifi {k.GPU}")] * 30),
    "its fatal error": stamped([k.FATAL, k.CANNOT_RECOVER.replace("nvidia", "iwlwifi"), k.RECOVERY_FAILED]),
    "a stray corrected error": stamped([CORRECTED.format(f"nvidia {k.GPU}"), *k.of_pcie("corrected")]),
    "an unknown slot": stamped([k.SLOT_DOWN]),
    "a count of none": stamped([k.amdgpu("0 uncorrectable hardware errors detected in gfx block")]),
    "the record of a crash": stamped(["BERT: Error records from previous boot:", *k.firmware("fatal")]),
    "a rebuilt array": stamped([*EXAMPLES["md-disk-failure"][1], "md: md0: recovery done."]),
}


@pytest.mark.parametrize("name", QUIET)
def test_a_look_alike_is_quiet(tmp_path, name):
    assert raised(of_texts(tmp_path, QUIET[name])) == set()


@pytest.mark.parametrize(
    ("case", "end", "lines"),
    [
        ("remote-storage", "risk", [k.NFS_DOWN, k.NFS_BACK, k.NFS_DOWN]),
        ("remote-storage", "risk", [k.NFS_DOWN, k.NFS_BACK.replace("7", "8")]),
        ("remote-storage", "risk", [k.NFS_DOWN, "NVRM: loading NVIDIA UNIX x86_64 Kernel Module  550.90.07"]),
        ("memory-pressure", "risk", ["oom-kill:constraint=CONSTRAINT_NONE,cpuset=/,task=python3,pid=7,uid=0"]),
        ("rdma-link", "risk", [k.mlx5("Fatal error 1 detected"), k.mlx5("health recovery succeeded")]),
        ("pcie-link", "risk", [k.FATAL, k.RECOVERY_FAILED]),
        ("pcie-link", "risk", [CORRECTED.format(f"snd_hda_intel {k.GPU[:-1]}1")] * 10 + [k.ON_GPU]),
        ("pcie-link", "note", [CORRECTED.format(f"pcieport {k.PORT}")] * 10),
        ("pcie-link", "drain", [k.FATAL, f"nvidia {k.GPU}: device has no AER-aware driver", k.RECOVERY_FAILED]),
        ("gpu-fault", "note", [k.amdgpu("GPU reset begin!"), k.amdgpu("GPU reset(1) succeeded!")]),
        ("iommu-fault", "risk", [k.DMAR] * 3),
        ("iommu-fault", "ruled out", [BOOT]),
        ("iommu-fault", "unchecked", [k.ON_GPU]),
        ("kernel-fault", "note", [*EXAMPLES["hung-task"][1], *EXAMPLES["hung-on-nfs"][1]]),
        ("kernel-fault", "note", [xid(79), k.HUNG]),
        ("storage-latency", "note", [k.NVME_RESET, *EXAMPLES["hung-on-disk"][1]]),
        ("machine-check", "risk", [*EXAMPLES["edac-uncorrected"][1], BOOT]),
        ("gpu-fault", "drain", ["nvidia-nvswitch0: SXid (PCI:0000:05:00.0): 23001, Severity 1 Engine instance 04"]),
    ],
)
def test_the_other_lines_decide(tmp_path, case, end, lines):
    assert ends(of_texts(tmp_path, stamped(lines)))[case] == end


def test_lspci_tells_the_device(tmp_path):
    of_gpu, of_another = (stamped([k.DMAR.replace("3b:00", bus)] * 3) for bus in ("10:00", "77:00"))
    assert of_texts(tmp_path, of_gpu, lspci()).verdicts[0].summary == "The IOMMU rejects the DMA of GPU 0000:10:00.0"
    assert not of_texts(tmp_path, of_another, lspci()).verdicts


def test_an_old_kernel_s_kill_names_the_child_its_job_and_its_limit(tmp_path):
    (verdict,) = of_texts(tmp_path, stamped(OLD_OOM)).verdicts
    assert verdict.summary == "The OOM killer ended python (PID 5150) of job 912 at its cgroup's memory limit of 16 GiB"
    assert matches(stamped(OLD_OOM))["oom-kill-at-limit"].values["pid"] == "5150"


def test_a_kill_does_not_take_the_limit_of_the_one_before():
    found = matches(stamped([*OLD_OOM, k.killed(scope="Out of memory")]))
    assert found["oom-kill"].values == {"pid": "5150", "victim": "secret-project", "of_job": ""}


def test_a_boot_in_another_file_ends_it(tmp_path):
    assert ends(of_texts(tmp_path, journal([k.NVME_RESET]), journal([BOOT], start=900)))["storage-health"] == "note"


def test_only_the_host_with_the_fault_is_named(tmp_path):
    text = prefixed("gpu17: ")(f"{k.NVME_RESET}\n{k.IO_ERROR}\n") + prefixed("gpu18: ")(f"{BOOT}\n{k.ON_GPU}\n")
    assert [(one.kind, one.hosts) for one in of_texts(tmp_path, text).verdicts] == [("risk", ("gpu17",))]


def test_the_first_and_the_latest_of_many_subjects_are_kept():
    reader = KernelMessages("log")
    reader.feed(Block(journal([k.killed().replace("5150", str(pid)) for pid in range(100)])))
    reading = reader.finish()
    assert [int(one.values["pid"]) for one in reading.samples[0].matches] == [0, *range(101 - MAX_SUBJECTS, 100)]
    assert list(reading.moments) == [one.source for one in reading.samples[0].matches]
