"""An example of each kind of fault that damaged input can bring out."""

import lzma
import re
import sqlite3
import tarfile
import zipfile
from contextlib import closing

import pytest

from fuzz import recordings, texts, trees
from fuzz.cpu_cap import cpu_cap
from fuzz.targets import CONFIG, TARGETS, saved
from stallwatch import StallwatchError
from stallwatch.cli.offline.analysis import AnalyzeOptions, analyze_found
from stallwatch.daemon.history.replay import rejudge
from stallwatch.probes.files.intake.walk import CopiedTree
from stallwatch.schema.resources import parse_amounts
from stallwatch.util.cpulist import parse_cpulist
from support import files
from support.archives import tar, zipped
from support.files import MDSTAT, ends, of_texts, raised

XID = files.FAULTS["dmesg"][1].encode()
ALONE = re.sub(r"#  Rank  1.*\n", "", texts.NCCL_TESTS)
HUGE, LONG = "9" * 400, 400_000


def tree(name, *changes):
    """A seed, with each (old, new) replaced."""
    data = trees.seeds()[name]
    for old, new in changes:
        assert old.encode() in data
        data = data.replace(old.encode(), new.encode())
    return data


def judged(data):
    found = [CopiedTree(one.name, one) for one in trees.unpacked(data)]
    return ends(analyze_found(["tree"], found, AnalyzeOptions(CONFIG)))


# Each gives a result. Those with a long piece would take minutes if a scan started over at each of its bytes.
READ = {
    "a count past 64 bits": ("Ethtool", files.ethtool(10**9, 0) + files.ethtool(10**9 + 9, "9" * 20)),
    "a quota past any float": ("tree-cgroups", tree("cgroups", ("50000 100000", f"{HUGE} 100000"))),
    "a count of 5,000 digits": ("tree-CPUs", tree("CPUs", ("btime 17", "btime " + "1" * 5000))),
    "a name of 5,000 digits": ("tree-CPUs", tree("CPUs", ("cpu1/cpuidle", f"cpu{'1' * 5000}/cpuidle"))),
    "an average past any float": ("NcclTests", texts.NCCL_TESTS.replace("0.13", HUGE)),
    "stacks of no weight": ("Folded", "python;main;step 0\n" * 30),
    "a blank line before any columns": ("Iostat", "Device r/s rrqm/s,\n\n"),
    "a heat alarm with no temperature": ("NvmeSmart", '{\n"critical_warning": 2,\n"media_errors": 0\n}\n'),
    "half a character in a job's name": ("Fio", texts.FIO.replace('"seq"', '"\\ud800"')),
    "a zip's member with no name": ("archives", zipped({"": b"-", "log": XID})),
    "a deep member": ("tree-CPUs", tree("CPUs", ("cpu1/cpuidle", "a/" * LONG))),
    "a job's deep path": ("tree-NUMA", tree("NUMA", ("/gone.xml", "/a" * 500), ("RANK=0", "HOME=" + "/a" * LONG))),
    "blank lines in Lustre's stats": ("LustreStats", texts.LLITE + "\n" * LONG + "-\n"),
    "blank lines in mountstats": ("tree-storage", tree("storage", ("\tbytes:", "\n" * LONG + "-\n\tbytes:"))),
    "a long word before Lustre's stats": ("LustreStats", "a" * LONG + "\n" + texts.LLITE),
    "a long word before turbostat": ("Turbostat", "a" * LONG + "\n" + files.turbostat(1200)),
    "a long rule before nvidia-smi": ("SmiText", "=" * LONG + "\n" + files.smi()),
    "a long word among md's members": ("tree-storage", tree("storage", ("sdb1[2]", "a" * LONG))),
    "spaces after a step time": ("TrainingLog", texts.TRAINING + "step_time_ms" + " " * LONG + "x\n"),
}
REFUSED = {
    "an infinite run time": ("Fio", texts.FIO.replace("10000", "1e999"), "garbled"),
    "one rank with no bandwidth": ("NcclResults", ALONE.replace("0.20   0.25", "nan   0.25"), "garbled"),
    "deep TOML": ("config", "a = " + "[" * 2000 + "]" * 2000, "not valid TOML"),
    "a long key": ("config", "a." * 100_000 + "a = 1", "a line over 4 KiB"),
}


def take(name, data, folder):
    with cpu_cap(20):
        TARGETS[name].take(data if isinstance(data, bytes) else data.encode(), folder)


@pytest.mark.parametrize("example", READ)
def test_odd_input_is_read(tmp_path, caplog, example):
    take(*READ[example], tmp_path)
    assert not caplog.records


@pytest.mark.parametrize("example", REFUSED)
def test_odd_input_is_refused_in_plain_words(tmp_path, example):
    name, data, words = REFUSED[example]
    with pytest.raises(StallwatchError, match=words):
        take(name, data, tmp_path)


def test_typed_figures_of_any_length():
    assert parse_cpulist("1" * 5000) == parse_cpulist(",".join(["0-65535"] * 50_000)) == frozenset()
    with pytest.raises(ValueError, match="is no number"):
        parse_amounts(f"sm={HUGE}")


@pytest.mark.parametrize("lines", [1, 2])
def test_mdstat_that_is_cut_off_before_an_arrays_state_settles_nothing(tmp_path, lines):
    assert ends(of_texts(tmp_path, "".join(MDSTAT.splitlines(keepends=True)[:lines])))["raid-rebuild"] == "unchecked"


def test_garbage_in_a_copied_tree_rules_nothing_out():
    names = ("md0/md/level", "md0/md/sync_action", "md0/md/degraded", "nvme0n1/queue/scheduler")
    data = trees.packed(lambda _: {f"sys/block/{name}": "lorem ipsum" for name in names})
    assert "ruled out" not in judged(data).values()


@pytest.mark.parametrize(
    "change",
    [
        "UPDATE verdicts SET entry = spoilt(entry)",
        "UPDATE details SET ticks = spoilt(ticks)",
        "INSERT INTO silences VALUES ('a', 'soon', 1, 7)",
        "DROP TABLE silences; CREATE VIEW silences AS WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i FROM n)"
        " SELECT 0 AS added, 0 AS ends, '' AS silence FROM n WHERE i = 0",
    ],
    ids=["a verdict's month", "a tick's month", "a silence", "an endless view"],
)
def test_a_recording_whose_checksums_hold_may_still_be_damaged(tmp_path, change):
    saved(TARGETS["recording"].seeds()[0], tmp_path)
    with closing(sqlite3.connect(path := tmp_path / "input")) as database:
        database.create_function("spoilt", 1, lambda blob: recordings.changed(blob, b'"2026-09-', b'"2026-99-'))
        database.executescript(change)
    with pytest.raises(StallwatchError, match=r"damaged|not a stallwatch"):
        files.analyzed(path) if "verdicts" in change else rejudge(path)


@pytest.mark.parametrize(("old", "new"), [(rb'"times":\[\d+', b'"times":[-9999'), (rb'"count":\d+', b'"count":0')])
def test_a_report_is_written_of_figures_that_make_no_sense(tmp_path, caplog, old, new):
    data, changes = re.subn(old, new, TARGETS["recording-contents"].seeds()[0])
    take("recording-contents", data, tmp_path)
    assert changes and not caplog.records


@pytest.mark.parametrize("method", [zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA])
def test_a_zip_of_another_method_is_streamed(tmp_path, method):
    assert raised(of_texts(tmp_path, zipped({"log": b"-\n" * (1 << 20) + XID}, method))) == {"gpu-fault"}


def test_xz_streams_follow_each_other_and_may_be_cut_off(tmp_path):
    result = of_texts(tmp_path, lzma.compress(b"-\n") + bytes(4) + lzma.compress(XID) + lzma.compress(XID)[:30])
    assert raised(result) == {"gpu-fault"} and "cut off" in result.skipped[0].reason


def test_a_large_member_is_not_taken_for_a_large_header(tmp_path):
    members = {"photo": bytes(range(32)) * 100_000, "a" * 200: XID}
    assert raised(of_texts(tmp_path, tar(members, format=tarfile.PAX_FORMAT))) == {"gpu-fault"}
