"""`storage-health`, `host-tuning` and `rdma-link` on simulated trees."""

import pytest

from support.command import only, unchecked
from support.trees import check

HWMON = "sys/class/nvme/nvme0/hwmon3"


def drive(celsius, limit=69_850, alarm=0):
    return {f"{HWMON}/temp1_input": celsius * 1000, f"{HWMON}/temp1_max": limit, f"{HWMON}/temp1_alarm": alarm}


@pytest.mark.parametrize(("part", "phrase"), [(drive(74), "74 °C, past"), (drive(50, alarm=1), "temperature alarm")])
def test_a_hot_drive(tmp_path, part, phrase):
    verdict = only(check(tmp_path, part, snapshots=1), "storage-health")
    assert (verdict["kind"], verdict["subject"]) == ("risk", "nvme0") and phrase in verdict["summary"]


@pytest.mark.parametrize("part", [drive(68), drive(40, limit=-273_150), drive(40, limit=65_261_850)])
def test_a_cool_drive_with_no_smart_log_is_unchecked(tmp_path, part):
    assert "wear and errors of nvme0" in unchecked(check(tmp_path, part, snapshots=1))["storage-health"]["reason"]


def queue(scheduler="[none] mq-deadline", requests=1023, tags=1023):
    files = {"queue/scheduler": scheduler, "queue/nr_requests": requests, "mq/0/nr_tags": tags}
    return {f"sys/block/nvme0n1/{name}": value for name, value in files.items()}


def nic(name, speed, mtu):
    files = {"speed": speed, "mtu": mtu, "operstate": "up", "device/vendor": "0x15b3"}
    return {f"sys/class/net/{name}/{file}": value for file, value in files.items()}


BUFFERS = {"proc/sys/net/core/rmem_max": 212992}
NEVER = {"sys/kernel/mm/transparent_hugepage/enabled": "always madvise [never]"}


@pytest.mark.parametrize(
    ("part", "subject"),
    [
        (queue("none [bfq]"), "NVMe scheduler"),
        (queue(requests=32), "NVMe queue depth"),
        (nic("eth0", 100_000, 9000) | BUFFERS, "socket buffers"),
        (nic("eth0", 100_000, 9000) | nic("eth1", 100_000, 1500) | nic("eth2", 100_000, 9000), "MTU of eth1"),
        (NEVER, "huge pages"),
        ({"proc/mounts": "/dev/md0 /data\\040set xfs rw,attr2 0 0"}, "atime"),
    ],
)
def test_a_setting_gives_a_note_and_status_0(tmp_path, part, subject):
    result = check(tmp_path, part, snapshots=1)
    verdict = only(result, "host-tuning")
    assert (result["status"], verdict["kind"], verdict["subject"]) == (0, "note", subject)


def test_sound_settings_are_quiet(tmp_path):
    parts = queue(requests=31, tags=31), nic("eth0", 1000, 1500), nic("eth1", 10_000, 9000), BUFFERS, NEVER
    mounts = {"proc/mounts": "/dev/md0 /data xfs rw,relatime 0 0\nproc /proc proc rw 0 0"}
    assert "host-tuning" in check(tmp_path, *parts, mounts, {"proc/sys/vm/nr_hugepages": 512}, snapshots=1)["ruled_out"]


def port(number, rate=400, words=10**10, start=3, card="MT_1", **rises):
    folder = f"sys/class/infiniband/mlx5_{number}"

    def files(step):
        counters = dict.fromkeys(("link_downed", "symbol_error", "link_error_recovery"), 0) | rises
        return {
            f"{folder}/board_id": card,
            f"{folder}/ports/1/state": "4: ACTIVE",
            f"{folder}/ports/1/rate": f"{rate} Gb/sec (4X NDR)",
            f"{folder}/ports/1/counters/port_xmit_data": words * (step + 1),
            **{f"{folder}/ports/1/counters/{name}": start + step * rise for name, rise in counters.items()},
        }

    return files


@pytest.mark.parametrize(
    ("ports", "phrase", "status"),
    [
        ([port(0, link_downed=3), port(1)], "went down 3 times", 4),
        ([port(0, link_downed=1), port(1)], "went down 1 time", 3),
        ([port(0, symbol_error=400), port(1)], "link errors (symbol_error)", 4),
        ([port(0, rate=100), port(1), port(2)], "runs at 100 Gb/s, and its siblings at 400", 3),
    ],
)
def test_a_faulty_link(tmp_path, ports, phrase, status):
    result = check(tmp_path, *ports)
    verdict = only(result, "rdma-link")
    assert (result["status"], verdict["subject"]) == (status, "mlx5_0:1") and phrase in verdict["summary"]


def test_when_every_port_drops_the_node_is_not_drained(tmp_path):
    result = check(tmp_path, *(port(number, link_downed=2) for number in range(4)))
    assert (result["status"], [verdict["owner"] for verdict in result["verdicts"]]) == (3, ["shared"] * 4)


@pytest.mark.parametrize(
    "odd",
    [
        pytest.param(port(0, start=200), id="old totals"),
        pytest.param(port(0, start=200, link_downed=-200), id="reset"),
        pytest.param(port(0, start=200, link_downed=55), id="saturated"),
        pytest.param(port(0, symbol_error=2), id="a stray error"),
        pytest.param(port(0, rate=40, words=10, link_downed=9), id="unused"),
        pytest.param(port(0, rate=200, card="MT_2"), id="another card"),
    ],
)
def test_look_alikes_of_a_faulty_link(tmp_path, odd):
    assert "rdma-link" in check(tmp_path, odd, port(1), port(2))["ruled_out"]
