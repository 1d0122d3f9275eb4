"""md arrays over emulated NVMe drives."""

from pathlib import Path

from lab.scenario import Scenario
from lab.scenarios.common import NODE, reads

MDADM = "MDADM_NO_UDEV=1 mdadm"
MD = Path("/sys/block/md0/md")


def make_array(rig, level, serials):
    rig.serials, rig.members = serials, [rig.nvme(serial) for serial in serials]
    members = " ".join(map(str, rig.members))
    rig.run(f"modprobe raid{456 if level == 5 else level}")
    rig.run(f"{MDADM} --create /dev/md0 --run --assume-clean -e 1.2 -l {level} -n {len(serials)} {members}")
    rig.callback(rig.run, f"{MDADM} --stop /dev/md0 && {MDADM} --zero-superblock {members}")
    return Path("/dev/md0")


def reads_array(level, serials):
    return lambda rig: reads(rig, make_array(rig, level, serials))


MIRROR, PARITY = reads_array(1, "ab"), reads_array(5, "abc")


def lose_a_member(rig):
    rig.run(f"{MDADM} /dev/md0 --fail {rig.members[-1]}")
    return "md0"


def _eagerly(rig):
    """md slows down to its least speed beside other I/O, and operators raise that to be done sooner."""
    bps = rig.draw("drive_mb_s", 10, 30) * 10**6
    for serial in rig.serials:
        rig.cap_drive(serial, bps=bps)
    (MD / "sync_speed_min").write_text("200000")


def rebuild(rig):
    _eagerly(rig)
    member = rig.members[-1]
    rig.run(f"{MDADM} /dev/md0 --fail {member}; until {MDADM} /dev/md0 --remove {member}; do sleep 0.1; done")
    rig.run(f"{MDADM} --zero-superblock {member}; {MDADM} /dev/md0 --add {member}")
    return "md0", "rebuilding"


def eager_scrub(rig):
    _eagerly(rig)
    (MD / "sync_action").write_text("check")
    return "md0", "scrubbed"


def gentle_scrub(rig):
    (MD / "sync_speed_max").write_text(str(rig.draw("kib_s", 500, 2000)))
    (MD / "sync_action").write_text("check")


SCENARIOS = [
    Scenario("raid1-rebuild", NODE, MIRROR, rebuild, "raid-rebuild", "stall"),
    Scenario("raid5-rebuild", NODE, PARITY, rebuild, "raid-rebuild", "stall", early=True),
    Scenario("raid1-eager-scrub", NODE, MIRROR, eager_scrub, "raid-rebuild", "stall"),
    Scenario("raid1-degraded", NODE, MIRROR, lose_a_member, "raid-rebuild", "risk"),
    Scenario("raid1-harmless-scrub", NODE, MIRROR, gentle_scrub, like="raid-rebuild"),
]
