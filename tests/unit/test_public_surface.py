"""What users' programs and stored data depend on stays as `tests/golden/` and `tests/recordings/` have it."""

import json
import re
import sqlite3
import subprocess
import sys
from contextlib import closing

import msgspec
import pytest

from stallwatch.daemon.history.reader import open_history
from stallwatch.daemon.history.storefile import inflate
from support.command import PROJECT, answer, stallwatch
from support.surface import GOLDEN, PARTS, Shapes

# The first release wrote this history. Its values are made up, and set every field of all 27 types of sample.
EVERY_SAMPLE = PROJECT / "tests/recordings/format-1-every-sample.rec"


@pytest.fixture(scope="module")
def described(tmp_path_factory):
    """A new process writes the files, since click's help depends on how a command was first called."""
    folder = tmp_path_factory.mktemp("golden")
    subprocess.run([sys.executable, "-m", "support.surface", folder], cwd=PROJECT / "tests", check=True)
    return folder


@pytest.mark.parametrize("name", PARTS)
def test_it_matches_its_golden_file(name, described):
    hint = "After an addition, run `make golden`. A line that is changed or gone breaks users' programs or data."
    found, golden = (described / name).read_text().splitlines(), (GOLDEN / name).read_text().splitlines()
    if name == "config.txt":  # a new case or probe brings keys of its own, and needs no change here
        found = [line for line in found if line in golden]
    assert found == golden, hint


def test_a_shape_changes_with_a_field_or_a_tag_but_not_with_a_class_name():
    def shape(name="Disk", field=("size", int, 0), tag=None):
        return Shapes().add({"disks": tuple[msgspec.defstruct(name, [field], tag=tag), ...]})

    assert shape() == shape("Drive") == ["disks: list of (object)", "disks[].size: int = 0"]
    assert shape() not in [shape(field=one) for one in (("bytes", int, 0), ("size", float, 0), ("size", int, 1))]
    assert shape(tag=True) != shape("Drive", tag=True)


def stored_samples(path):
    with closing(sqlite3.connect(f"file:{path}?immutable=1", uri=True)) as database:
        ticks = inflate(b"".join(blob for (blob,) in database.execute("SELECT ticks FROM details ORDER BY id")))
    return [sample for line in ticks.splitlines() for sample in json.loads(line)["frame"]["samples"]]


def test_every_field_of_every_released_sample_is_read():
    with open_history(EVERY_SAMPLE) as history:
        read = [one for segment in history.segments for tick in history.ticks(segment) for one in tick.frame.samples]
    stored = stored_samples(EVERY_SAMPLE)
    assert json.loads(msgspec.json.encode(read)) == stored
    assert len({sample["type"] for sample in stored}) == 27


def test_the_commands_open_every_released_sample(tmp_path):
    result = answer("analyze", EVERY_SAMPLE)
    assert result["verdicts"] and result["period"]["breaks"] == []
    assert answer("analyze", EVERY_SAMPLE, "--rejudge")["verdicts"]
    assert stallwatch("report", EVERY_SAMPLE, "-o", tmp_path / "page.html").returncode == 0
    stallwatch("export", EVERY_SAMPLE, "-o", copy := tmp_path / "copy.rec")
    assert stored_samples(copy) == stored_samples(EVERY_SAMPLE)
    stallwatch("export", EVERY_SAMPLE, "--redact", "-o", redacted := tmp_path / "redacted.rec")
    private = r"some-(?:cgroup|path|serial|server|pod|namespace|python)\b"
    assert re.search(private, str(stored_samples(copy))) and not re.findall(private, str(stored_samples(redacted)))
