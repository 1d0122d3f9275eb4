"""The health of drives and volumes, and settings."""

from lab.agent import qmp
from lab.scenario import Scenario
from lab.scenarios.common import NODE, computes

KELVIN_50 = 49_850  # what the emulated drive always reads, in thousandths of a degree


def beside_drives(rig):
    rig.disk = rig.nvme()
    return computes(rig)


def threshold(low, high):
    def change(rig):
        (hwmon,) = rig.controller("a").glob("hwmon*")
        rig.set(hwmon / "temp1_max", KELVIN_50 + 1000 * rig.draw("margin_c", low, high))
        return rig.controller("a").name, "°C"

    return change


def critical_warning(rig):
    bit, words = [(1, "spare"), (4, "reliable"), (8, "read-only")][rig.draw("warning", 0, 2)]
    where = {"path": "/machine/peripheral/a", "property": "smart_critical_warning"}
    qmp("qom-set", value=bit, **where)
    rig.callback(qmp, "qom-set", value=0, **where)
    return rig.controller("a").name, words


def volume(low, high):
    def change(rig):
        folder = rig.file_system(rig.disk)
        free = int(rig.run(f"df --output=avail -B1 {folder}").split()[1])
        rig.run(f"fallocate -l {free * rig.draw('full_pct', low, high) // 100} {folder}/checkpoints")
        return str(folder)

    return change


def odd_settings(rig):
    queue = f"/sys/block/{rig.disk.name}/queue"
    rig.set(f"{queue}/scheduler", "mq-deadline", back="none")
    rig.set(f"{queue}/nr_requests", rig.draw("requests", 4, 64))
    rig.set("/sys/kernel/mm/transparent_hugepage/enabled", "never", back="always")
    return "mq-deadline", "holds only", "huge pages", str(rig.file_system(rig.disk, "strictatime"))


SCENARIOS = [
    Scenario("drive-too-hot", NODE, beside_drives, threshold(-15, -1), "storage-health", "risk"),
    Scenario("drive-warns", NODE, beside_drives, critical_warning, "storage-health", "risk"),
    Scenario("volume-nearly-full", NODE, beside_drives, volume(83, 98), "storage-health", "note", early=True),
    Scenario("drive-warm", NODE, beside_drives, threshold(2, 10), like="storage-health", early=True),
    Scenario("volume-half-full", NODE, beside_drives, volume(40, 75), like="storage-health", early=True),
    Scenario("odd-settings", NODE, beside_drives, odd_settings, "host-tuning", "note", early=True),
    Scenario("usual-settings", NODE, beside_drives, volume(1, 10), like="host-tuning", early=True),
]
