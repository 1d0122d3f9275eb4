"""`fleet` and `report` on simulated nodes."""

import json
import random

import pytest
from ClusterShell.NodeSet import NodeSet
from hypothesis import given, settings
from hypothesis import strategies as st

from stallwatch.analyzers.cluster.fleet import survey
from stallwatch.cli.nodes.options import RemoteOptions
from stallwatch.samples import Missing, Rdma, RdmaPort
from stallwatch.schema.fleets import fold
from stallwatch.util.times import Range
from support.cluster import fleet_with_three_odd, gpus, jittered, node, ranks, save
from support.command import answer, assert_one_line, stallwatch
from support.history import CALM, THROTTLED, Recorder

USUAL = node()


def surveyed(folder, job=None, count=12, usual=USUAL, **odd):
    chance = random.Random(1)
    save(folder, **{f"gpu{number:02}": jittered(usual, chance) for number in range(count)} | odd)
    return survey(RemoteOptions().collect_answers([str(folder)], Range())[0], job)


def ports(rate_gbps=400, gb_per_s=8):
    moved = {"sent_bytes": gb_per_s * 10**9, "received_bytes": gb_per_s * 10**9}
    return Rdma(
        ports=tuple(RdmaPort(name=f"mlx5_{n}", active=True, rate_gbps=rate_gbps, events={}, **moved) for n in range(16))
    )


@settings(derandomize=True)
@given(st.sets(st.from_regex(r"(gpu|r1n)[019]{1,3}(|-ib|\.example)", fullmatch=True), min_size=1))
def test_a_folded_set_names_the_same_nodes(names):
    assert set(NodeSet(fold(names))) == names == set(NodeSet(fold(names, suffixes=False)))


def test_three_planted_nodes_are_found_among_300_and_no_others(tmp_path):
    planted = fleet_with_three_odd(tmp_path, 300)
    found = answer("fleet", tmp_path)
    assert {name for one in found["odd"] for name in one["nodes"]} == set(planted)
    assert (found["status"], found["groups"], len(found["healthy"]["nodes"])) == (0, [], 297)


def test_equal_findings_are_one_group_and_a_drain_comes_first(tmp_path):
    slow = {f"gpu0{n}": node(ranks(waits=0.0, quota=n / 10)) for n in (2, 3, 4)}
    found = surveyed(tmp_path, **slow, gpu09=node(gpus(gpu0={"lost": "GPU is lost"})))
    assert [(g.case, g.nodeset, g.least_share) for g in found.groups] == [
        ("gpu-fault", "gpu09", None),
        ("cpu-quota", "gpu[02-04]", 0.2),
    ]
    assert (found.exit_status(), found.groups[1].worst, found.healthy.nodeset) == (4, "gpu04", "gpu[00-01,05-08,10-11]")


def test_other_hardware_and_idle_nodes_are_not_odd_but_a_node_without_its_ports_is(tmp_path):
    other = USUAL | {"configuration": USUAL["configuration"] | {"model": "Y4", "bios": "9"}}
    more = {f"old{n}": other for n in range(3)} | {f"idle{n}": node(busy=0) for n in range(20)}
    found = surveyed(tmp_path, **more, gpu03=node(Missing(kind="Rdma", reason="no RDMA ports", absent=True)))
    assert [(one.nodeset, one.name, one.value) for one in found.odd] == [("gpu03", "rdma_ports", "none")]


def test_a_schema_of_another_type_is_not_called_another_version(tmp_path):
    found = surveyed(tmp_path, count=3, quoted=USUAL | {"schema": "1"}, newer=USUAL | {"schema": 2})
    reasons = {one.nodeset: one.reason for one in found.unanswered}
    assert 'schema is "1", where the integer 1' in reasons["quoted"] and "has schema 2, and" in reasons["newer"]


def test_a_bad_answer_is_reported_and_never_counted_healthy(tmp_path):
    text = json.dumps(USUAL | {"host": "saved"}, indent=2)
    for name, data in {
        "cut.json": text[:5000].encode(),
        "empty.json": b"",
        "noise.json": bytes(range(256)),
        "deep.json": b'{"schema": 1, "ruled_out": [], "x": ' + b"[" * 100000 + b"}",
        "torn.rec": b"SQLite format 3\0" + bytes(200),
        "saved.json": ("$ stallwatch check --json\r\n" + text.replace("\n", "\r\n")).encode("utf-16"),
        "saved.txt": b"a summary beside its answer",
        "labelled": "".join(f"labelled: {line}\n" for line in text.replace("saved", "labelled").splitlines()).encode(),
    }.items():
        (tmp_path / name).write_bytes(data)
    stall = node(ranks(waits=0.0, quota=0.3))["verdicts"][0]
    odd = {
        "late": USUAL | {"time": "2026-01-01T00:00:00Z"},
        "newer": USUAL | {"schema": 2},
        "blind": USUAL | {"ruled_out": []},
        "future": USUAL | {"time": "2099-01-01T00:00:00Z"},
        "dim": USUAL | {"ruled_out": ["cpu-quota"], "signals": {}},
        "driverless": USUAL
        | {"ruled_out": USUAL["ruled_out"][:8], "unchecked": [{"case": "gpu-fault", "reason": "x"}]},
        "signals": USUAL | {"signals": "garbage"},
        "typed": USUAL | {"verdicts": 7},
        "dated": USUAL | {"verdicts": [stall | {"since": "then"}]},
    }
    found = surveyed(tmp_path, count=9, **odd)
    assert {name for one in found.unanswered for name in one.nodes} == {
        "cut",
        "empty",
        "noise",
        "deep",
        "torn",
        *odd,
    }
    assert found.healthy.nodeset == "gpu[00-08],labelled,saved"


def test_exit_statuses(tmp_path):
    assert_one_line(stallwatch("fleet", tmp_path), 1, "no files")
    assert_one_line(stallwatch("fleet", "-w", "gpu[1-"), 2, "no node set")
    save(tmp_path, gpu1=USUAL)
    assert_one_line(stallwatch("fleet", tmp_path, "--job", 5), 1, "no node has job 5", "slurm:8812")
    done = stallwatch("fleet", tmp_path, tmp_path / "gpu2.json")
    assert done.returncode == 5 and "gpu2: no such file" in done.stdout


@pytest.mark.parametrize("count", [2, 4, 40])
@pytest.mark.parametrize(
    ("usual", "odd", "words", "share"),
    [
        ([], [ranks(waits=0.2)], "its host is late", 0.4),
        ([ranks(kind="network")], [ranks(waits=0.1, kind="network")], "its host is late", 0.4),
        (
            [],
            [gpus(gpu0={"sm_active": 0.9, "sm_mhz": 1300})],
            "computes while theirs wait, and a GPU of it runs at",
            0.3,
        ),
        ([], [gpus(sm_mhz=1500)], "lower clock", None),
        ([], [ports(rate_gbps=70)], "a link of it is full", None),
    ],
)
def test_the_straggler_is_the_node_that_the_others_wait_for(tmp_path, count, usual, odd, words, share):
    found = surveyed(tmp_path, "8812", count, node(*usual), gpu01=node(*odd))
    verdict = found.job.straggler
    assert (verdict.subject, found.exit_status(), verdict.drain) == ("gpu01", 3, False) and words in verdict.summary
    assert (verdict.lost and verdict.lost.share) == (share and pytest.approx(share, abs=0.07))


@pytest.mark.parametrize(
    ("usual", "odd"),
    [
        ([], []),
        ([ranks(waits=0.05)], [ranks(waits=0.05)]),
        ([ranks(waits=0.9)], [ranks(waits=0.75)]),
        ([], [ranks(waits=0.9)]),
    ],
    ids=["equal", "equally slow", "more host work that the GPU hides", "one that waits more"],
)
def test_no_straggler(tmp_path, usual, odd):
    found = surveyed(tmp_path, "8812", 8, node(*usual), gpu01=node(*odd))
    assert (found.job.straggler, found.job.settled) == (None, True)


def test_another_role_is_no_straggler_and_a_silent_node_leaves_it_open(tmp_path):
    server = node(ranks(waits=0.0))
    server["signals"]["jobs"][0]["name"] = "data-server"
    (tmp_path / "gpu99.json").write_text("")
    found = surveyed(tmp_path, "8812", gpu01=server)
    assert (found.job.straggler, found.job.settled, found.exit_status()) == (None, False, 5)


def test_what_leaves_a_job_unsettled(tmp_path):
    unknown = USUAL | {"signals": USUAL["signals"] | {"jobs": None}}
    assert not surveyed(tmp_path / "a", "8812", gpu01=unknown).job.settled
    late = node(ranks(waits=0.1))
    half = surveyed(tmp_path / "b", "8812", 4, gpu01=late, gpu02=late).job
    assert not half.settled and "gpu[01-02]" in half.summary


def test_several_nodes_with_one_defect_are_not_other_hardware(tmp_path):
    mixed = USUAL | {"configuration": USUAL["configuration"] | {"gpus": "A100 (1), H100 (7)"}}
    older = USUAL | {"configuration": {"bios": "0.9"}}
    found = surveyed(tmp_path, **{f"a{n}": mixed for n in range(3)}, **{f"b{n}": older for n in range(3)})
    assert [(one.nodeset, one.name) for one in found.odd] == [("a[0-2]", "gpus"), ("b[0-2]", "bios")]


def test_a_report_on_several_recordings(tmp_path):
    (folder := tmp_path / "nodes").mkdir()
    for name, jobs in (("gpu1", CALM), ("gpu2", CALM), ("</script><b>", THROTTLED)):
        with Recorder(folder / f"{len(name)}{name[3]}.rec", host=name) as recorder:
            recorder.play(10, jobs)
    text, page = (stallwatch("report", folder, "--format", form).stdout for form in ("markdown", "html"))
    assert "3 nodes: 2 healthy, 1 with a stall or risk" in text and "gpu\\[1-2\\] (2)" in text
    assert (
        "cpu-quota on &lt;/script&gt;&lt;b&gt;" in page
        and 'id="timeline"' in page
        and "</script><b>" not in page + text
    )
