"""Hangs from the simulated reports of NCCL's RAS, and from simulated dumps of py-spy."""

import pytest

from support import job_files as job
from support.files import ends, of_texts
from support.job_files import IN_ALL_REDUCE, behind, blamed, labelled, ras, ras_json, saved, stack, stacks
from support.wrappers import FINISHES, PREFIXES

AHEAD = (
    "#0-0 (ab12) MISMATCH\n  Communicator ranks have different collective operation counts\n"
    "  14 ranks have launched up to operation {}\n  2 ranks have launched up to operation {}\n"
    f"  Rank 12 -- {job.process(12)}\n  Rank 13 -- {job.process(13)}"
)
SILENT = "INCOMPLETE\n  Missing communicator data from 1 job process\n  Process 511 on node 10.0.0.2 managing GPU 3"
DEAD = "DEAD\n  1 job process is considered dead\n  Process 511 on node 10.0.0.2 managing GPU 3"
MISSING = "#0-0 (ab12) INCOMPLETE\n  Missing communicator data from 1 rank\n  "
EVEN = dict.fromkeys(range(4), 70)
CHAIN = EVEN, {0: 9, 1: 8}, {1: 5, 3: 4}


def twice(*communicators, apart_s=60):
    return ras_json(*communicators), ras_json(*communicators, second=apart_s)


REPORTS = {
    "one rank behind": ([ras(behind(11)) * 2], {"collective-hang": [11]}),
    "in two files": ([ras(behind(11))] * 2, {"collective-hang": [11]}),
    "two behind": ([ras(AHEAD.format(71, 70))] * 2, {"collective-hang": [12, 13]}),
    "two ahead": ([ras(AHEAD.format(70, 71))] * 2, {"collective-hang": []}),
    "in a subgroup, whose ranks are not the job's": (
        [ras(behind(3, others=7, of_job=11), size=8)] * 2,
        {"collective-hang": []},
    ),
    "it does not answer": ([ras(SILENT, f"{MISSING}Rank 11 -- {job.process(11)}")] * 2, {"collective-hang": [11]}),
    "it is dead": ([ras(DEAD, f"{MISSING}The missing rank: 11")], {"rank-crash": [11]}),
    "JSON": (twice(EVEN | {2: 69}), {"collective-hang": [2]}),
    "JSON, a chain": (["".join(twice(*CHAIN))], {"collective-hang": [3]}),
    "JSON, dead": ([ras_json(EVEN | {1: "considered_dead"})], {"rank-crash": [1]}),
    "one report": ([ras(behind(11))], "unchecked"),
    "one report in which it does not answer": ([ras_json(EVEN | {1: "unresponsive"})], "unchecked"),
    "counts that rise": ([ras(behind(11)) + ras(behind(11, 900))], "ruled out"),
    "it has caught up": ([ras(behind(11)) * 2 + ras()], "ruled out"),
    "all is level": (twice(EVEN), "unchecked"),
    "a second apart": (twice(EVEN | {2: 69}, apart_s=1), "unchecked"),
    "another communicator goes on": (
        [ras_json(*CHAIN), ras_json(dict.fromkeys(EVEN, 99), *CHAIN[1:], second=60)],
        "ruled out",
    ),
}
SERVER = ("select (selectors.py:468)", "run_forever (asyncio/base_events.py:607)", "<module> (serve.py:9)")
DEBUGGER = ("cmdloop (cmd.py:126)", "interaction (pdb.py:357)", *job.LOOP)
JOINING = ("init_process_group (torch/distributed/distributed_c10d.py:1300)", "<module> (train.py:12)")
WAITERS = [IN_ALL_REDUCE] * 3
STACKS = {
    "a loader": (stacks(job.IN_LOADER, *WAITERS), {"collective-hang": [0]}),
    "JSON": (stacks(*WAITERS, job.IN_LOCK, write=job.stack_json), {"collective-hang": [3]}),
    "the others wait for gradients": (stacks(job.IN_BACKWARD, job.IN_LOCK, job.IN_BACKWARD), {"collective-hang": [1]}),
    "another collective": (stacks(*WAITERS, job.IN_BROADCAST), {"collective-hang": [3]}),
    "the others spin in their own line": (stacks(*[list(job.LOOP)] * 3, job.IN_LOADER), {"collective-hang": [3]}),
    "all spin in their own line": (stacks(*[list(job.LOOP)] * 3, looks=2), "unchecked"),
    "all inside": (stacks(*WAITERS), {"collective-hang": []}),
    "a rank that runs on the spot": (stacks(*WAITERS, list(job.IN_LOCK), looks=2), {"collective-hang": [3]}),
    "a rank that runs": (stacks(*WAITERS, list(job.IN_FORWARD)), "unchecked"),
    "a checkpoint": (stacks(job.IN_SAVE, *WAITERS, looks=2), "unchecked"),
    "a debugger": (stacks(DEBUGGER, *WAITERS, looks=2), "unchecked"),
    "a job that runs": (
        stacks(job.IN_BACKWARD, list(job.IN_FORWARD), job.IN_LOADER, list(job.IN_FORWARD)),
        "unchecked",
    ),
    "all in the backward pass": (stacks(*[job.IN_BACKWARD] * 3), "unchecked"),
    "a dead loader": (stacks(job.IN_LOADER, looks=2), {"job-hang": [0]}),
    "one look at a loader": (stacks(job.IN_LOADER), "unchecked"),
    "the rendezvous": (stacks(JOINING, job.IN_LOCK, JOINING, looks=2), {"job-hang": [1]}),
    "an idle server": (stacks(SERVER, looks=2), "unchecked"),
}


def assert_ends(result, expected):
    if isinstance(expected, dict):
        assert blamed(result) == expected
    else:
        assert (blamed(result), ends(result)["collective-hang"]) == ({}, expected)


@pytest.mark.parametrize("name", REPORTS)
def test_ras(tmp_path, name):
    assert_ends(of_texts(tmp_path, *REPORTS[name][0]), REPORTS[name][1])


@pytest.mark.parametrize("name", STACKS)
def test_stacks(tmp_path, name):
    assert_ends(saved(tmp_path, STACKS[name][0]), STACKS[name][1])


def test_a_rank_of_a_subgroup_is_named_by_its_process_and_host(tmp_path):
    (verdict,) = of_texts(tmp_path, ras(behind(3, others=7, of_job=11), size=8) * 2).verdicts
    assert verdict.hosts == ("10.0.0.2",) and "The rank with PID 511 has not entered it" in verdict.summary


def test_one_look_asks_for_a_second(tmp_path):
    assert "`ncclras -v`, twice" in of_texts(tmp_path, ras(behind(11))).collect
    assert "`py-spy dump --pid PID` of each rank, twice" in of_texts(tmp_path, stack(job.IN_LOADER)).collect


def test_ranks_that_have_moved_between_two_dumps_do_not_hang(tmp_path):
    before = {f"1/{name}": text for name, text in stacks(job.IN_BACKWARD, job.IN_BACKWARD, job.IN_LOADER).items()}
    after = {f"2/{name}": text for name, text in stacks(IN_ALL_REDUCE, IN_ALL_REDUCE, job.IN_LOADER).items()}
    assert_ends(saved(tmp_path, before | after), "ruled out")


@pytest.mark.parametrize(
    ("write", "ranks", "hosts"),
    [
        (lambda rank, frames: stack(frames, 700 + rank, options=f"--local-rank={rank}"), (2,), ()),
        (lambda rank, frames: f"== rank {rank} ==\n{stack(frames, 700 + rank)}", (2,), ()),
        (lambda rank, frames: labelled(f"{rank}: ", stack(frames, 700 + rank)), (2,), ()),
        (
            lambda rank, frames: labelled(
                f"gpu{rank // 2}: ", stack(frames, 700 + rank % 2, options=f"--local-rank={rank % 2}")
            ),
            (),
            ("gpu1",),
        ),
        (lambda rank, frames: stack(frames, 700 + rank), (), ()),
    ],
)
def test_the_dumps_of_all_ranks_in_one_file_beside_their_launcher_and_loaders(tmp_path, write, ranks, hosts):
    helpers = stack(("_invoke_run (api.py:9)", "launch_agent (torch/distributed/launcher/api.py:2)"), 600)
    helpers += stack(("poll (selectors.py:4)", "_worker_loop (torch/utils/data/_utils/worker.py:2)", *job.LOOP), 800)
    text = "".join(write(rank, job.IN_LOCK if rank == 2 else IN_ALL_REDUCE) for rank in range(4)) + helpers
    (verdict,) = of_texts(tmp_path, text).verdicts
    assert (verdict.ranks, verdict.hosts) == (ranks, hosts) and "is blocked in evict (cache.py:88)" in verdict.summary


@pytest.mark.parametrize(
    "text",
    [
        ras(behind(11)) * 2,
        "".join(twice(*CHAIN)),
        "".join(stack(frames, 700 + at, options=f"--rank {at}") for at, frames in enumerate((*WAITERS, job.IN_LOCK))),
        job.stack_json(job.IN_LOADER) * 2,
    ],
    ids=["RAS", "RAS as JSON", "py-spy", "py-spy as JSON"],
)
def test_a_report_under_any_wrapper(tmp_path, text):
    clean = of_texts(tmp_path, text).verdicts[0].summary
    for name, wrap in (PREFIXES | FINISHES).items():
        assert [one.summary for one in of_texts(tmp_path, wrap(text)).verdicts] == [clean], name
