"""Headroom and placement, on simulated nodes."""

import msgspec
import pytest

from stallwatch.analyzers.cluster.node_answers import NodeAnswers
from stallwatch.analyzers.cluster.placement import place
from stallwatch.config import CapacityConfig, Config
from stallwatch.samples import Pci, Raid, RaidArray
from stallwatch.schema.resources import parse_amounts
from stallwatch.schema.verdicts import Answer
from support.cluster import GIB, gpus, node, ranks, samples, save
from support.command import answer, stallwatch
from support.samples import Player

REBUILD = Raid(arrays=(RaidArray(name="md0", source="", level="raid1", action="recover", missing=1),))


def placed(need, futures=(), capacities=None, wanted=1, **nodes):
    roll = NodeAnswers({name: msgspec.convert(one, Answer) for name, one in nodes.items()})
    return place(roll, parse_amounts(need), wanted, list(map(parse_amounts, futures)), capacities or {})


def order(found):
    return [one.node for one in found.ranking]


def test_headroom_in_each_dimension():
    rooms = node(busy=2, drives=2)["headroom"]
    free = {"cpu": 248, "ram": 1500 * GIB, "gpus": 6, "sm": 6.8, "hbm": 520 * GIB, "io_cpu": 64}
    free |= {"net": 16 * (50e9 - 2e9), "storage": 2 * (6.8e9 - 1e8)}
    assert {name: room["free"] for name, room in rooms.items()} == pytest.approx(free)
    measured = node(Pci(), drives=1)["headroom"]
    assert "storage" not in measured, "a disk that is busy a tenth of the time has shown nothing"
    given = (
        Player(Config(capacity=CapacityConfig(storage="3GB/s")))
        .play(5, *samples(drives=1))
        .answer()
        .headroom["storage"]
    )
    assert (given.free, given.basis) == (2.9e9, "configured")


def test_a_rebuild_and_a_stall_lower_the_capacity():
    assert (
        node(REBUILD, drives=2)["headroom"]["storage"].items()
        >= {"capacity": 6.8e9, "lowered_by": ["raid-rebuild"]}.items()
    )
    cpu = node(ranks(waits=0.0, quota=0.2))["headroom"]["cpu"]
    assert (cpu["capacity"], cpu["lowered_by"]) == (256 - 32 * 0.25, ["cpu-quota"])
    nodes = {"a": node(REBUILD, busy=4, drives=2), "b": node(busy=4, drives=2)}
    assert order(placed("gpus=2", **nodes)) == ["b", "a"]
    (refusal,) = placed("gpus=2,storage=8GB/s", **nodes).refused
    assert (refusal.node, refusal.dimension) == ("a", "storage") and "raid-rebuild" in refusal.reason


def test_it_prefers_leftovers_that_future_jobs_can_use():
    nodes = {"tight": node(busy=4, drives=1), "roomy": node(busy=2, drives=4), "empty": node(busy=0, drives=4)}
    found = placed("gpus=1,storage=6GB/s", ["gpus=1,storage=2GB/s"], **nodes)
    assert order(found) == ["roomy", "empty", "tight"]
    assert found.ranking[2].stranded_gpus == 3 and "want of storage" in found.ranking[2].reason
    assert order(placed("gpus=1,storage=100MB/s", ["gpus=1,storage=100MB/s"], **nodes)) == ["tight", "roomy", "empty"]


@pytest.mark.parametrize(
    ("need", "dimension"),
    [
        *((f"{name}={amount}", name) for name, amount in (("cpu", 250), ("ram", "2T"), ("gpus", 7), ("sm", 7))),
        *((f"{name}={amount}", name) for name, amount in (("hbm", "600G"), ("net", "7Tb/s"), ("storage", "1TB/s"))),
        ("io-cpu=65", "io_cpu"),
        ("gpus=1,hbm=100GiB", "hbm"),
    ],
)
def test_each_refusal_names_its_dimension(need, dimension):
    found = placed(need, one=node(busy=2))
    assert (found.nodelist, [one.dimension for one in found.refused]) == (None, [dimension])


def test_sums_unknowns_and_faults_are_not_taken_for_room():
    assert "no single GPU" in placed("hbm=30GiB", full=node()).refused[0].reason
    assert order(placed("hbm=10GiB,sm=0.3", full=node())) == ["full"]
    blind = node(Pci(), REBUILD, drives=1)
    assert "--capacity" in placed("storage=1GB/s", blind=blind).refused[0].reason
    assert placed("storage=1GB/s", capacities={"storage": 4e9}, blind=blind).ranking[0].left["storage"] == 0.9e9
    assert "drain" in placed("cpu=1", bad=node(gpus(gpu0={"lost": "GPU is lost"}))).refused[0].reason


@pytest.mark.parametrize(
    ("text", "amounts"),
    [
        ("ram=64GiB, mem=1", "twice"),
        ("ram=64", "needs a unit"),
        ("ram=256000", "needs a unit"),
        ("storage=2gb/s", "bits"),
        ("rom=1G", "did you mean ram"),
        ("cpu=-1", "no number"),
        ("gpus=0.5", "whole cards"),
        ("ram=64G,hbm=1GB,sm=50%", {"ram": 64 * GIB, "hbm": 1e9, "sm": 0.5}),
        ("network=200Gb/s,storage=2GB/s", {"net": 25e9, "storage": 2e9}),
    ],
)
def test_amounts(text, amounts):
    if isinstance(amounts, dict):
        assert parse_amounts(text) == amounts
    else:
        with pytest.raises(ValueError, match=amounts):
            parse_amounts(text)


def test_the_command(tmp_path):
    folder = save(tmp_path / "nodes", **{f"gpu0{n}.example": node(busy=0) for n in (1, 2)}, gpu03=node())
    (folder / "gpu04.json").write_text("{")
    like = save(tmp_path / "job", old=node(busy=4)) / "old.json"
    found = answer("place", folder, "--like", like, "--need", "ram=1G", "-N", 2)
    assert found["nodelist"] == "gpu[01-02]" and found["need"].items() >= {"gpus": 4, "cpu": 16, "ram": GIB}.items()
    text = stallwatch("place", folder, "--need", "gpus=8").stdout
    assert (
        text.endswith("sbatch --nodes=1 --nodelist=gpu01\n")
        and "gpu03: gpus: needs 8, has 0" in text
        and "gpu04" in text
    )
    save(folder / "yesterday", **{"gpu01.example": node(busy=0)})
    done = stallwatch("place", folder, "--need", "gpus=8", "-N", 3, "--list")
    assert (done.returncode, done.stdout) == (3, "") and "2 of 3 nodes" in done.stderr and " d old" in done.stderr
