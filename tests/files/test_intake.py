"""Files as people really save and pack them. All are simulated."""

import bz2
import gzip
import lzma
import os
import re
import tarfile
import tracemalloc

import pytest
import zstandard

from stallwatch import StallwatchError
from stallwatch.probes.files.intake import streams
from support.archives import tar, zipped
from support.command import answer, assert_one_line, stallwatch
from support.files import FAULTS, MDSTAT, analyzed, channels, dmesg, ends, lspci, nccl, of_texts, raised, smi, xid
from support.trees import load, write

XID = FAULTS["dmesg"][1].encode()


def prefixed(prefix):
    return lambda text: "".join(prefix.format(n) + line for n, line in enumerate(text.splitlines(keepends=True)))


FORMS = {
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "BOM": lambda text: "\ufeff" + text,
    "UTF-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "UTF-16 with no mark": lambda text: text.encode("utf-16-le"),
    "colours": lambda text: re.sub(r"(\w+): ", "\x1b[1;31m\\1\x1b[0m: ", text),
    "prompt": lambda text: f"Node 7, after the repair:\n\nroot@node:~# cat it\n{text}root@node:~# ",
    "spaces": lambda text: text.expandtabs(),
    "no-break spaces": lambda text: text.replace("  ", "\xa0 "),
    "rank": prefixed("[rank3]: "),
    "time": prefixed("2026-12-25T01:47:{:02}.123Z "),
    "padded time": prefixed("[{:5}.900] "),
    "Latin-1": lambda text: b"caf\xe9\n" + text.encode(),
}


def said(result):
    return [(v.case, v.kind, re.sub(r"\S*/file0", "", v.summary), v.drain) for v in result.verdicts]


@pytest.mark.parametrize("kind", FAULTS)
def test_a_file_gives_the_same_in_any_form_and_cites_a_line(tmp_path, kind):
    case, text = FAULTS[kind]
    clean = of_texts(tmp_path, text)
    assert raised(clean) == {case}
    assert any(re.fullmatch(rf"{tmp_path}/file0:\d+", one.source) for one in clean.verdicts[0].evidence)
    assert [name for name, form in FORMS.items() if said(of_texts(tmp_path, form(text))) != said(clean)] == []


@pytest.mark.parametrize("text", [lspci(), smi(), nccl("Using network IB", *channels("IB/0/GDRDMA"))], ids=len)
def test_a_healthy_file_that_is_cut_off_anywhere_raises_nothing(tmp_path, text):
    for end in range(len(text) - 700, len(text), 1 if len(text) < 1000 else 3):
        try:
            assert not raised(of_texts(tmp_path, text[:end])), text[:end][-80:]
        except StallwatchError:
            assert end < 100


@pytest.mark.parametrize(
    "pack",
    [
        *(gzip.compress, bz2.compress, lzma.compress, zstandard.compress),
        lambda data: zipped({"a/log": data}),
        lambda data: lzma.compress(tar({"a.zip": zipped({"log.gz": gzip.compress(data)})})),
    ],
)
def test_packed_files(tmp_path, pack):
    assert raised(of_texts(tmp_path, pack(XID))) == {"gpu-fault"}
    assert os.listdir(tmp_path) == ["file0"]


def test_a_sosreport_has_its_tree_and_its_commands_judged_together(tmp_path):
    members = {
        "sos-a/proc/mdstat": "../var/mdstat",
        "sos-a/proc/sys/kernel/hostname": b"gpu-17\n",
        "sos-a/sys/block/md0/md/level": b"raid1\n",
        "sos-a/sys/block/md0/md/degraded": "../../../kernel/one",
        "sos-a/sys/kernel/one": b"1\n",
        "sos-a/sos_commands/pci/lspci_-nnvv": lspci(gpu={"speed": 2.5}).encode(),
        "sos-a/sos_commands/nvidia/nvidia-smi_-q": smi(generation=1).encode(),
        "sos-a/etc/motd": b"Welcome\n",
        "../../escape": "/etc/passwd",
    }
    result = of_texts(tmp_path, lzma.compress(tar(members)))
    assert (result.host, raised(result)) == ("gpu-17", {"raid-rebuild", "pcie-link"})
    assert [entry.path for entry in result.skipped] == [f"{tmp_path}/file0/sos-a/etc/motd"]
    assert result.verdicts[1].evidence[0].source == f"{tmp_path}/file0/sos-a/sys/block/md0/md"


def test_a_bug_report_holds_several_kinds_far_apart(tmp_path):
    filler = "____________________\n*** /var/log/other\n" + "nothing of interest here\n" * 60_000
    sections = (FAULTS[kind][1] for kind in ("lspci", "dmesg", "smi"))
    result = of_texts(tmp_path, gzip.compress(filler.join(("nvidia-bug-report.log\n", *sections)).encode(), 1))
    assert raised(result) == {"pcie-acs", "gpu-fault", "gpu-throttle"}
    line = 1 + 2 * filler.count("\n") + FAULTS["lspci"][1].count("\n") + 2
    assert [v.evidence[0].source for v in result.verdicts if v.case == "gpu-fault"] == [f"{tmp_path}/file0:{line}"]


def test_the_files_of_two_nodes_are_not_mixed(tmp_path):
    idle = {"a/lspci": lspci(gpu={"speed": 2.5}), "a/smi": smi(generation=1, busy=0), "a/mdstat": MDSTAT}
    result = analyzed(write(tmp_path, idle | {"b/lspci": lspci(), "b/smi": smi(), "b/mdstat": MDSTAT}))
    assert [verdict.subject for verdict in result.verdicts] == ["md0", "md0"] and ends(result)[
        "pcie-link"
    ] == "unchecked"


def test_trees_of_one_boot_are_snapshots(tmp_path):
    for name, step in (("later", 1), ("sooner", 0)):
        write(tmp_path / name, load([0.5])(step) | {"proc/uptime": f"{5000 + 10 * step}.00 1.00"})
    assert analyzed(tmp_path).signals.cpu.busy == (0.5,)


def test_a_cut_off_archive_gives_what_it_has_and_says_so(tmp_path):
    packed = gzip.compress(tar({"log": XID, "noise": os.urandom(300_000)}))
    result = of_texts(tmp_path, packed[:200_000])
    assert raised(result) == {"gpu-fault"} and "cut off" in result.skipped[-1].reason


def test_archives_past_a_limit_are_refused(tmp_path, monkeypatch):
    huge, nested = tarfile.TarInfo("log"), XID
    huge.size = 5 << 30
    for _ in range(streams.MAX_DEPTH + 1):
        nested = gzip.compress(nested)
    monkeypatch.setattr(streams, "MAX_MEMBERS", 50)
    monkeypatch.setattr(streams, "RATIO_FROM_BYTES", 1 << 20)
    for data, words in (
        (huge.tobuf(), "4 GiB"),
        (nested, "deep"),
        (tar({f"log{n}": XID for n in range(51)}), "50 members"),
        (zipped({f"log{n}": XID for n in range(51)}), "50 members"),
        (zstandard.compress(b"a" * (64 << 20)), "times its size"),
        (tar({"n" * (2 << 20): XID}), "header"),
    ):
        with pytest.raises(StallwatchError, match=f"file0: refused: .*{words}"):
            of_texts(tmp_path, data)


@pytest.mark.parametrize("kind", ["nccl", "dmesg"])
def test_memory_does_not_grow_with_a_log(tmp_path, kind):
    def lines(numbers):
        if kind == "dmesg":
            return dmesg(*(xid(13, f"at {n:x}") for n in numbers))
        return nccl(*(f"Channel 00/0 : {n}[0] -> 0[0] [send] via NET/IB/{n}/GDRDMA" for n in numbers))

    peaks = []
    for count in (40_000, 160_000):
        (tmp_path / "log").write_text(lines(range(count)))
        tracemalloc.start()
        analyzed(tmp_path / "log")
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < peaks[0] + (2 << 20)


def test_the_command_never_calls_what_it_cannot_read_healthy(tmp_path):
    write(
        tmp_path, {"notes": "call me back", "photo": b"\x89PNG" + bytes(range(32)) * 9, "empty": b"", "l\udcf6g": XID}
    )
    os.mkfifo(tmp_path / "pipe")
    for name, why in (("notes", "no kind"), ("photo", "not text"), ("empty", "empty"), ("gone", "no such file")):
        assert_one_line(stallwatch("analyze", tmp_path / name), 1, name, why)
    result = answer("analyze", tmp_path)
    assert (result["status"], len(result["skipped"]), len(result["inputs"])) == (4, 4, 1)


def test_with_no_cause_it_says_so_and_what_to_collect():
    done = stallwatch("analyze", "-", input=lspci(gpu={"speed": 2.5}))
    assert done.returncode == 0 and "No cause is visible" in done.stdout and "standard input: lspci" in done.stdout
    assert re.search(r"Collect next +the output of `nvidia-smi -q`", done.stdout)
    assert stallwatch("analyze", "--require", "pcie-link", input=lspci(gpu={"speed": 2.5})).returncode == 5
