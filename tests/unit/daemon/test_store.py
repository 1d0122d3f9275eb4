"""The store on simulated samples: its budget, its clock, and what happens when it is damaged or cannot be written."""

import os
import shutil
import sqlite3

import pytest
from msgspec.structs import replace

from stallwatch import wire
from stallwatch.config import Config, StoreConfig, TrackerConfig
from stallwatch.daemon.history import pins
from stallwatch.daemon.history.excerpt import read_excerpt
from stallwatch.daemon.history.reader import open_history
from stallwatch.daemon.history.replay import rejudge
from stallwatch.daemon.history.storefile import TickPacker, unpack_ticks
from stallwatch.errors import StallwatchError
from stallwatch.samples import Iommu, Jobs
from stallwatch.schema.history import Tick
from stallwatch.util.times import Range
from support.command import answer, assert_one_line, stallwatch
from support.history import CALM, CROWDED, THROTTLED, Recorder, at, detailed
from support.samples import frame, job, profile, rank


def bulk():
    """About 1 KB that does not compress."""
    return Iommu(source=os.urandom(1000).hex(), groups={"DMA-FQ": 1})


def cases(path, since=None, until=None):
    return [v.case for v in read_excerpt(path, Range(since and at(since), until and at(until))).answer.verdicts]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "stallwatch.db"


def test_verdicts_are_kept_as_given_and_the_samples_give_them_again(path):
    with Recorder(path) as recorder:
        recorder.play(50, CALM).play(30, THROTTLED).play(200, CALM).play(20, CROWDED)
    given = set(recorder.given.values())
    assert len(given) == 2 and set(read_excerpt(path).answer.verdicts) == given == set(rejudge(path).verdicts)
    lenient = Config(tracker=TrackerConfig(min_loss_share=0.4))
    assert [v.case for v in rejudge(path, config=lenient).verdicts] == ["cpu-contention"]
    assert os.listdir(path.parent) == [path.name]


def test_a_range_has_its_own_verdicts_and_its_own_part_of_the_cost(path):
    with Recorder(path) as recorder:
        recorder.play(100, CALM).play(200, THROTTLED).play(100, CALM)
    assert (cases(path, 1, 95), cases(path, 290, 310), cases(path, 303, 400)) == ([], ["cpu-quota"], [])
    part = read_excerpt(path, Range(at(251), at(350))).answer
    (verdict,), (job,) = part.verdicts, part.signals.jobs
    assert (verdict.state, verdict.lost.seconds, job.lost_s, job.watched_s) == ("closed", 60, 15, 100)
    assert job.ledger.quota == pytest.approx(0.15, abs=0.002) and "cpu-contention" in part.ruled_out
    assert_one_line(stallwatch("analyze", path, "--since", at(500)), 1, "no data since", "runs from", "UTC")
    assert_one_line(stallwatch("analyze", path, "--since", at(90), "--until", at(80)), 1, "before it begins")
    assert_one_line(stallwatch("analyze", path, "--pid", 5), 1, "pid:5 was no job", "slurm:8812")
    assert answer("analyze", path, "--pid", 70)["status"] == 3


def test_calm_times_turn_coarse_and_an_incident_keeps_the_minute_before_it(path):
    busy = profile((10, "spin"))
    with Recorder(path, budget=StoreConfig(calm_detail_hours=0)) as recorder:
        recorder.play(600, CALM, busy).play(30, THROTTLED, busy).play(600, CALM, busy)
    kept = set(detailed(path))
    assert kept >= {*range(540, 640), *range(1110, 1231)} and not kept & {*range(1, 400), *range(700, 1000)}
    coarse = read_excerpt(path, Range(at(61), at(180)), profiles=True)
    assert (coarse.answer.period.watched_s, coarse.answer.period.detailed_s) == (120, 0)
    assert (
        coarse.on_cpu == {"python;spin": 120 * 10 * round(1e6 / 99)}
        and coarse.answer.signals.jobs[0].ledger.running == 1
    )
    with pytest.raises(StallwatchError, match="only digests"):
        rejudge(path, Range(at(61), at(180)))


def test_a_chronic_verdict_cannot_eat_the_budget(path):
    with Recorder(path, budget=StoreConfig(max_mib=1.2)) as recorder:
        recorder.play(70, CALM, bulk).play(20, THROTTLED, bulk).play(200, CALM, bulk)
        for _ in range(25):
            recorder.play(100, CROWDED, bulk).ask()
            assert sum(file.stat().st_size for file in path.parent.iterdir()) <= 1.2 * 2**20
    kept = set(detailed(path))
    assert kept >= {*range(10, 90), *range(230, 400), 2790} and 1500 not in kept
    assert cases(path, 1500, 1510) == ["cpu-contention"]


def test_age_is_watched_time_and_a_pin_outlasts_it(path):
    budget = StoreConfig(keep_days=300 / 86400, max_mib=1)
    with Recorder(path, budget=budget) as recorder:
        recorder.play(300, CALM).play(20, THROTTLED).play(20, CALM)
        (verdict,) = recorder.given
        (pin,) = recorder.ask(lambda database: pins.add_pin(database, wire.AddPin("review", verdict), budget))
        recorder.offset_s = 400 * 86400
        recorder.play(70, CALM).ask()
        assert 130 in detailed(path)
        recorder.play(500, CALM, bulk).ask()
        assert set(detailed(path)) >= set(range(240, 340)) and not {100, 450} & set(detailed(path))
        assert cases(path) == ["cpu-quota"] and recorder.ask(pins.list_pins)[0].reason == "review"
        with pytest.raises(StallwatchError, match="over half"):
            recorder.ask(lambda database: pins.add_pin(database, wire.AddPin(since=0), StoreConfig(max_mib=0.3)))
        assert recorder.ask(lambda database: pins.remove_pin(database, pin.id)) == ()
        recorder.play(70, CALM)
    assert cases(path) == []


def test_a_clock_step_and_a_reboot_keep_the_order(path):
    with Recorder(path) as recorder:
        recorder.play(100, CALM).play(20, THROTTLED).offset_s = -3600
        recorder.play(20, THROTTLED).play(30, CALM)
    with Recorder(path, boot="second") as recorder:
        recorder.offset_s = 500
        recorder.play(30, CROWDED)
    whole = read_excerpt(path).answer
    assert detailed(path) == [*range(1, 171), *range(1, 31)] and whole.period.watched_s == 200
    assert [(one.kind, one.until) for one in whole.period.breaks] == [("clock step", at(-3479)), ("reboot", at(501))]
    assert [(v.case, v.lost.seconds) for v in whole.verdicts] == [("cpu-contention", 15), ("cpu-quota", 12)]
    assert cases(path, -3479, -3470) == cases(path, 110, 120) == ["cpu-quota"] and cases(path, 10, 90) == []


def test_a_copy_taken_at_any_moment_lacks_at_most_five_seconds(path, tmp_path):
    with Recorder(path) as recorder:
        for second in range(55, 70):
            recorder.play(second - recorder.second, THROTTLED).store.ask(sqlite3.Connection.commit).result()
            (crashed := tmp_path / str(second)).mkdir()
            for file in tmp_path.glob("stallwatch.db*"):
                shutil.copy(file, crashed)
            assert second - 4 <= detailed(crashed)[-1] and cases(crashed) == ["cpu-quota"]
    with Recorder(crashed / path.name, second=100) as recorder:
        recorder.play(5, CALM)
    assert [one.kind for one in read_excerpt(crashed).answer.period.breaks] == ["gap"]


def test_files_that_are_no_recording_get_one_line(tmp_path):
    path = tmp_path / "job.rec"
    assert_one_line(stallwatch("analyze", path), 1, path, "no such file")
    assert_one_line(stallwatch("analyze", tmp_path), 1, "no files")
    with Recorder(path):
        pass
    assert_one_line(stallwatch("analyze", path), 1, "no samples")
    with Recorder(path) as recorder:
        recorder.play(130, THROTTLED, bulk)
    whole = path.read_bytes()
    newer = whole[:60] + (2).to_bytes(4, "big") + whole[64:]
    broken = ((b"", "empty"), (b"notes", "stallwatch"), (whole[:-9000], "cut short"), (whole[:-1], "cut short"))
    others = (["flame"], ["top"], ["report"], ["diff", path], ["export", "-o", tmp_path / "out"])
    for index, (data, phrase) in enumerate((*broken, (whole[:40], "cut short"), (newer, "upgrade"))):
        path.write_bytes(data)
        for command in (["analyze"], others[index % len(others)], others[(index + 2) % len(others)]):
            assert_one_line(stallwatch(*command, path), 1, path, phrase)
    assert os.listdir(tmp_path) == [path.name]


def test_a_file_that_is_no_store_is_set_aside(path):
    with Recorder(path) as recorder:
        recorder.play(100, CALM, bulk)
    path.write_bytes(damaged := b"damaged")
    with Recorder(path) as recorder:
        recorder.play(5, CALM)
    assert [aside.read_bytes() for aside in path.parent.glob("*.damaged-*")] == [damaged]
    assert detailed(path) == [1, 2, 3, 4, 5]


def test_damage_found_while_writing_sets_it_aside_too(path):
    with Recorder(path) as recorder:
        recorder.play(10, CALM).ask(lambda database: database.executescript("DROP TABLE details"))
        recorder.play(10, CALM)
    assert detailed(path) == list(range(1, 21)) and list(path.parent.glob("*.damaged-*"))


def test_one_damaged_minute_costs_only_that_minute(path):
    with Recorder(path) as recorder:
        recorder.play(180, THROTTLED)
    spoil = "UPDATE digests SET digest = x'00' WHERE segment < 3; UPDATE details SET ticks = x'00' WHERE segment > 1"
    sqlite3.connect(path).executescript(spoil).connection.close()
    period = read_excerpt(path, profiles=True).answer.period
    assert period.watched_s == 120 and [(one.kind, one.since) for one in period.breaks] == [("damage", at(61))]


def test_a_newer_store_is_left_alone(path):
    with Recorder(path):
        pass
    sqlite3.connect(path).executescript("PRAGMA user_version = 2").connection.close()
    before = path.read_bytes()
    with pytest.raises(StallwatchError, match="upgrade"):
        Recorder(path, budget=StoreConfig())
    assert path.read_bytes() == before


def test_samples_wait_while_the_disk_is_full(path):
    with Recorder(path) as recorder:
        recorder.ask(lambda database: database.execute("PRAGMA max_page_count = 1").fetchall())
        recorder.play(130, THROTTLED, bulk).ask()
        assert "full" in recorder.store.error
        recorder.ask(lambda database: database.execute("PRAGMA max_page_count = 100000").fetchall())
        recorder.play(10, CALM)
    assert detailed(path) == list(range(1, 141)) and cases(path) == ["cpu-quota"]


@pytest.mark.parametrize("new_job_every_s", [60, 9999])
def test_an_incident_under_a_chronic_verdict_keeps_its_minutes(path, new_job_every_s):
    def jobs(*others):
        (throttled,) = job(rank(pid=5, running=0.7, quota=0.3)).jobs
        return lambda: Jobs(jobs=(replace(throttled, id=f"pid:{recorder.second // new_job_every_s}"), *others))

    with Recorder(path, budget=StoreConfig(max_mib=1.6)) as recorder:
        recorder.play(300, jobs(), bulk).play(300, jobs(*CROWDED.jobs), bulk).play(1800, jobs(), bulk)
    assert set(detailed(path)) >= set(range(240, 600)) and 1200 not in detailed(path)


def test_a_stall_that_goes_on_after_the_clock_went_back_is_in_that_range(path):
    with Recorder(path) as recorder:
        recorder.play(20, THROTTLED).offset_s = -3600
        recorder.play(100, THROTTLED)
    assert cases(path, -3550, -3500) == ["cpu-quota"]


def test_it_starts_while_the_store_is_being_read_and_begins_anew_if_that_is_removed(path):
    with Recorder(path) as recorder:
        recorder.play(5, CALM)
    with open_history(path):
        recorder = Recorder(path, budget=StoreConfig(), second=5)
        assert "locked" in recorder.store.error
    with recorder:
        recorder.play(5, CALM).ask()
        assert detailed(path) == list(range(1, 11))
        for file in path.parent.iterdir():
            file.unlink()
        recorder.play(5, CALM)
    assert detailed(path) == list(range(6, 16))


def test_no_damaged_byte_of_a_recording_changes_its_answer_unnoticed(tmp_path):
    with Recorder(path := tmp_path / "job.rec") as recorder:
        recorder.play(70, THROTTLED).play(20, CALM)
    whole, right = path.read_bytes(), read_excerpt(path).answer
    starts = [whole.index(mark) for mark in (b"first", next(iter(recorder.given)).encode() + b"\2")]
    refused = 0
    for offset in (start + step for start in starts for step in range(60)):
        path.write_bytes(whole[:offset] + bytes([whole[offset] ^ 0x10]) + whole[offset + 1 :])
        try:
            assert read_excerpt(path).answer == right
        except StallwatchError:
            refused += 1
    assert refused > 30


def test_a_segment_can_be_read_after_every_piece():
    packer, blob = TickPacker(), b""
    for second in range(1, 60):
        blob += packer.piece([Tick(frame=frame(second, Iommu(source="x" * 20_011, groups={})))], last=False)
        assert len(unpack_ticks(blob)) == second
