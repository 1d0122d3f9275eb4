"""A file gives the same answer under any prefix or wrapper. One whose lines are wrapped does, or says so."""

import json
import random
import textwrap

import pytest
import zstandard

from stallwatch import StallwatchError
from stallwatch.cli.offline.inputs import read_stacks
from stallwatch.probes.files.intake import cut_messages
from stallwatch.probes.files.intake import text as intake
from support import files, kernel_lines
from support.archives import tar
from support.command import shared, stallwatch
from support.files import FAULTS, analyzed, dmesg, ends, lspci, of_texts, raised, xid
from support.wrappers import FINISHES, PREFIXES, WRAPS, each_line, fold, journal_fields, prefixed

WRAPPERS = PREFIXES | FINISHES | WRAPS
# No file is needed to settle it.
ALWAYS_SETTLED = {"below-reference"}


def read(folder, text):
    (folder / "input").write_bytes(text.encode())
    return analyzed(folder / "input")


def gist(result):
    verdicts = [(v.case, v.kind, v.drain, v.subject, v.summary, v.remedy) for v in result.verdicts]
    return verdicts, ends(result)


def facts(result):
    return [(entry.kind, entry.facts) for entry in result.inputs]


def wrapped(text, names):
    for name in names:
        text = WRAPPERS[name](text)
    return text


def assert_same(folder, text, clean, names):
    result = read(folder, wrapped(text, names))
    assert (gist(result), facts(result), result.skipped) == (gist(clean), facts(clean), ()), names


def assert_same_or_said(folder, text, clean, names):
    try:
        result = read(folder, wrapped(text, names))
    except StallwatchError:
        assert not raised(clean), names
        return
    if gist(result) != gist(clean):
        assert "its lines are wrapped" in "".join(entry.reason for entry in result.skipped), names
        assert {*result.ruled_out, *result.not_applicable} <= ALWAYS_SETTLED, names
        assert raised(result) <= raised(clean), names


def shared_texts():
    paths = sorted([*shared("corpus").glob("*/*"), *shared("reports").glob("*.txt")])
    return {path.name: path.read_text(errors="replace") for path in paths if path.suffix != ".gz"}


def test_any_shared_file_under_a_random_stack_of_wrappers(tmp_path):
    for name, text in shared_texts().items():
        dice, text = random.Random(f"1 {name}"), text.removesuffix("\n") + "\n"
        clean = read(tmp_path, text)
        for _ in range(1 if len(text) > 50_000 else 4):
            names = dice.sample(list(PREFIXES), dice.randint(1, 3)) + dice.sample(list(FINISHES), dice.randint(0, 1))
            assert_same(tmp_path, text, clean, names)
        wrap, prefix = dice.choice(list(WRAPS)), dice.choice(["quoted", "indented", "pdsh", "srun"])
        assert_same_or_said(tmp_path, text, clean, dice.choice([[wrap], [wrap, prefix], [prefix, wrap]]))


@pytest.mark.parametrize("kind", FAULTS)
def test_a_faulty_file_of_each_kind_under_each_wrapper(tmp_path, kind):
    case, text = FAULTS[kind]
    clean = read(tmp_path, text)
    assert raised(clean) == {case}
    for name in (*PREFIXES, *FINISHES):
        assert_same(tmp_path, text, clean, [name])


@pytest.mark.parametrize(
    ("name", "wrapper", "case"),
    [
        ("corpus/nccl-log/a100-4node-no-gdr.log", "padded", "host-memory-bounce"),
        ("reports/nccl-job-a.txt", "fold -w80", "nccl-socket-fallback"),
        ("reports/nccl-two-nodes-a.txt", "fold -w80", "host-memory-bounce"),
        ("corpus/gds/cufile-compat-mode.log", "fold -w80", "gds-fallback"),
        ("corpus/gds/cufile-compat-mode.log", "mail", "gds-fallback"),
        ("corpus/perf-script/arm64-smmu-strict.perf.txt", "indented", "iommu-contention"),
        ("corpus/perf-script/arm64-smmu-strict.perf.txt", "Docker's json-file", "iommu-contention"),
        ("corpus/perf-script/arm64-smmu-strict.perf.txt", "double spaced", "iommu-contention"),
        ("reports/perf-report-a.txt", "pdsh", "iommu-contention"),
        ("corpus/lspci/fiji-small-bar.txt", "grep -n", "small-bar"),
    ],
)
def test_a_real_fault_is_still_found(tmp_path, name, wrapper, case):
    assert raised(read(tmp_path, WRAPPERS[wrapper](shared(name).read_text()))) == {case}


def test_no_shared_file_is_taken_for_wrapped():
    for path in [*shared("corpus").glob("*/*"), *shared("reports").glob("*.txt")]:
        assert not [entry for entry in analyzed(path).skipped if "wrapped" in entry.reason]


def test_a_wrapped_file_says_so_and_only_the_other_files_rule_cases_out(tmp_path):
    log = files.nccl("Using network IB", *files.channels("IB/0/GDRDMA", 8), "Connected all rings, use ring PXN 0 GDR 1")
    result = of_texts(tmp_path, fold("-s", "-w60")(log), lspci())
    assert [entry.path for entry in result.skipped if "lines are wrapped" in entry.reason] == [f"{tmp_path}/file0"]
    assert (ends(result)["host-memory-bounce"], ends(result)["pcie-acs"]) == ("unchecked", "ruled out")


@pytest.mark.parametrize("width", range(60, 95))
def test_a_wrap_just_before_gdrdma_raises_nothing(tmp_path, width):
    log = files.nccl("Using network IB", *files.channels("IB/0/GDRDMA", 8))
    assert not raised(read(tmp_path, fold(f"-w{width}")(log)))


@pytest.mark.parametrize("wrap", ["fold -w60", "fold -w80", "fold -s", "mail"])
@pytest.mark.parametrize(
    "line",
    [
        dmesg(xid(154, "GPU recovery action changed from 0x1 (GPU Reset Required) to 0x0 (None)")),
        dmesg(*["blk_update_request: I/O error, dev nvme0n1, sector 20480000 op 0x3:(DISCARD) flags 0x0"] * 2),
        "node-a:300:310 [0] misc/ibvwrap.cc:285 NCCL WARN Call to ibv_modify_qp failed with 110 Connection timed out,"
        " on dev mlx5_0:1, curr state INIT, next state RTR, retrying 1/34 after 100 msec\n",
    ],
    ids=["recovered", "discard", "retry"],
)
def test_one_wrapped_line_keeps_the_words_that_make_it_harmless(tmp_path, line, wrap):
    assert not raised(read(tmp_path, line)) and not raised(read(tmp_path, WRAPS[wrap](line)))


RECOVERED = xid(154, "GPU recovery action changed from 0x1 (GPU Reset Required) to 0x0 (None)")
CUT_LOGS = {
    "recovered": [RECOVERED],
    "discard": ["blk_update_request: I/O error, dev nvme0n1, sector 20480000 op 0x3:(DISCARD) flags 0x0"] * 2,
    "link back": [kernel_lines.LINK_DOWN, kernel_lines.LINK_UP],
    "lost server": [kernel_lines.LUSTRE_LOST],
    "lockup": [kernel_lines.SOFT_LOCKUP],
}
HEADERS = ("[ 5000.000000] ", "[Fri Jan  9 01:12:30 2026] ", "May 12 13:03:50 gpu17 kernel: ", "3,7,5000000000,-;", "")


def cut(line, width, at_words):
    rows = textwrap.wrap(line, width, break_long_words=False, break_on_hyphens=False)
    return "\n".join(rows if at_words else (line[at : at + width].rstrip() for at in range(0, len(line), width)))


@pytest.mark.parametrize("name", CUT_LOGS)
def test_one_kernel_line_that_is_wrapped_at_any_width_gives_the_same_verdict(tmp_path, name):
    def verdicts(lines):
        result = read(tmp_path, "".join(f"{line}\n" for line in (f"{header}{kernel_lines.ON_GPU}", *lines)))
        return [(one.case, one.kind, one.drain) for one in result.verdicts]

    for turn, header in enumerate(HEADERS):
        *earlier, last = (header + line for line in CUT_LOGS[name])
        clean = verdicts([*earlier, last])
        for width in range(50 + turn, len(last), 7):
            assert verdicts([*earlier, cut(last, width, at_words=width % 2)]) == clean, (header, width)


@pytest.mark.parametrize(
    "change",
    [("kernel: oom-kill", "kernel:\noom-kill"), ("01 gpu17 kernel: Mem", "01 \x1b[31mgpu17\x1b[m kernel: Mem")],
    ids=["wrapped after its header", "a colour in its header"],
)
def test_one_changed_line_of_a_report_stays_its_hosts(tmp_path, change):
    report = [
        "python invoked oom-killer: gfp_mask=0xcc0(GFP_KERNEL), order=0, oom_score_adj=0",
        "oom-kill:constraint=CONSTRAINT_MEMCG,task_memcg=/slurm/job_7/step_0,task=python,pid=5150,uid=1000",
        kernel_lines.killed("python"),
    ]
    log = "".join(f"May 12 13:03:01 gpu17 kernel: {line}\n" for line in report)
    (verdict,) = read(tmp_path, log.replace(*change)).verdicts
    assert change[0] in log and verdict.hosts == ("gpu17",) and "of job 7" in verdict.summary


def test_the_search_for_cut_messages_is_bounded(tmp_path, monkeypatch):
    searched, matches = [], cut_messages._matches
    monkeypatch.setattr(cut_messages, "_matches", lambda one, text: searched.append(len(text)) or matches(one, text))
    monkeypatch.setattr(cut_messages, "MAX_SEARCHED_CHARS", 100_000)
    assert raised(read(tmp_path, dmesg(xid(79)) + "and Xid (so far) is all that it says\n" * 1000)) == {"gpu-fault"}
    assert 100_000 <= sum(searched) < 200_000


def test_a_cut_message_is_said_to_be_wrapped(tmp_path):
    result = read(tmp_path, dmesg(RECOVERED).replace("to 0x0", "to 0\nx0"))
    assert not raised(result) and "its lines are wrapped" in result.skipped[0].reason


def test_two_whole_messages_with_no_headers_stay_apart(tmp_path):
    log = "blk_update_request: I/O error, dev nvme0n1, sector 20480000\nAborting journal on device nvme0n1p1-8.\n"
    result = read(tmp_path, log * 2 + xid(79) + "\n")
    assert (raised(result), result.skipped) == ({"storage-health", "gpu-fault"}, ())


def test_a_tickets_words_do_not_make_the_line_before_them_fatal(tmp_path):
    log = dmesg("nvidia-nvswitch0: SXid (PCI:0000:06:00.0): 28006, Non-fatal, Link 46 MC TS crumbstore MCTO (First)")
    assert gist(read(tmp_path, f"{log}Is that Fatal for the job?\n")) == gist(read(tmp_path, log))


def test_a_rest_that_could_be_another_machines_heading_is_named(tmp_path):
    result = read(tmp_path, dmesg(xid(79), kernel_lines.BOOT).replace(", name=", ", na\nme ="))
    assert result.verdicts[0].drain and "line 2 seems to begin another machine's log" in result.skipped[0].reason


@pytest.mark.parametrize("after", ["root@gpu17:~#", "```", "\nAny idea?"])
def test_what_follows_a_short_paste_is_no_rest_of_its_line(tmp_path, after):
    result = read(tmp_path, dmesg("NVRM: Xid (PCI:0000:3b:00): 79, GPU has fallen off the bus.") + f"{after}\n")
    assert (raised(result), result.skipped) == ({"gpu-fault"}, ())


@pytest.mark.parametrize(("name", "line"), [("fold -w60", 3), ("Docker's json-file", 2), ("code fence", 5)])
def test_a_verdict_cites_the_line_of_the_file_as_it_was_given(tmp_path, name, line):
    log = dmesg("audit: type=1400 apparmor=STATUS operation=profile_replace name=enroot", xid(79))
    assert read(tmp_path, WRAPPERS[name](log)).verdicts[0].evidence[0].source == f"{tmp_path}/input:{line}"


@pytest.mark.parametrize("name", ["pdsh", "cat -n", "containerd", "journalctl -o json", "syslog", "double spaced"])
def test_wrappers_are_removed_from_every_piece_of_a_long_file(tmp_path, monkeypatch, name):
    text = FAULTS["perf script"][1] + "Some other output.\n" * 500 + lspci(acs="+")
    clean = read(tmp_path, text)
    monkeypatch.setattr(intake, "CHUNK_BYTES", 7000)
    assert raised(clean) == {"iommu-contention", "pcie-acs"}
    assert_same(tmp_path, text, clean, [name])


@pytest.mark.parametrize(
    "record",
    [
        lambda fields: json.dumps(fields, indent="\t", separators=(",", " : ")),
        lambda fields: "".join(f"{name}={value}\n" for name, value in fields.items()),
        lambda fields: json.dumps({"message": fields["MESSAGE"], "host": "gpu17"}),
    ],
    ids=["json-pretty", "export", "a log shipper"],
)
def test_other_structured_logs(tmp_path, record):
    (verdict,) = read(tmp_path, each_line(lambda *line: record(journal_fields(*line)))(lspci(acs="+"))).verdicts
    assert (verdict.case, verdict.hosts) == ("pcie-acs", ("gpu17",))


def test_a_removed_timestamp_still_orders_a_log_that_runs_backwards(tmp_path):
    log = f"2026-03-03T10:00:00Z {xid(79)}\n2026-03-02T10:00:00Z Linux version 6.8.0 (builder)\n"
    assert ends(read(tmp_path, log))["gpu-fault"] == "drain"


def test_a_flame_graph_is_the_same_under_a_prefix(tmp_path):
    (tmp_path / "perf").write_text(prefixed("> gpu17: ")(files.perf_script((3, 7, "inner;outer"))))
    assert read_stacks(str(tmp_path / "perf"))[0] == {"work;outer;inner": 3000}


def test_zstd_that_begins_with_a_skippable_frame(tmp_path):
    frame = zstandard.compress(tar({"dmesg": dmesg(xid(79)).encode()}))
    skippable = b"\x50\x2a\x4d\x18" + (4).to_bytes(4, "little") + len(frame).to_bytes(4, "little")
    assert raised(of_texts(tmp_path, skippable + frame)) == {"gpu-fault"}


def test_the_command_says_that_lines_are_wrapped():
    log = files.nccl("Using network IB", *files.channels("IB/0/GDRDMA", 8), "Connected all rings, use ring PXN 0 GDR 1")
    done = stallwatch("analyze", "--require", "host-memory-bounce", input=fold("-s", "-w60")(log))
    assert done.returncode == 5 and "its lines are wrapped" in done.stdout and "Ruled out" not in done.stdout
