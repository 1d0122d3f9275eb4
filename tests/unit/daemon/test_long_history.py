"""Long and oversized histories: bounded sums, copied blobs, limits and progress."""

import random
import sqlite3
from contextlib import closing

import msgspec
import pytest
import zstandard
from click.testing import CliRunner
from msgspec.structs import replace

from stallwatch import wire
from stallwatch.cli.commands.diff import diff
from stallwatch.cli.reports.incident import Incident
from stallwatch.config import StoreConfig
from stallwatch.daemon.history import excerpt, reader
from stallwatch.daemon.history.excerpt import read_excerpt
from stallwatch.daemon.history.export import export, redactor_for
from stallwatch.daemon.history.packed import EVERY_KIND, PackedStack, packed_tick
from stallwatch.daemon.history.pins import add_pin, list_pins
from stallwatch.daemon.history.profiles import read_profile
from stallwatch.daemon.history.reader import ALL, open_history
from stallwatch.daemon.history.redaction.redactor import Redactor
from stallwatch.daemon.history.stack_sums import StackSums
from stallwatch.daemon.history.storefile import inflate, unpack
from stallwatch.errors import StallwatchError
from stallwatch.samples import Stack
from stallwatch.schema.history import Digest
from stallwatch.util.profiles import fold_jobs, line_of
from stallwatch.util.times import Range
from support.command import PROJECT
from support.history import CALM, THROTTLED, Recorder, at
from support.samples import START, profile

REAL = [PROJECT / "cli/demo.rec", *sorted((PROJECT / "tests/recordings").glob("format-*.rec"))]


def packed(stacks):
    return msgspec.json.decode(msgspec.json.encode(stacks), type=list[PackedStack])


def rows(path, query):
    with closing(sqlite3.connect(path)) as database, database:
        return database.execute(query).fetchall()


@pytest.fixture(scope="module")
def recording(tmp_path_factory):
    with Recorder(path := tmp_path_factory.mktemp("long") / "a.rec") as recorder:
        recorder.play(70, CALM).play(60, THROTTLED).play(70, CALM)
        pin = wire.AddPin(reason="ticket of moonshot", since=START + 65, until=START + 70)
        recorder.ask(lambda database: add_pin(database, pin, StoreConfig()))
    return path


def test_a_profile_past_its_limit_keeps_its_total_its_heavy_stacks_and_the_callers_of_the_rest():
    dice, sums = random.Random(1), StackSums(100_000)
    heavy = Stack(pid=1, tid=1, name="train", frames=("read",), python=("main (a.py:1)", 'a",b (a.py:2)'), count=900)
    for _ in range(30):
        names = (f"f{dice.randrange(10**6)} (b.py:1)" for _ in range(1000))
        light = [Stack(1, 1, "train", (), 1, python=("main (a.py:1)", "load (b.py:9)", name)) for name in names]
        sums.add(packed([heavy, *light]), None)
    folded = sums.folded()
    assert folded[line_of(heavy)] == 27_000 and sum(map(len, folded)) < 100_000
    assert sum(us for line, us in folded.items() if line.startswith("train;main (a.py:1);load (b.py:9);")) == 30_000


def test_a_profile_of_ever_new_processes_is_bounded_too():
    sums = StackSums(10_000)
    sums.add(packed([Stack(n, n, f"p{n}", (), 1) for n in range(1000)]), None)
    folded = sums.folded()
    assert len(folded) <= 25 and sum(folded.values()) == 1000


@pytest.mark.parametrize("off_cpu", [False, True])
def test_a_range_has_the_stacks_of_exactly_its_ticks(off_cpu):
    with open_history(REAL[0]) as history:
        ticks = [tick for segment in history.segments for tick in history.ticks(segment)][10:-2]
    within = Range(f"@{ticks[0].frame.time - 0.001:.3f}", f"@{ticks[-1].frame.time + 0.001:.3f}")
    expected = fold_jobs([sample for tick in ticks for sample in tick.frame.samples], (), off_cpu=off_cpu)
    assert read_profile(REAL[0], within, off_cpu=off_cpu)[0] == expected != {}


@pytest.mark.parametrize("path", REAL, ids=lambda path: path.name)
def test_packed_stacks_are_redacted_as_plain_ones_are(path):
    with open_history(path) as history:
        redactor, segment = redactor_for(history, ALL), history.segments[-1]
        plain = [unpack(history.digest_blob(segment), Digest), *history.ticks(segment)]
        quick = [history.part(segment).digest, *history.ticks(segment, packed_tick(*EVERY_KIND))]
    assert msgspec.json.encode(redactor.of(quick)) == msgspec.json.encode(redactor.of(plain))


def test_a_name_that_only_a_packed_stack_shows_is_replaced_in_a_sentence():
    redactor = Redactor()
    redactor.study(tuple(packed([Stack(1, 1, "backup", ("tcp_moonwalk",), 1, "rebuild", python=("fold (a/b.py:1)",))])))
    assert redactor.of("backup, rebuild, tcp_moonwalk") == "process-1, library-1, tcp_moonwalk"


def test_an_export_copies_whole_segments_as_they_are_and_their_pins(recording, tmp_path):
    export(recording, ALL, whole := tmp_path / "whole")
    for query in ("SELECT * FROM digests", "SELECT segment, ticks FROM details", "SELECT * FROM pins"):
        assert rows(whole, query) == rows(recording, query) != []
    export(recording, Range(at(130)), late := tmp_path / "late")
    assert rows(late, "SELECT * FROM pins") == []
    export(recording, ALL, hidden := tmp_path / "hidden", redact=True)
    with open_history(hidden) as history:
        assert [pin.reason for pin in list_pins(history.database)] == [""] and b"moonshot" not in hidden.read_bytes()


@pytest.mark.parametrize("redact", [False, True])
def test_a_minute_whose_last_tick_is_damaged_is_exported_as_its_digest_or_refused(recording, tmp_path, redact):
    (store := tmp_path / "stallwatch.db").write_bytes(recording.read_bytes())
    text = inflate(rows(store, "SELECT ticks FROM details WHERE segment = 2")[0][0])
    rows(store, f"UPDATE details SET ticks = x'{zstandard.compress(text[:-9]).hex()}' WHERE segment = 2")
    export(store, ALL, copy := tmp_path / "b.rec", redact=redact)
    assert rows(copy, "SELECT id, detail_bytes > 0 FROM segments") == [(1, 1), (2, 0), (3, 1), (4, 1)]
    with pytest.raises(StallwatchError, match="damaged"):
        export(store.rename(tmp_path / "a.rec"), ALL, tmp_path / "c.rec", redact=redact)


def test_the_profile_of_a_long_period_is_scaled_up_from_some_minutes_but_not_that_of_a_job(tmp_path, monkeypatch):
    with Recorder(path := tmp_path / "a.rec") as recorder:
        recorder.play(120, CALM, profile((10, "spin"))).play(180, CALM, profile((20, "read")))
    whole, (name,) = read_excerpt(path, profiles=True), (job.id for job in CALM.jobs)
    monkeypatch.setattr(excerpt, "MAX_PROFILE_SEGMENTS", 3)
    scaled = read_excerpt(path, profiles=True)
    assert (whole.profile_stride, scaled.profile_stride, len(whole.on_cpu)) == (1, 2, 2)
    assert (scaled.on_cpu, scaled.answer) == (whole.on_cpu, whole.answer)
    assert "scaled up from one minute in 2 of that period;" in Incident(scaled).flames()[0].about
    assert "scaled" not in Incident(whole).flames()[0].about
    assert read_excerpt(path, wanted=[name], profiles=True).profile_stride == 1


@pytest.mark.parametrize("name", ["d.svg", "d.html"])
def test_a_diff_says_which_side_has_a_scaled_profile(monkeypatch, tmp_path, name):
    monkeypatch.setattr(excerpt, "MAX_PROFILE_SEGMENTS", 1)
    monkeypatch.chdir(tmp_path)
    for path, seconds in (("a.rec", 20), ("b.rec", 100)):
        with Recorder(tmp_path / path) as recorder:
            recorder.play(seconds, CALM, profile((50, "read")))
    note = "The stacks are scaled up from one minute in 2 of B;"
    assert note in " ".join(CliRunner().invoke(diff, ["a.rec", "b.rec", "-o", name]).stdout.split())
    assert note in (tmp_path / name).read_text()
    unscaled = CliRunner().invoke(diff, ["a.rec", "a.rec"]).stdout
    assert "Compared" in unscaled and "scaled up" not in unscaled


def test_a_job_keeps_the_name_that_it_had_for_longest(tmp_path):
    ending = replace(CALM, jobs=(replace(CALM.jobs[0], name="pt_data_worker"),))
    with Recorder(path := tmp_path / "a.rec") as recorder:
        recorder.play(61, CALM).play(3, ending)
    assert [job.name for job in read_excerpt(path).answer.signals.jobs] == [CALM.jobs[0].name]


def test_a_reading_tells_its_progress(recording):
    told = []
    read_excerpt(recording, Range(at(61)), on_progress=lambda *done_of: told.append(done_of))
    assert told == [(0, 3), (1, 3), (2, 3)]


def test_too_many_segments_are_refused_and_a_shorter_range_is_not(recording, monkeypatch):
    monkeypatch.setattr(reader, "MAX_RANGE_SEGMENTS", 3)
    with pytest.raises(StallwatchError, match=r"has 4 segments.*the limit is 3; choose less with --since"):
        read_excerpt(recording)
    assert read_excerpt(recording, Range(at(61))).watched_s == 140
    monkeypatch.setattr(reader, "MAX_SEGMENTS", 3)
    with pytest.raises(StallwatchError, match="holds over 3 segments"):
        read_excerpt(recording, Range(at(61)))


def padded(recording, target, size_mib, *, tells_size):
    """Copies a recording, with each digest padded by spaces."""
    target.write_bytes(recording.read_bytes())
    text = zstandard.decompress(rows(target, "SELECT digest FROM digests")[0][0]) + b" " * (size_mib << 20)
    blob = zstandard.ZstdCompressor(level=1, write_content_size=tells_size).compress(text)
    rows(target, f"UPDATE digests SET digest = x'{blob.hex()}'")
    rows(target, "UPDATE segments SET detail_bytes = 0")
    return target


@pytest.mark.parametrize("tells_size", [False, True])
def test_a_part_that_unpacks_to_something_huge_is_refused(recording, tmp_path, tells_size):
    with pytest.raises(StallwatchError, match=r"a part of [\d.]+ KiB unpacks to over"):
        read_excerpt(padded(recording, tmp_path / "b.rec", 40, tells_size=tells_size))


@pytest.mark.parametrize("name", ["b.rec", "stallwatch.db"])
def test_so_are_many_parts_that_do_together(recording, tmp_path, monkeypatch, name):
    monkeypatch.setattr(reader, "FREE_BYTES", 12 << 20)
    with pytest.raises(StallwatchError, match="500 times its size, which no real history does"):
        read_excerpt(padded(recording, tmp_path / name, 8, tells_size=True))
