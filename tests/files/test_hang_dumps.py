"""`collective-hang` from Flight Recorder's dumps, simulated and real."""

import gzip
import json
import pickle
import tarfile

import pytest

from stallwatch import StallwatchError
from support import job_files as job
from support.command import shared
from support.files import analyzed, ends
from support.job_files import blamed, call, done, dump, dumps, saved, waiting

WAITS, IDLE = waiting(9), done(8, 5)
PAIRS = [(0, 1), (2, 3), (1, 2)]


def gloo(last, **options):
    return [*done(last - 1, backend="gloo"), call(last, backend="gloo", **options)]


def opened(*numbers, **options):
    return [call(number, state="scheduled", **options) for number in numbers]


HANGS = {
    "a rank that has not entered": (dumps(WAITS, WAITS, IDLE, WAITS), [2], "Rank 2 has not entered it"),
    "as JSON": (dumps(WAITS, IDLE, WAITS, WAITS, as_json=True), [1], "Ranks 0, 2-3 wait in all-reduce 9"),
    "pickled again by Python": (dumps(IDLE, WAITS, protocol=5), [0], "Rank 1 waits in all-reduce 9"),
    "its dump has no entries": (dumps(WAITS, WAITS, WAITS, []), [3], "Rank 3 has not entered it"),
    "its dump is missing": (dumps(WAITS, WAITS, WAITS, None), [3], "Only rank 3 has left no dump"),
    "its file is empty": (dumps(None, WAITS, WAITS, WAITS) | {"trace_0": b""}, [0], "left no dump"),
    "a waiter's dump is missing": (dumps(WAITS, None, IDLE, WAITS), [2], "Nothing shows rank 1"),
    "most dumps are missing": (dumps(WAITS, WAITS, *[None] * 6), [], "so none can be blamed"),
    "all inside": (dumps(*[WAITS] * 4), [], "points to the fabric"),
    "all inside an all-to-all": (dumps(*(waiting(9, "all_to_all", size=size) for size in (5, 5, 7))), [], "fabric"),
    "another collective": (dumps(WAITS, waiting(9, "broadcast"), WAITS), [1], "Rank 1 called broadcast 9 instead"),
    "another size": (dumps(WAITS, WAITS, waiting(9, size=8)), [2], "called all-reduce 9 of 8 Float elements"),
    "another type": (dumps(waiting(9, input_dtypes=["Half"]), WAITS, WAITS), [0], "1,024 Half elements"),
    "a broadcast that it could finish alone": (
        dumps([*IDLE, call(9, "broadcast"), *opened(10)], WAITS, WAITS),
        [0],
        "called broadcast 9",
    ),
    "two ranks that disagree": (dumps(WAITS, waiting(9, "broadcast")), [], "broadcast 9"),
    "a GPU that has not begun": (
        dumps(WAITS, *[[*IDLE, call(9, state="started")]] * 3),
        [0],
        "its GPU has not begun it",
    ),
    "a GPU that finishes nothing": (
        dumps(WAITS, WAITS, [*done(5, 3), *opened(6, 7, 8)], WAITS),
        [2],
        "Rank 2 has not finished all-reduce 6",
    ),
    "a rank that came after the timeout": (dumps(WAITS, waiting(9, at_s=630), WAITS), [1], "after the timeout"),
    "a chain over three groups": (
        dumps(waiting(9, group="1"), waiting(4, group="3"), waiting(6, group="2"), done(5, group="2"), groups=PAIRS),
        [3],
        "Ranks 0-1 wait in other calls",
    ),
    "a chain that ends in the fabric": (
        dumps(waiting(9, group="1"), waiting(4, group="3"), waiting(4, group="3"), IDLE, groups=PAIRS),
        [],
        "Ranks 1-2 wait in all-reduce 4 of group 3",
    ),
    "a pipeline": (
        dumps(opened(3, name="recv 0<-1", group="1"), opened(3, name="recv 0<-1", group="3"), [], [], groups=PAIRS),
        [2],
        "Rank 1 waits in a receive",
    ),
    "groups in another order": (
        dumps(WAITS, WAITS, WAITS, [*IDLE, *opened(1, group="1")], groups=[range(4)]),
        [3],
        "Rank 3 waits for them in all-reduce 1 of group 1",
    ),
    "gloo, during the hang": (dumps(*[waiting(6, backend="gloo")] * 2, gloo(5)), [2], "not entered"),
    "gloo, which lists no ranks, and the last file is empty": (
        {f"t{rank}": dump(waiting(6, backend="gloo"), 0) for rank in (0, 1)} | {"t2": b""},
        [2],
        "left no dump",
    ),
    "gloo, after its timeout": (dumps(gloo(6), gloo(5), gloo(6)), [1], "not entered"),
    "gloo, after a mismatch": (dumps(gloo(6), gloo(6), gloo(6, name="broadcast")), [2], "broadcast 6"),
}
BATCH = [*opened(4, name="send 0->1"), *opened(4, name="recv 0<-1"), call(4, "coalesced")]
HEALTHY = {
    "all completed": (dumps(*[IDLE] * 4), "ruled out"),
    "all-to-alls of unequal sizes": (dumps(*([call(1, "all_to_all", size=size)] for size in (1, 2, 3))), "ruled out"),
    "gloo": (dumps(*[gloo(6)] * 3), "unchecked"),
    "gloo, at different steps": (dumps(gloo(6), gloo(9), gloo(12)), "unchecked"),
    "taken at different steps": (dumps(waiting(9), waiting(40), done(70, 60)), "ruled out"),
    "the sends of a finished batch": (dumps(BATCH, BATCH), "ruled out"),
    "one rank a moment behind": (dumps(WAITS, done(9), done(9), done(9)), "unchecked"),
    "one rank a moment ahead": (dumps(WAITS, IDLE, IDLE, IDLE), "unchecked"),
    "in two calls that follow each other": (dumps(WAITS, waiting(10), waiting(10), done(9)), "unchecked"),
    "in a group whose members are unknown": (dumps(*[waiting(9, group="1")] * 2, IDLE), "unchecked"),
    "one dump alone": ({"trace_0": dump(WAITS)}, "unchecked"),
    "a dump is missing": (dumps(IDLE, IDLE, None), "unchecked"),
}


@pytest.mark.parametrize("name", HANGS)
def test_a_hang(tmp_path, name):
    files, ranks, words = HANGS[name]
    result = saved(tmp_path, files)
    assert blamed(result) == {"collective-hang": ranks}
    assert words in result.verdicts[0].summary


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_job(tmp_path, name):
    files, end = HEALTHY[name]
    assert ends(saved(tmp_path, files))["collective-hang"] == end


def test_the_jobs_own_line_is_named(tmp_path):
    paths = ("/v/site-packages/torch/distributed/distributed_c10d.py", "/code/train.py")
    frames = [
        {"name": name, "filename": path, "line": 7} for name, path in zip(("all_reduce", "step"), paths, strict=True)
    ]
    (verdict,) = saved(tmp_path, dumps(waiting(9, frames=frames), IDLE)).verdicts
    assert "all-reduce 9, in step (code/train.py:7)" in verdict.summary


def test_the_format_of_pytorch_2_2_and_counters_alone(tmp_path):
    def old(last, state):
        entry = {"pg_id": 0, "seq_id": last, "profiling_name": "nccl:all_reduce", "state": state}
        return pickle.dumps({"version": "1.1", "entries": [entry]}, 2)

    def counters(enqueued):
        status = {"last_enqueued_collective": str(enqueued), "last_completed_collective": "8"}
        return json.dumps({"pg_config": {"0": {"ranks": "[]"}}, "pg_status": {"0": status}, "version": "2.4"})

    files = {"t0": old(9, "scheduled"), "t1": old(8, "completed"), "t2": old(9, "started")}
    assert blamed(saved(tmp_path / "a", files)) == {"collective-hang": [1]}
    files = {f"t{rank}.json": counters(8 if rank == 2 else 9) for rank in range(3)}
    assert blamed(saved(tmp_path / "b", files)) == {"collective-hang": [2]}


def test_a_jobs_dumps_in_a_folder_for_each_node_are_one_job_and_two_jobs_stay_two(tmp_path):
    hung = dumps(WAITS, WAITS, None, WAITS)
    files = {f"hung/gpu{rank // 2}/{name}": data for rank, (name, data) in enumerate(hung.items())}
    assert blamed(saved(tmp_path, files)) == {"collective-hang": [2]}
    assert blamed(saved(tmp_path, {f"well/{name}": data for name, data in dumps(*[IDLE] * 4).items()})) == {
        "collective-hang": [2]
    }


def test_dumps_as_people_save_them(tmp_path):
    files = dumps(WAITS, WAITS, IDLE, WAITS, as_json=True)
    texts = [json.dumps(json.loads(data), indent=1).replace("\n", "\r\n") for data in files.values()]
    files = {
        "rank0.json": texts[0].encode("utf-8-sig"),
        "rank_1/dump.json": texts[1].encode("utf-16"),
        "job77_2.pkl.gz": gzip.compress(dump(IDLE)),
        "host7-rank3-pid4711.txt": f"$ curl -X POST worker/handler/fr_trace_json\n{texts[3]}\n$ \n",
    }
    assert blamed(saved(tmp_path / "job", files)) == {"collective-hang": [2]}
    with tarfile.open(tmp_path / "job.tar.gz", "w:gz") as archive:
        archive.add(tmp_path / "job", "job")
    assert blamed(analyzed(tmp_path / "job.tar.gz")) == {"collective-hang": [2]}


def test_a_log_and_stacks_add_to_dumps(tmp_path):
    log = job.timeouts(0, 1, 3, number=9) + job.torchrun({0: -6})
    stacks = {"rank2.txt": job.stack(job.IN_LOCK)}
    (verdict,) = saved(tmp_path, dumps(WAITS, WAITS, IDLE, WAITS) | stacks | {"train.log": log}).verdicts
    assert (verdict.ranks, verdict.hosts) == ((2,), ("gpu17",))
    assert "Rank 2 is blocked in evict (cache.py:88)" in verdict.summary and "one moment" not in verdict.remedy


def test_the_watchdogs_abort_of_a_waiting_rank_is_no_crash(tmp_path):
    result = saved(tmp_path, dumps(WAITS, WAITS, IDLE, WAITS) | {"log": job.torchrun({1: -6})})
    assert blamed(result) == {"collective-hang": [2]}


def test_a_crash_explains_the_waits_in_the_dumps(tmp_path):
    result = saved(tmp_path, dumps(WAITS, WAITS, None, WAITS) | {"log": job.traceback("KeyError: 'a'", 2)})
    assert blamed(result) == {"rank-crash": [2]}
    assert [(one.case, one.explained_by) for one in result.explained] == [("collective-hang", "rank-crash")]


def test_two_thousand_ranks(tmp_path):
    files = dict.fromkeys((f"trace_{rank}" for rank in range(2048)), dump(WAITS, 2048))
    assert blamed(saved(tmp_path, files | {"trace_1777": dump(IDLE, 2048)})) == {"collective-hang": [1777]}


class Runs:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


HEAD = b"\x80\x02}(X\x07\0\0\0versionX\x09\0\0\0pg_config"
REFUSED = {
    "a memo of 32 GiB": (HEAD + b"r\xff\xff\xff\x7fu.", "more than plain data"),
    "a tuple a million deep, as a key": (HEAD + b")" + b"N\x86" * 10**5 + b"Nu.", "damaged"),
    "a string longer than the file": (HEAD + b"X\xff\xff\xff\x7fu.", "cut off"),
    "millions of lists": (HEAD + b"]" * 4_000_000, "lists and dicts"),
    "too large": (HEAD + bytes(33 << 20), "32 MiB"),
    "cut off": (dump(WAITS)[:-40], "cut off"),
    "cut-off JSON": (dump(WAITS, as_json=True)[:-40], "cut off"),
    "a count that is no number": (dump([call(1, collective_seq_id="many")]), "collective_seq_id"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_bad_dump_is_refused_with_the_reason(tmp_path, name):
    with pytest.raises(StallwatchError, match=REFUSED[name][1]):
        saved(tmp_path, {"trace_0": REFUSED[name][0]})


def test_a_pickle_is_never_run(tmp_path):
    with pytest.raises(StallwatchError, match="more than plain data"):
        saved(tmp_path, {"trace_0": dump([Runs(tmp_path / "ran")])})
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(("name", "words"), [("trace", "end the name with the rank"), ("trace_9", "has 4 ranks")])
def test_a_name_that_gives_no_rank(tmp_path, name, words):
    with pytest.raises(StallwatchError, match=words):
        saved(tmp_path, {name: dump(WAITS)})


@pytest.mark.parametrize(("name", "culprits"), [("a", [9, 14]), ("b", [12, 14])])
def test_a_real_job_with_and_without_the_dumps_of_its_culprits(name, culprits):
    paths = {rank: shared(f"field/real/dumps-16-ranks-{name}/_dump_{rank}") for rank in range(16)}
    for left_out in ([], culprits, [3], [13]):
        given = (path for rank, path in paths.items() if rank not in left_out)
        ranks = blamed(analyzed(*given))["collective-hang"]
        assert ranks == culprits, left_out
