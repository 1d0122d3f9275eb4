"""What can be read of a damaged store is carried over, and silences outlast both damage and a wrong clock."""

import os
import random
import sqlite3
import time

import pytest

from stallwatch import wire
from stallwatch.config import StoreConfig
from stallwatch.daemon.history import pins
from stallwatch.daemon.history.excerpt import read_excerpt
from stallwatch.daemon.history.salvage import DamagedStore
from stallwatch.daemon.history.storefile import open_to_read
from stallwatch.daemon.silences import Silences
from stallwatch.samples import Iommu
from support.command import PROJECT, answer, stallwatch
from support.history import CALM, THROTTLED, Recorder

PAGE = 1024
KNOWN = wire.AddSilence("known", 3600, case="cpu-quota")


def bulk():
    return Iommu(source=os.urandom(100).hex(), groups={"DMA-FQ": 1})


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    """The files of a store with three minutes, a verdict, a pin, a silence, and another that was removed."""
    folder = tmp_path_factory.mktemp("whole")
    with Recorder(folder / "stallwatch.db") as recorder:
        silences = Silences(recorder.store)
        silence = silences.add(KNOWN)
        silences.remove(silences.add(KNOWN).id)
        recorder.play(70, CALM, bulk).play(110, THROTTLED, bulk)
        recorder.ask(lambda database: pins.add_pin(database, wire.AddPin("review", since=0), StoreConfig()))
    return {file.name: file.read_bytes() for file in folder.iterdir()}, silence


def spoilt(data, page):
    return data[: page * PAGE] + random.Random(page).randbytes(PAGE) + data[(page + 1) * PAGE :]


def restart(folder, files):
    folder.mkdir(exist_ok=True)
    for name, data in files.items():
        (folder / name).write_bytes(data)
    with Recorder(folder / "stallwatch.db", second=200) as recorder:
        recorder.play(2, CALM).ask()
        return Silences(recorder.store).active()


def test_no_bad_page_ends_a_silence_or_brings_a_removed_one_back(whole, tmp_path):
    files, silence = whole
    data, watched_s = files["stallwatch.db"], []
    for page in range(len(data) // PAGE):
        folder = tmp_path / str(page)
        assert restart(folder, files | {"stallwatch.db": spoilt(data, page)}) == (silence,), page
        assert restart(folder, {}) == (silence,), page
        assert all(aside.read_bytes() == spoilt(data, page) for aside in folder.glob("*.damaged-*"))
        watched_s.append(read_excerpt(folder).answer.period.watched_s - 4)
    # Only the schema's pages and the one that lists the segments can cost the history.
    assert sum(seconds < 180 for seconds in watched_s) <= 4, watched_s


@pytest.mark.parametrize("spoil", [lambda data: spoilt(data, len(data) // PAGE - 6), lambda data: data[: -3 * PAGE]])
def test_a_store_with_no_second_copy_gives_its_silence_verdict_and_pin(whole, tmp_path, spoil):
    files, silence = whole
    assert restart(tmp_path, {"stallwatch.db": spoil(files["stallwatch.db"])}) == (silence,)
    assert list(tmp_path.glob("*.damaged-*"))
    assert [verdict.case for verdict in read_excerpt(tmp_path).answer.verdicts] == ["cpu-quota"]
    assert [pin.reason for pin in pins.list_pins(open_to_read(tmp_path / "stallwatch.db"))] == ["review"]


def test_a_damaged_store_of_the_first_release_keeps_its_verdicts(tmp_path):
    released = PROJECT / "tests/recordings/format-1.rec"
    restart(tmp_path, {"stallwatch.db": released.read_bytes()[: -2 * PAGE]})
    assert list(tmp_path.glob("*.damaged-*"))
    kept, given = ({verdict.id for verdict in read_excerpt(path).answer.verdicts} for path in (tmp_path, released))
    assert kept == given


def test_rows_are_read_on_both_sides_of_bad_pages(tmp_path):
    with sqlite3.connect(path := tmp_path / "rows.db") as database:
        database.executescript("PRAGMA page_size = 1024; CREATE TABLE numbers (id INTEGER PRIMARY KEY, text)")
        database.executemany("INSERT INTO numbers VALUES (?, ?)", ((500_000 + n, "x" * 90) for n in range(300)))
    database.close()
    path.write_bytes(spoilt(spoilt(path.read_bytes(), 2), 15))
    assert 280 <= len(DamagedStore(path).rows("numbers")) < 300


def test_status_names_the_damaged_file_until_it_is_deleted(whole, stage):
    files, silence = whole
    (state := stage.folder / "state").mkdir()
    (state / "stallwatch.db").write_bytes(files["stallwatch.db"][: -3 * PAGE])
    config, socket = stage.config("ebpf = false\ninterval_s = 0.2"), ("--socket", stage.socket)
    for _ in range(2):
        daemon = stage.daemon("--config", config)
        stallwatch("pin", "--list", *socket)  # it is answered once the store is mended
        (aside,) = state.glob("*.damaged-*")
        assert aside.name in stallwatch("status", *socket).stdout
        assert [one["id"] for one in answer("silence", "--list", *socket)["silences"]] == [silence.id]
        stage.stop(daemon)
    stage.daemon("--config", config)
    aside.unlink()
    stallwatch("pin", "--list", *socket)
    assert answer("status", *socket)["damaged_stores"] == []


@pytest.mark.parametrize("restarts", [False, True])
def test_a_silence_holds_again_after_the_clock_went_forward_and_back(tmp_path, monkeypatch, restarts):
    later = time.time() + 30 * 86400
    recorder = Recorder(tmp_path / "stallwatch.db")
    silences = Silences(recorder.store)
    silence = silences.add(KNOWN)
    with monkeypatch.context() as patch:
        patch.setattr(time, "time", lambda: later)
        if restarts:
            recorder.store.close(())
            recorder = Recorder(tmp_path / "stallwatch.db")
            silences = Silences(recorder.store)
        assert silences.active() == ()
    with recorder:
        assert silences.active() == (silence,)
