"""Files from other people's machines, read in place from ../shared. The expectations are model-labelled."""

import pytest

from support.command import alarms, answer, evidence, shared
from support.trees import unpack


@pytest.mark.parametrize(
    ("name", "arrays"),
    [
        ("procfs-fixtures", ["md5", "md6", "md8"]),
        ("h100-infiniband", []),
        ("xeon-2socket-mlx4", []),
        ("gpu-memory-numa-nodes", []),
        ("cgroup2-host", []),
    ],
)
@pytest.mark.parametrize("snapshots", [1, 2])
def test_trees(tmp_path, name, arrays, snapshots):
    result = answer("check", *["--root", unpack(name, tmp_path)] * snapshots)
    assert alarms(result) == [("raid-rebuild", array) for array in arrays]
    assert not [entry for entry in result["unchecked"] if "failed" in entry["reason"]]


def test_the_xeons_clocks_and_nodes_are_read(tmp_path):
    signals = answer("check", "--root", unpack("xeon-2socket-mlx4", tmp_path))["signals"]
    assert (len(signals["clocks"]["cpus"]), signals["clocks"]["max_mhz"], len(signals["numa"])) == (40, 3100, 2)


def with_mdstat(folder, name):
    (folder / "proc").mkdir()
    (folder / "proc/mdstat").write_bytes(shared(name).read_bytes())
    return answer("check", "--root", folder)


@pytest.mark.parametrize(
    ("name", "arrays"),
    [
        ("corpus/mdstat/many-states.txt", ["md42", "md6", "md7", "md8"]),
        ("corpus/mdstat/scrub.txt", []),
        ("corpus/mdstat/healthy.txt", []),
        ("reports/mdstat-a.txt", ["md3"]),
        ("reports/mdstat-b.txt", []),
    ],
)
def test_mdstat(tmp_path, name, arrays):
    result = with_mdstat(tmp_path, name)
    assert alarms(result) == [("raid-rebuild", array) for array in arrays]
    assert arrays or "raid-rebuild" in result["ruled_out"]


def test_a_recovery_gives_its_figures(tmp_path):
    (verdict,) = with_mdstat(tmp_path, "corpus/mdstat/raid1-recovery.txt")["verdicts"]
    assert evidence(verdict) == {
        "state": "recover",
        "members missing": 2,
        "done": 1.3,
        "speed": 137.0,
        "time left": 343.3,
    }
