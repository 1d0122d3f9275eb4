"""Made-up readers and steps, plugged into `analyze` as a real one would be."""

import gzip
import io
import pickletools
import tarfile
from collections import Counter
from typing import NamedTuple

import pytest

from stallwatch.cli.offline import analysis, collected, cross_node, hints
from stallwatch.probes.files.reader import MAX_OUTPUT_CHARS, ByteReader, Hint, Reading
from stallwatch.probes.files.registry import READERS
from stallwatch.samples import Memory
from stallwatch.samples.devices import KernelLog
from stallwatch.schema.verdicts import Verdict
from support.files import analyzed, dmesg, ends, of_texts, xid

MAGIC = b"\x80\x02U\x05steps"


class LastStep(NamedTuple):
    rank: int
    step: int


class Steps(ByteReader):
    """Reads a pickle's two numbers without running it, and counts the bytes after it."""

    kind = "step dump"
    command = "`dump-steps`"
    source_of = Memory
    hint = Hint("step dump", "dump-steps", "it has to be whole")
    priority = 0

    @classmethod
    def recognizes(cls, head):
        return head.startswith(MAGIC)

    def read(self, file):
        rank, step = (value for code, value, _ in pickletools.genops(file) if code.name == "BININT1")
        rest = sum(map(len, iter(lambda: file.read(1 << 20), b"")))
        return Reading({"rank": rank, "step": step, "rest": rest}, records=[LastStep(rank, step)])


def dump(rank, step):
    return MAGIC + b"K%cK%c." % (rank, step)


@pytest.fixture(autouse=True)
def _registered(monkeypatch):
    for module in (analysis, collected, hints):
        monkeypatch.setattr(module, "READERS", (*READERS, Steps))
    hints._asked_for.cache_clear()
    yield
    hints._asked_for.cache_clear()


def test_a_reader_gets_the_bytes_as_they_are_and_of_any_size(tmp_path):
    # Text cleaning would remove each of these bytes.
    rest = b"\0\r\x1b[0m\xff" * (MAX_OUTPUT_CHARS // 6)
    with tarfile.open(tmp_path / "dumps.tar", "w") as archive:
        packed, member = gzip.compress(dump(1, 13)), tarfile.TarInfo("rank1.gz")
        member.size = len(packed)
        archive.addfile(member, io.BytesIO(packed))
    (tmp_path / "rank0").write_bytes(dump(0, 13) + rest)
    assert [(one.kind, one.facts) for one in analyzed(tmp_path).inputs] == [
        ("step dump", {"rank": 1, "step": 13, "rest": 0}),
        ("step dump", {"rank": 0, "step": 13, "rest": len(rest)}),
    ]


def test_a_damaged_file_and_a_binary_of_no_kind_are_skipped_with_their_reasons(tmp_path):
    result = of_texts(tmp_path, dump(0, 1), dump(1, 1)[:-1], bytes(range(32)) * 9)
    assert [one.reason for one in result.skipped] == [
        "it cannot be read: pickle exhausted before seeing STOP",
        "it is not text",
    ]


def test_a_new_kind_is_asked_for_until_it_is_given(tmp_path):
    without = of_texts(tmp_path, dmesg("eth0: link up"))
    assert without.collect == "the output of `dump-steps`"
    assert "add the output of `dump-steps`" in {one.enable for one in without.unchecked}
    given = of_texts(tmp_path, dump(0, 1))
    assert "nvidia-smi" in given.collect
    assert "the step dump that was given falls short: it has to be whole" in {one.enable for one in given.unchecked}


def test_a_step_sees_every_node_and_rank_and_adds_its_verdict(tmp_path, monkeypatch):
    def rank_behind(nodes, config):
        assert [Counter(map(type, records)) for _, records in nodes] == [{KernelLog: 1, LastStep: 2}] * 2
        steps = [(one, name) for name, records in nodes for one in records if isinstance(one, LastStep)]
        last, name = min(steps, key=lambda found: found[0].step)
        words = dict.fromkeys(("id", "since", "summary", "remedy", "verify"), "made up")
        yield Verdict(
            case="straggler", kind="stall", owner="job", state="open", subject=name, ranks=(last.rank,), **words
        )

    for rank in range(4):
        (folder := tmp_path / f"gpu{rank // 2}").mkdir(exist_ok=True)
        (folder / f"dump{rank}").write_bytes(dump(rank, 8 if rank == 3 else 9))
        (folder / "dmesg").write_text(dmesg(xid(79) if rank < 2 else "eth0: link up"))
    assert ends(analyzed(tmp_path))["straggler"] == "unchecked"
    monkeypatch.setattr(cross_node, "STEPS", (rank_behind,))
    result = analyzed(tmp_path)
    assert [one.case for one in result.verdicts] == ["gpu-fault", "straggler"]
    assert (result.verdicts[1].subject, result.verdicts[1].ranks) == (str(tmp_path / "gpu1"), (3,))
    assert "straggler" not in {one.case for one in result.unchecked}
