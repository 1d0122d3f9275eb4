"""NFS and Lustre counters: real files, and copied trees in which they rise (simulated)."""

import pytest

from stallwatch.probes.files.procfs.mountstats import parse_llite, parse_mountstats
from support.command import answer, evidence, only, shared, unchecked

LLITE = "sys/kernel/debug/lustre/llite/scratch-ffff8801/stats"


def test_real_files():
    # Of its ten mounts, three repeat an export at the same path, and share its counters.
    assert len(parse_mountstats(shared("corpus/mountstats/nfs-rdma.txt").read_text())) == 7
    mounts = parse_mountstats(shared("corpus/mountstats/nfs-with-errors-column.txt").read_text())
    assert len(mounts) == 4 and mounts["/mnt/nfsv4.2", "rhel8u0-node2-beta:/exports"].write_latency_us == 53_000
    lustre = parse_llite(shared("corpus/lustre/llite-stats.txt").read_text())
    assert (lustre.read_bytes, lustre.latency_us) == (1003, None)


def test_the_time_that_lustre_files_lay_closed_is_no_latency():
    idle = "opencount 900 samples [reqs] 1 9 4000 7\nopenclosetime 900 samples [usecs] 1 9 9000000000 7\n"
    for calls in ("open 900 samples [usecs] 1 9 4500 7\n", "open 900 samples [regs]\n"):
        assert parse_llite(calls + idle) == parse_llite(calls)


def nfs(reads, each_ms):
    row = f"{reads} {reads + reads // 100} 0 0 0 0 {reads * each_ms} {reads * each_ms}"
    head = "device filer:/sets mounted on /my\\040data with fstype nfs statvers=1.1"
    return {"proc/self/mountstats": f"{head}\n\tper-op statistics\n\t   READ: {row}\n"}


def lustre(reads, each_ms):
    return {LLITE: f"snapshot_time 1.5 secs.nsecs\nread {reads} samples [usecs] 1 9 {1000 * reads * each_ms} 7\n"}


def check(tmp_path, *snapshots):
    for number, files in enumerate(snapshots):
        for name, text in (files | {"proc/uptime": f"{100 + 10 * number}.00 0"}).items():
            (tmp_path / str(number) / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / str(number) / name).write_text(text)
    return answer("check", *(f"--root={tmp_path}/{number}" for number in range(len(snapshots))))


@pytest.mark.parametrize(("files", "subject"), [(nfs, "/my data"), (lustre, "scratch")])
def test_a_busy_slow_mount_is_a_risk_that_drains_nothing(tmp_path, files, subject):
    result = check(tmp_path, files(1000, 80), files(1200, 80))
    verdict = only(result, "remote-storage")
    assert (result["status"], verdict["subject"], verdict["owner"]) == (3, subject, "shared")
    assert evidence(verdict)["mean latency"] == 80


@pytest.mark.parametrize("files", [nfs, lustre])
@pytest.mark.parametrize("reads", [1000, 1003, 5])
def test_old_totals_an_idle_mount_and_a_remount_are_quiet(tmp_path, files, reads):
    assert "remote-storage" in check(tmp_path, files(1000, 80), files(reads, 80))["ruled_out"]


def test_one_snapshot_shows_no_rate(tmp_path):
    assert "one snapshot" in unchecked(check(tmp_path, nfs(1000, 80)))["remote-storage"]["reason"]
