"""`raid-rebuild` and `storage-latency` on simulated trees."""

import pytest

from support.command import alarms, evidence, only, unchecked
from support.trees import check

RECOVERY = """\
Personalities : [raid1]
md0 : active raid1 nvme1n1p1[2] nvme0n1p1[0]
      1000000 blocks super 1.2 [2/1] [U_]
      [==>..................]  recovery = 12.5% (125000/1000000) finish=30.0min speed=81920K/sec

unused devices: <none>"""


def array(action="idle", degraded=0, completed="none", state="clean", **members):
    files = {"level": "raid1", "sync_action": action, "degraded": degraded, "sync_completed": completed}
    files |= {"array_state": state, "sync_speed": 1000, **{f"dev-{name}/state": v for name, v in members.items()}}
    return {f"sys/block/md0/md/{name}": value for name, value in files.items()}


@pytest.mark.parametrize(
    ("part", "phrase"),
    [
        (array("recover", 1, "600000 / 1800000", sdb1="spare"), "is rebuilding (33% done, 10 min left)"),
        (array("resync", 0, "1 / 9"), "is resyncing"),
        (array("reshape"), "is reshaping"),
        (array("idle", 1, sdb1="faulty"), "is degraded"),
        (array("recover", 1, "delayed"), "is degraded"),
        ({"proc/mdstat": RECOVERY}, "is rebuilding (12% done, 30 min left)"),
        ({"proc/mdstat": RECOVERY.replace("\n", "\r\n").encode("utf-16")}, "is rebuilding (12% done, 30 min left)"),
    ],
)
def test_raid_is_raised_from_one_snapshot(tmp_path, part, phrase):
    verdict = only(check(tmp_path, part, snapshots=1), "raid-rebuild")
    assert (verdict["kind"], verdict["subject"]) == ("risk", "md0") and phrase in verdict["summary"]


@pytest.mark.parametrize(
    "part",
    [
        array(sdc="spare"),
        array("check", 0, "5 / 9"),
        array("resync", 0, "delayed"),
        array("resync", state="read-auto"),
        array("resync") | {"sys/block/md0/md/sync_speed": "none"},
    ],
)
def test_spares_scrubs_and_postponed_resyncs_are_ruled_out(tmp_path, part):
    assert "raid-rebuild" in check(tmp_path, part)["ruled_out"]


@pytest.mark.parametrize("text", ["", "cat: /proc/mdstat: Permission denied"])
def test_a_garbled_mdstat_is_not_healthy(tmp_path, text):
    assert "mdstat" in unchecked(check(tmp_path, {"proc/mdstat": text}))["raid-rebuild"]["reason"]


def test_exit_status_4_is_for_the_cases_on_the_drain_list(tmp_path):
    config = tmp_path / "config.toml"
    config.write_text('[tracker]\ndrain_cases = ["raid-rebuild"]')
    assert check(tmp_path / "a", {"proc/mdstat": RECOVERY})["status"] == 3
    assert check(tmp_path / "b", {"proc/mdstat": RECOVERY}, arguments=["--config", config])["status"] == 4


def disks(**loads):
    """Each load is (requests in ten seconds, KiB each, ms each), with `write` after it for writes."""

    def files(step):
        rows = []
        for name, (requests, kib, ms, *write) in loads.items():
            moving = (
                f"{10**6 + step * requests} 0 {10**8 + step * requests * kib * 2} {10**7 + round(step * requests * ms)}"
            )
            sides = f"9 0 9 9 {moving}" if write else f"{moving} 9 0 9 9"
            rows.append(f"259 0 {name} {sides} 0 {min(10_000, round(requests * ms)) * step} 0")
        return {"proc/diskstats": "\n".join(rows)}

    return files


@pytest.mark.parametrize(
    ("part", "against"),
    [
        (disks(nvme0n1=(500, 4, 20), nvme0n1p1=(500, 4, 20), md0=(500, 4, 20)), "an NVMe drive"),
        (disks(nvme0n1=(6000, 4, 1.5), nvme1n1=(6000, 4, 0.1), nvme2n1=(6000, 4, 0.12)), "its siblings"),
        (disks(nvme0n1=(8, 4, 1250)), "an NVMe drive"),
        (disks(nvme0c0n1=(500, 4, 20), nvme0n1=(0, 0, 0)), "an NVMe drive"),
    ],
)
def test_a_slow_device_is_a_risk(tmp_path, part, against):
    result = check(tmp_path, part)
    assert alarms(result) == [("storage-latency", "nvme0n1")]
    assert f"expected from {against}" in evidence(result["verdicts"][0])


@pytest.mark.parametrize(
    "parts",
    [
        pytest.param([disks(nvme0n1=(90_000, 4, 0.1))], id="fast"),
        pytest.param([disks(nvme0n1=(50_000, 1024, 25), nvme1n1=(900, 4, 0.1))], id="well used beside an idle sibling"),
        pytest.param([disks(nvme0n1=(20_000, 512, 60, "write"))], id="checkpoint"),
        pytest.param([disks(nvme0n1=(2, 4, 90))], id="two slow requests"),
        pytest.param([disks(sda=(900, 4, 11)), {"sys/block/sda/queue/rotational": 1}], id="a hard disk"),
        pytest.param(
            [disks(nvme0n1=(3000, 4, 3)), {"sys/block/nvme0n1/device/model": "Amazon Elastic Block Store"}],
            id="a cloud volume",
        ),
    ],
)
def test_healthy_devices_are_ruled_out(tmp_path, parts):
    assert "storage-latency" in check(tmp_path, *parts)["ruled_out"]


def test_ten_seconds_of_slow_writes_are_no_verdict_yet(tmp_path):
    result = check(tmp_path, disks(nvme0n1=(3000, 512, 200, "write")))
    assert result["status"] == 0 and "checkpoint" in unchecked(result)["storage-latency"]["reason"]


def test_a_disk_that_completes_nothing_is_not_ruled_out(tmp_path):
    result = check(tmp_path, lambda step: {"proc/diskstats": f"259 0 nvme0n1 9 0 9 9 9 0 9 9 32 {10_000 * step} 0"})
    assert "completes no read" in unchecked(result)["storage-latency"]["reason"]


def test_a_slow_member_under_a_rebuild_is_one_verdict(tmp_path):
    result = check(tmp_path, {"proc/mdstat": RECOVERY}, disks(nvme0n1=(500, 4, 20)))
    assert alarms(result) == [("raid-rebuild", "md0")]
    assert "storage-latency" not in result["ruled_out"]
