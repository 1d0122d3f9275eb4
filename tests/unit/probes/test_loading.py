"""When a server counts as ready, and where it has read from, on simulated looks."""

from collections import Counter

import pytest

from stallwatch.probes.servers.loading import Look, start_of

MIB = 1 << 20
IDLE, LISTENS = {}, {"ports": {8000}}
SERVES = LISTENS | {"served": True}
DISK = {"storage": 100, "files": 100, "waits": {("disk", ""): 0.9}}


def started(*phases, age_s=1.0, mib=0):
    """A phase is a number of seconds, and what the job does in each. It has read `mib` before the first look."""
    looks = [Look(age_s, mib * MIB, mib * MIB, mib * MIB, frozenset(phases[0][1].get("ports", ())))]
    for each in (each for seconds, each in phases for _ in range(seconds)):
        last, fetched, read = looks[-1], each.get("storage", 0) * MIB, each.get("files", 0) * MIB
        totals = last.storage_bytes + fetched, last.file_bytes + read, last.resident_bytes + read
        seen = frozenset(each.get("ports", ())), each.get("served", False), each.get("waits", {}), True
        looks.append(Look(last.age_s + 1, *totals, *seen, Counter(vda=fetched) + Counter()))
    return start_of("job", looks, (8000,))


def test_the_wait_for_a_first_request_is_no_part_of_the_start():
    start = started((20, DISK), (9, IDLE), (600, LISTENS), (1, SERVES | DISK))
    assert (start.seconds, start.read_bytes, start.source, start.disks) == (30.5, 2000 * MIB, "disk", ("vda",))
    assert (start.bytes_per_s, start.read_s, start.waited_s) == (100 * MIB, 20, 18)


def test_a_port_of_its_engine_does_not_end_it():
    assert started((1, IDLE), (20, DISK | {"ports": {29500}}), (1, SERVES)).seconds == 22.5


def test_one_that_listens_first_is_ready_when_it_has_read():
    part = LISTENS | {"storage": 30, "files": 30}
    assert started((20, DISK | LISTENS), (1, part), (9, LISTENS), (5, DISK | LISTENS), (1, SERVES)).seconds == 21.3


def test_what_it_reads_for_requests_is_not_counted():
    assert started((5, DISK), (1, LISTENS), (1, LISTENS), (30, DISK | SERVES)).read_bytes == 500 * MIB


@pytest.mark.parametrize(
    ("phase", "source", "mount"),
    [
        ({"files": 100}, "page cache", None),
        ({"files": 100, "waits": {("FUSE", "/models"): 0.9}}, "FUSE", "/models"),
        ({"files": 100, "storage": 100, "waits": {("NFS", "/models"): 0.9, ("disk", ""): 0.01}}, "NFS", "/models"),
    ],
)
def test_where_it_read_from(phase, source, mount):
    start = started((10, phase), (1, SERVES))
    assert (start.source, start.mount, start.disks, start.bytes_per_s) == (source, mount, (), 100 * MIB)


def test_its_libraries_are_not_taken_for_what_it_read_from_fuse():
    start = started((2, {"files": 300}), (10, {"files": 5, "waits": {("FUSE", "/models"): 1.0}}), (1, SERVES), mib=40)
    assert (start.read_bytes, start.bytes_per_s, start.read_s) == (50 * MIB, 5 * MIB, 10)


def test_a_daemon_that_came_during_the_start_does_not_say_how_long_the_reading_took():
    start = started((5, DISK | LISTENS), (2, LISTENS), (1, SERVES), age_s=60, mib=5000)
    assert (start.seconds, start.unwatched_s, start.read_bytes, start.read_s) == (65, 60, 5500 * MIB, None)


@pytest.mark.parametrize("phase", [LISTENS, DISK | LISTENS, DISK | SERVES])
def test_a_daemon_that_came_after_it_says_nothing(phase):
    assert started((5, phase), (1, SERVES), age_s=900, mib=5000) is None


def test_a_trickle_after_the_model_was_loaded_is_not_its_speed():
    start = started((1, {"storage": 5, "files": 5}), (1, SERVES), age_s=14, mib=680)
    assert (start.read_bytes, start.bytes_per_s) == (685 * MIB, None)
