"""`analyze` on SMART logs, RDMA ports and counters, nccl-tests' checks, and output that it only names."""

import json

import pytest

from stallwatch.probes.files.unjudged import OTHER_OUTPUTS
from support import job_files
from support import tool_output as out
from support.files import analyzed, ends, of_texts, raised
from support.tool_output import DOWN, ETHERNET, FAULTS, NEVER_CABLED, OTHERS, eight, perfquery, ports
from support.wrappers import FINISHES, PREFIXES, prefixed


def no_id(value):
    return value if isinstance(value, str) and len(value) < 30 else ""


@pytest.mark.parametrize(
    ("text", "end", "words"),
    [
        (out.smartctl_nvme(), "ruled out", ""),
        (out.smartctl_nvme(celsius=82), "risk", "nvme1 is at 82 °C"),
        (out.smartctl_nvme(warning=8), "risk", "nvme1 has turned read-only"),
        (out.smartctl_nvme(used=93), "note", "93%"),
        *((out.smartctl_nvme(errors=f"1{mark}207"), "risk", "1207 media errors") for mark in ",. \u202f\u2019"),
        (out.smartctl_nvme() + out.smartctl_nvme(warning=1, device="nvme2"), "risk", "nvme2 has run low"),
        (
            f"{out.SMARTCTL}SMART overall-health self-assessment test result: FAILED!\n"
            "- media has been placed in read only mode\n",
            "risk",
            "read-only",
        ),
        (f"{out.SMARTCTL}SMART overall-health self-assessment test result: PASSED\n", "unchecked", ""),
        (out.smart_log(), "ruled out", ""),
        (out.smart_log().split("\n", 1)[1], "ruled out", ""),
        (out.smart_log("0x2", "84°C (357 Kelvin)"), "risk", "nvme3 raises its temperature alarm"),
        (out.smartctl_ata(), "ruled out", ""),
        (out.smartctl_ata(reallocated=8, pending=1), "note", "8 reallocated sectors"),
        (out.smartctl_ata(pending=16), "risk", "sda is failing: it has 16 pending sectors"),
        (out.smartctl_ata("FAILED!", failed="FAILING_NOW"), "risk", "Reallocated_Sector_Ct is under its threshold"),
        (
            out.smartctl_ata() + "# 1  Extended offline    Completed: read failure  90%  100  7\n",
            "risk",
            "read failure",
        ),
        (out.smartctl_scsi(), "ruled out", ""),
        (out.smartctl_scsi(uncorrected=3), "risk", "3 uncorrectable"),
        (out.smartctl_scsi("FAILURE PREDICTION THRESHOLD EXCEEDED [asc=5d, ascq=0]"), "risk", "failure prediction"),
    ],
    ids=no_id,
)
def test_a_smart_log(tmp_path, text, end, words):
    result = of_texts(tmp_path, text)
    assert ends(result)["storage-health"] == end and words in "".join(one.summary for one in result.verdicts)


@pytest.mark.parametrize("text", ["41 C", "41 °C (314 K)", "106 °F (314 K)", "314 Kelvin"])
def test_a_temperature_in_any_unit(tmp_path, text):
    assert of_texts(tmp_path, out.smart_log(temperature=text)).inputs[0].facts["temperature_c"] == 41


def test_a_sosreport_names_the_drive_in_the_file_name(tmp_path):
    (path := tmp_path / "smartctl_-a_.dev.sdq").write_text(out.smartctl_scsi(uncorrected=3))
    assert analyzed(path).verdicts[0].subject == "sdq"


@pytest.mark.parametrize("tool", out.PORT_LAYOUTS)
@pytest.mark.parametrize(
    ("changes", "end", "words"),
    [
        (eight(g5=DOWN), "drain", "mlx5_5:1 was in use, and is down"),
        (eight(g5=NEVER_CABLED), "unchecked", ""),
        (eight(g5={"rate": 100}), "risk", "mlx5_5:1 runs at 100 Gb/s"),
        (eight(g5={"state": "Initializing", "lid": 65535, "sm": 0}), "risk", "waits for the subnet manager"),
    ],
)
def test_ports_in_each_layout(tmp_path, tool, changes, end, words):
    result = of_texts(tmp_path, ports(changes, tool))
    assert ends(result)["rdma-link"] == end and words in "".join(one.summary for one in result.verdicts)


@pytest.mark.parametrize(
    ("text", "end"),
    [
        (ports(eight(DOWN)), "risk"),
        (ports(eight(g5=DOWN | {"physical": "Disabled"})), "risk"),
        (ports(eight(g5=DOWN | {"physical": "LinkUp"})), "unchecked"),
        (ports(eight(g5={"rate": 200, "sm": 9})), "unchecked"),
        (ports(eight(g4={"rate": 200}, g5={"rate": 200})), "note"),
        (ports(eight(ETHERNET, g5=DOWN)), "unchecked"),
        (ports(eight(ETHERNET, g5={"rate": 100})), "risk"),
        (ports([*eight(ETHERNET), ETHERNET | {"rate": 100}]), "unchecked"),
        (ports(eight(ETHERNET)) + ports(eight(ETHERNET, g5=DOWN)), "drain"),
        (ports(eight(g5=DOWN)) + ports(eight()), "unchecked"),
    ],
    ids=no_id,
)
def test_which_ports_count(tmp_path, text, end):
    assert ends(of_texts(tmp_path, text))["rdma-link"] == end


def extended(words, **changed):
    return perfquery(extended=True, words=words, **changed)


@pytest.mark.parametrize(
    ("texts", "link", "congestion"),
    [
        ([perfquery(SymbolErrorCounter=65535)], "note", "unchecked"),
        ([perfquery(SymbolErrorCounter=900) * 2], "ruled out", "unchecked"),
        ([perfquery(SymbolErrorCounter=65535) * 2], "unchecked", "unchecked"),
        ([perfquery() + perfquery(SymbolErrorCounter=2)], "ruled out", "unchecked"),
        ([perfquery() + perfquery(lid=89, SymbolErrorCounter=900)], "unchecked", "unchecked"),
        ([perfquery(), perfquery(PortRcvErrors=900)], "drain", "unchecked"),
        ([perfquery(PortRcvErrors=90000), perfquery(PortRcvErrors=80000)], "drain", "unchecked"),
        (
            [perfquery(PortRcvErrors=900), perfquery(PortXmitWait=0, LinkDownedCounter=0, words=9)],
            "unchecked",
            "unchecked",
        ),
        ([perfquery() + perfquery(LinkDownedCounter=2)], "risk", "unchecked"),
        ([perfquery() + perfquery(PortXmitWait=10**9)], "ruled out", "risk"),
        ([extended(10**12) + extended(2 * 10**12, PortXmitWait=10**9)], "ruled out", "ruled out"),
        ([extended(10**12) + extended(2 * 10**12, PortXmitWait=10**11)], "ruled out", "risk"),
    ],
    ids=no_id,
)
def test_readings_of_perfquery(tmp_path, texts, link, congestion):
    found = ends(of_texts(tmp_path, *texts))
    assert (found["rdma-link"], found["rdma-congestion"]) == (link, congestion)


def test_one_reading_asks_for_another_and_the_command_names_the_port(tmp_path):
    assert "perfquery" in of_texts(tmp_path, perfquery()).collect
    text = f"$ perfquery -C mlx5_3 -P 1; sleep 60; perfquery -C mlx5_3 -P 1\n{FAULTS['perfquery'][1]}"
    assert of_texts(tmp_path, text).verdicts[0].subject == "mlx5_3:1"


@pytest.mark.parametrize(
    ("text", "end"),
    [
        (out.nccl_tests(), "ruled out"),
        (out.nccl_tests(verdict=""), "unchecked"),
        (out.nccl_tests("N/A"), "unchecked"),
        (out.nccl_tests("1.2e+06", ""), "risk"),
        (out.nccl_tests("17", "2 FAILED", start="# nThreads: 1 nGpus: 1 nRanks: 1"), "risk"),
        (out.nccl_tests() + out.nccl_tests("17", "2 FAILED") + out.nccl_tests(), "risk"),
        (out.nccl_tests("5e-07", column="error"), "ruled out"),
        (out.nccl_tests("5e-07", "", column="error"), "unchecked"),
        (out.nccl_tests("1e+00", "", column="error"), "risk"),
        (out.nccl_tests("17", "").split("\n", 4)[4], "risk"),
        ("# Out of bounds values : 8 FAILED\n", "risk"),
    ],
    ids=no_id,
)
def test_the_check_of_nccl_tests(tmp_path, text, end):
    assert ends(of_texts(tmp_path, text))["data-corruption"] == end


def test_wrong_values_name_their_sizes_hosts_and_line(tmp_path):
    (verdict,) = of_texts(tmp_path, out.nccl_tests("17", "2 FAILED")).verdicts
    assert verdict.summary.endswith("at 2 sizes from 2 MiB to 4 MiB, among 2 ranks on gpu0, gpu1")
    assert verdict.evidence[0].source.endswith(":6") and verdict.hosts == ("gpu0", "gpu1")


def test_each_output_that_is_not_judged_is_named(tmp_path):
    result = of_texts(tmp_path, *(f"{OTHERS[one.name]}\n" for one in OTHER_OUTPUTS))
    assert [one.facts["from"] for one in result.inputs] == [one.name for one in OTHER_OUTPUTS]
    assert not result.verdicts


@pytest.mark.parametrize(
    ("names", "wanted"),
    [(["top", "df", "lscpu"], "stallwatch check"), (["iperf"], "perfquery"), (["sacct"], "the job")],
)
def test_it_says_what_to_collect_instead(tmp_path, names, wanted):
    result = of_texts(tmp_path, "".join(f"{OTHERS[name]}\n" for name in names))
    assert wanted in result.collect and result.inputs[0].facts == {"from": ", ".join(names)}


def test_such_output_is_not_named_inside_a_job_log(tmp_path):
    log = job_files.traceback("KeyError: 'a'", 2) + job_files.torchrun({2: 1})
    kinds = [
        [one.kind for one in of_texts(tmp_path, text).inputs] for text in (log, "\n".join((*OTHERS.values(), log)))
    ]
    assert kinds[0] == kinds[1]


def test_a_scheduler_shows_a_kill_for_memory(tmp_path):
    assert raised(of_texts(tmp_path, f"{OTHERS['sacct']}\n88.0  train  gpu OUT_OF_ME+  0:125\n")) == {"memory-pressure"}


def summaries(result):
    return sorted((one.case, one.summary) for one in result.verdicts)


@pytest.mark.parametrize("kind", FAULTS)
def test_each_kind_under_some_wrappers(tmp_path, kind):
    case, text = FAULTS[kind]
    clean = of_texts(tmp_path, text)
    assert raised(clean) == {case}
    for wrap in (PREFIXES["pdsh"], PREFIXES["Python's logging"], FINISHES["script"], str.rstrip):
        assert summaries(of_texts(tmp_path, wrap(text))) == summaries(clean)


def test_all_kinds_in_one_transcript(tmp_path):
    kinds = ("dcgmi diag", "smartctl", "nvme smart-log", "ibstat", "perfquery", "nccl-tests", "amd-smi metric")
    apart = [one for kind in kinds for one in summaries(of_texts(tmp_path, FAULTS[kind][1]))]
    text = "".join(f"root@gpu17:~# {kind}\n{FAULTS[kind][1]}" for kind in kinds)
    assert [case for case, _ in summaries(of_texts(tmp_path, text))] == sorted(case for case, _ in apart)


def test_hosts_are_judged_apart(tmp_path):
    hosts = {
        "gpu1": ports(eight()) + perfquery() + out.smi_table(eight()),
        "gpu2": ports(eight(g5=DOWN)) + perfquery(SymbolErrorCounter=900) + out.smi_table(eight()),
        "gpu3": ports(eight()) + out.diag_4(out.REMAP_FAILED),
    }
    result = of_texts(tmp_path, "".join(prefixed(f"{host}: ")(text) for host, text in hosts.items()))
    assert {(one.case, one.hosts) for one in result.verdicts} == {("rdma-link", ("gpu2",)), ("gpu-fault", ("gpu3",))}


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize(("passed", "pending", "end"), [(True, 0, "ruled out"), (True, 16, "risk"), (False, 0, "risk")])
def test_smartctl_json_of_an_ata_drive(tmp_path, indent, passed, pending, end):
    raws = {"Raw_Read_Error_Rate": 203948211, "Current_Pending_Sector": pending}
    table = [{"name": name, "when_failed": "", "raw": {"value": raw, "string": str(raw)}} for name, raw in raws.items()]
    log = {
        "json_format_version": [1, 0],
        "device": {"name": "/dev/sdb", "protocol": "ATA"},
        "smart_status": {"passed": passed},
        "ata_smart_attributes": {"table": table},
    }
    result = of_texts(tmp_path, json.dumps(log, indent=indent) + "\n")
    assert ends(result)["storage-health"] == end and all("sdb" in one.summary for one in result.verdicts)
