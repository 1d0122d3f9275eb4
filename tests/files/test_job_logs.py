"""Hangs and crashes from the logs of jobs and their launchers, all simulated but for the field inputs."""

import pytest

from stallwatch.probes.files.intake import text as intake
from support.command import shared
from support.files import analyzed, ends, of_texts, raised
from support.job_files import (
    CUDA_OOM,
    GLOO_TIMEOUT,
    PEER_LOST,
    STEPS,
    blamed,
    dump_signal,
    labelled,
    launcher,
    saved,
    timeout,
    timeouts,
    torchrun,
    traceback,
)
from support.wrappers import FINISHES, PREFIXES, prefixed

KEY_ERROR = "KeyError: 'boxes'"
ECC = "RuntimeError: CUDA error: uncorrectable ECC error encountered"
IN_NCCL = "torch.distributed.DistBackendError: NCCL error in: a.cpp:9, internal error"
OOM_KILL = (
    "slurmstepd: error: Detected 1 oom_kill event in StepId=8812.0. Some of the step tasks have been OOM Killed.\n"
)
CANCELLED = "slurmstepd: error: *** STEP 8812.0 ON gpu17 CANCELLED AT 2026-01-05T03:11:00{} ***\n"
SIGNALLED = launcher("Received Signals.SIGTERM death signal, shutting down workers")
CHAINED = "\nDuring handling of the above exception, another exception occurred:\n\n"
SPAWN = traceback(
    "torch.multiprocessing.spawn.ProcessRaisedException: \n\n-- Process 2 terminated with the following error:"
)
DEEPSPEED = "[2026-01-05 03:11:00,123] [ERROR] [launch.py:325:sigkill_handler] ['python', 'train.py', '--local_rank=3']"
OLD_TIMEOUT = (
    "[E ProcessGroupNCCL.cpp:828] [Rank {}] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=70,"
    " OpType=BROADCAST, Timeout(ms)=1800000) ran for 1800123 milliseconds before timing out.\n"
)
STUCK = (
    "[rank3]:[F105 03:10:00.1 ProcessGroupNCCL.cpp:1169] [PG 0 Rank 3] ProcessGroupNCCL's watchdog got stuck for"
    " 480 seconds without making progress\n"
)
FINGERPRINTS = (
    "RuntimeError: Detected mismatch between collectives on ranks. Rank {} is running collective:"
    " CollectiveFingerPrint(SequenceNumber=5, OpType={}), but Rank {} is running collective:"
    " CollectiveFingerPrint(SequenceNumber=5, OpType={})"
)


def lost(*ranks):
    return "".join(traceback(PEER_LOST, rank, "all_reduce") for rank in ranks)


def srun(how, tasks="task 2", host="gpu17"):
    return f"srun: error: {host}: {tasks}: {how}\n"


CRASHES = {
    "an exception, before echoes": (
        traceback(KEY_ERROR, 2) + lost(0, 1) + torchrun({0: 1, 1: 1, 2: 1}),
        [2],
        KEY_ERROR,
    ),
    "an exception, after echoes": (
        lost(0, 1) + traceback(KEY_ERROR, 2) + torchrun({0: 1}),
        [2],
        "main (code/train.py:40)",
    ),
    "the same on all ranks": (
        "".join(traceback(KEY_ERROR, rank) for rank in (3, 0, 1, 2)) + torchrun({0: 1}),
        [3],
        "Ranks 0-2 also ended that way",
    ),
    "behind a progress bar": (lost(0) + " 9%|# | 9/99 [00:09<01:30]" + traceback(KEY_ERROR, 2), [2], "train.py:40"),
    "with no launcher": (traceback(KEY_ERROR, 5), [5], KEY_ERROR),
    "before steps that were buffered": (traceback(KEY_ERROR, 2) + STEPS + torchrun({2: 1}), [2], KEY_ERROR),
    "after one that was handled": (
        traceback("OSError: retrying", 0) + STEPS + traceback(KEY_ERROR, 2) + torchrun({2: 1}),
        [2],
        KEY_ERROR,
    ),
    "and an echo while it cleans up": (
        labelled("[rank1]: ", traceback(KEY_ERROR) + CHAINED + traceback(PEER_LOST)),
        [1],
        KEY_ERROR,
    ),
    "and its own watchdog later": (traceback(KEY_ERROR, 2) + timeouts(0, 1, 2, 3) + torchrun({0: -6}), [2], KEY_ERROR),
    "in a loader's worker": (
        labelled(
            "[rank1]: ",
            traceback("KeyError: Caught KeyError in DataLoader worker process 0.") + f"Original {traceback(KEY_ERROR)}",
        ),
        [1],
        KEY_ERROR,
    ),
    "of a name of its own": (traceback("data.BadShard: 17", 1), [1], "BadShard: 17"),
    "with no labels": (traceback(KEY_ERROR) + torchrun({1: 1}, base=8), [9], KEY_ERROR),
    "with no labels, among echoes": (
        traceback(KEY_ERROR) + traceback(PEER_LOST) + torchrun({0: 1, 2: 1}),
        [],
        "Nothing tells which rank was first",
    ),
    "under --tee": (labelled("[default1]:", traceback(KEY_ERROR)) + torchrun({1: 1}, base=4), [5], KEY_ERROR),
    "a signal": (lost(0, 1) + torchrun({0: 1, 1: 1, 3: -11}), [3], "Rank 3 was ended by SIGSEGV"),
    "a kill, and the others time out": (timeouts(0, 1, 3) + torchrun({2: -9}), [2], "SIGKILL"),
    "an abort": (torchrun({1: -6}), [1], "SIGABRT"),
    "an abort, and the others lose it": (lost(0, 2) + torchrun({0: 1, 1: -6}), [1], "SIGABRT"),
    "an abort, and another node times out": (torchrun({1: -6}) + timeouts(4, 5, 6, 7), [1], "SIGABRT"),
    "with no labels, and the others time out": (
        traceback(KEY_ERROR) + "".join(map(OLD_TIMEOUT.format, (0, 1, 3))) + torchrun({0: -6}),
        [2],
        KEY_ERROR,
    ),
    "srun reports it late": (
        lost(0)
        + srun("Exited with exit code 1", "task 0")
        + "srun: Terminating StepId=8812.0\n"
        + CANCELLED.format("")
        + srun("Bus error"),
        [2],
        "SIGBUS",
    ),
    "a status": (lost(0) + torchrun({0: 1, 2: 3}), [2], "exited with status 3"),
    "a summary that lists those it ended": (
        launcher("Sending process 100 closing signal SIGTERM") + torchrun({1: 1, 0: -9}),
        [1],
        "status 1",
    ),
    "no summary, on one node": (torchrun({2: -7}, summary=False), [2], "SIGBUS"),
    "no summary, on several": ("world_size=16\n" + torchrun({2: -7}, summary=False), [], "Local rank 2 (PID 102)"),
    "on the second node": (
        labelled("0: ", lost(0, 1) + torchrun({0: 1, 1: 1}))
        + labelled("1: ", torchrun({1: -11}, base=4, host="gpu18")),
        [5],
        "SIGSEGV",
    ),
    "another node's launcher is told to end first": (
        SIGNALLED + traceback(KEY_ERROR, 6) + torchrun({2: 1}, base=4),
        [6],
        KEY_ERROR,
    ),
    "only echoes": (lost(0, 1) + torchrun({0: 1, 1: 1}), [], "lost the connection to another rank"),
    "echoes of all but one": (lost(0, 1, 3), [2], "Only rank 2 has not reported that"),
    "NCCL fails on one rank, and the others time out": (traceback(IN_NCCL, 2) + timeouts(0, 1, 3), [2], "inside NCCL"),
    "NCCL fails on one rank": (traceback(IN_NCCL, 1) + torchrun({1: 1}), [1], "inside NCCL"),
    "spawn": (SPAWN + traceback(KEY_ERROR), [2], KEY_ERROR),
    "spawn, a signal": (
        traceback("torch.multiprocessing.spawn.ProcessExitedException: process 1 terminated with signal SIGSEGV"),
        [1],
        "SIGSEGV",
    ),
    "Lightning": (
        "[rank: 3] Child process with PID 77 terminated with code -11. Forcefully terminating\n",
        [3],
        "SIGSEGV",
    ),
    "DeepSpeed": (traceback(KEY_ERROR, 1) + f"{DEEPSPEED} exits with return code = 1\n", [1], KEY_ERROR),
    "DeepSpeed, which prints the last rank's command": (f"{DEEPSPEED} exits with return code = -9\n", [], "SIGKILL"),
    "srun": (
        srun("Segmentation fault (core dumped)") + CANCELLED.format("") + srun("Killed", "tasks 0-1,3"),
        [2],
        "SIGSEGV",
    ),
    "srun -l": (
        labelled("3: ", traceback(KEY_ERROR))
        + labelled("0: ", traceback(PEER_LOST))
        + srun("Exited with exit code 1", "tasks 0,3"),
        [3],
        KEY_ERROR,
    ),
    "srun over torchrun": (torchrun({1: -11}, base=4) + srun("Exited with exit code 1", "task 1"), [5], "SIGSEGV"),
    "a node fails": ("srun: error: Node failure on gpu18\n" + CANCELLED.format(""), [], "cannot be reached"),
    "mpirun": (
        "mpirun noticed that process rank 5 with PID 0 on node gpu17 exited on signal 11 (Segmentation fault).\n",
        [5],
        "SIGSEGV",
    ),
    "Open MPI 5": (
        "prterun noticed that process rank 5 with PID 9 on node gpu17 exited on\nsignal 9 (Killed).\n",
        [5],
        "SIGKILL",
    ),
    "mpirun, a status": (
        traceback(KEY_ERROR) + "the job to be terminated.\n\n  Process name: [[6341,1],7]\n  Exit code:    1\n",
        [7],
        KEY_ERROR,
    ),
    "mpirun names a rank that only followed": (
        labelled("[1,3]<stderr>:", traceback(KEY_ERROR))
        + labelled("[1,0]<stderr>:", traceback(PEER_LOST))
        + "  Process name: [[6341,1],0]\n",
        [3],
        KEY_ERROR,
    ),
    "Intel MPI": (
        "".join(
            f"=   RANK {at} PID 7{at} RUNNING AT gpu17\n=   KILLED BY SIGNAL: {code} (x)\n"
            for at, code in enumerate((9, 11, 9))
        ),
        [1],
        "SIGSEGV",
    ),
}
HANGS = {
    "the first rank is silent": (timeouts(1, 2, 3) + torchrun({2: -6}), [0], "Only rank 0 has reported no timeout"),
    "the last rank is silent": (timeouts(0, 1, 2) + torchrun({0: -6, 1: -6}), [3], "Ranks 0-2 wait in all-reduce 70"),
    "it is killed in the end": (
        timeouts(0, 1, 2) + launcher("Sending process 103 closing signal SIGTERM") + torchrun({0: -6, 3: -9}),
        [3],
        "rank 3",
    ),
    "it answers the dump signal": (timeouts(1) + dump_signal(0, 70, 69) + dump_signal(2, 69, 69), [2], "not entered"),
    "behind a progress bar": (
        timeouts(0, 1) + "\r 9%|# | 9/99 [00:09<01:30, 1.00s/it]" * 80 + timeouts(3),
        [2],
        "rank 2",
    ),
    "its watchdog is stuck": (STUCK + timeouts(0, 1, 2) + torchrun({3: -6}), [3], "rank 3"),
    "two ranks in one line": (timeout(0).replace("\n", "") + timeouts(1, 3), [2], "rank 2"),
    "an old version": ("".join(map(OLD_TIMEOUT.format, (0, 2, 3))), [1], "broadcast 70"),
    "one rank's log alone": (timeouts(1), [], "none can be blamed"),
    "one node's log of two": ("world_size=8\n" + timeouts(0, 1, 2, 3), [], "none can be blamed"),
    "all ranks inside": ("world_size=4\n" + timeouts(0, 1, 2, 3) + torchrun({1: -6}), [], "fabric"),
    "another collective": (timeouts(0, 1, 3) + timeout(2, name="BROADCAST"), [2], "called broadcast 70"),
    "another size": (timeouts(0, 1, 3) + timeout(2, size=1), [2], "of 1 element instead"),
    "all-to-alls of unequal sizes": (
        "".join(timeout(rank, name="ALLTOALL_BASE", size=9 if rank else 5) for rank in range(4)),
        [],
        "fabric",
    ),
    "one rank is in the call before": (timeouts(0, 1, 3) + timeout(2, 69), [2], "has not finished all-reduce 69"),
    "in subgroups": (
        timeouts(0, 1) + timeout(3, 12, group="5(tp)", in_group=1) + torchrun({3: -6}),
        [2],
        "rank 2",
    ),
    "then the time limit": (timeouts(0, 1, 3) + CANCELLED.format(" DUE TO TIME LIMIT"), [2], "rank 2"),
    "NCCL then fails elsewhere": (timeouts(0, 1, 3) + traceback(IN_NCCL, 1), [2], "rank 2"),
    "gloo": (traceback(GLOO_TIMEOUT, 0, "barrier") + lost(2) + torchrun({0: 1, 2: 1}, 3), [1], "a barrier"),
    "gloo, with no labels": (traceback(GLOO_TIMEOUT) * 2 + torchrun({0: 1, 2: 1}, 3), [], "2 ranks wait"),
    "monitored_barrier": (
        traceback("RuntimeError: [Rank 0]: Ranks 2, 5 failed to pass monitoredBarrier in 9000 ms", 0),
        [2, 5],
        "barrier",
    ),
    "TORCH_DISTRIBUTED_DEBUG": (
        traceback(FINGERPRINTS.format(0, "ALLREDUCE", 2, "BARRIER"), 0)
        + traceback(FINGERPRINTS.format(1, "ALLREDUCE", 2, "BARRIER"), 1),
        [2],
        "called a barrier instead",
    ),
    "rank 0 never sets up NCCL": (
        traceback(
            "torch.distributed.DistBackendError: [3] is setting up NCCL communicator and retrieving ncclUniqueId from"
            " [0] via c10d key-value store by key '0', but store->get('0') got error: wait timeout after 600000ms",
            3,
        ),
        [0],
        "rank 0",
    ),
}
OTHERS = {
    "device memory": (traceback(CUDA_OOM, 1) + timeouts(0, 2) + torchrun({0: -6}), "hbm-pressure", [1]),
    "device memory, alone": (STEPS + traceback(CUDA_OOM), "hbm-pressure", []),
    "the OOM killer": (torchrun({3: -9}) + OOM_KILL + srun("Out Of Memory", "task 0"), "memory-pressure", [3]),
    "the OOM killer, under srun": (OOM_KILL + srun("Out Of Memory") + lost(0, 1), "memory-pressure", [2]),
    "a loader's worker is killed": (
        traceback("RuntimeError: DataLoader worker (pid 9) is killed by signal: Killed.", 1)
        + torchrun({1: 1})
        + OOM_KILL,
        "memory-pressure",
        [1],
    ),
    "a failed allocation": (traceback("MemoryError", 0), "memory-pressure", [0]),
    "ECC": (traceback(ECC, 2) + lost(0) + torchrun({0: 1}), "gpu-fault", [2]),
    "ECC, in the watchdog": (
        "[rank2]:[E105 03:10:00.1 ProcessGroupNCCL.cpp:1515] [PG 0 Rank 2] Process group watchdog thread terminated"
        " with exception: CUDA error: uncorrectable ECC error encountered\n" + torchrun({2: -6}),
        "gpu-fault",
        [2],
    ),
    "a crash before device memory runs out": (traceback(KEY_ERROR, 0) + traceback(CUDA_OOM, 1), "rank-crash", [0]),
    "the rendezvous": (
        traceback(
            "torch.distributed.DistStoreError: Timed out after 901 seconds waiting for clients. 3/4 clients joined."
        ),
        "job-hang",
        [],
    ),
    "a stuck watchdog": (STUCK + torchrun({3: -6}), "job-hang", [3]),
}
QUIET = {
    "a normal end": launcher("Setting OMP_NUM_THREADS environment variable for each process") + STEPS,
    "a time limit": CANCELLED.format(" DUE TO TIME LIMIT")
    + SIGNALLED
    + lost(1)
    + traceback(KEY_ERROR, 2)
    + srun("Killed"),
    "a cancel that is logged late": lost(1) + torchrun({1: 1, 0: -15}) + CANCELLED.format("") + srun("Terminated"),
    "a preemption": CANCELLED.format(" DUE TO PREEMPTION") + torchrun({0: -15}),
    "all ranks are told to end": torchrun(dict.fromkeys(range(4), -15)),
    "Ctrl-C": traceback("KeyboardInterrupt", 0) + lost(1) + torchrun({1: 1}),
    "a pod is deleted": SIGNALLED
    + traceback("RuntimeError: DataLoader worker (pid 9) is killed by signal: Terminated.", 1),
    "a handled exception": traceback(CUDA_OOM, 1) + STEPS,
    "an exception at exit": labelled("[rank0]: ", "Exception ignored in: <function f>\n" + traceback(KEY_ERROR)),
}


@pytest.mark.parametrize(
    ("case", "log", "ranks", "words"),
    [
        pytest.param(case, *example, id=f"{case}: {name}")
        for case, examples in (("rank-crash", CRASHES), ("collective-hang", HANGS))
        for name, example in examples.items()
    ],
)
def test_the_rank_at_fault(tmp_path, case, log, ranks, words):
    result = of_texts(tmp_path, STEPS + log)
    assert blamed(result) == {case: ranks}
    assert words in result.verdicts[0].summary


@pytest.mark.parametrize("name", OTHERS)
def test_a_failure_that_is_another_cases(tmp_path, name):
    log, case, ranks = OTHERS[name]
    assert blamed(of_texts(tmp_path, log)) == {case: ranks}


@pytest.mark.parametrize("name", QUIET)
def test_a_look_alike(tmp_path, name):
    result = of_texts(tmp_path, QUIET[name])
    is_stopped = not name.startswith(("a normal", "a handled", "an exception", "all ranks"))
    assert not raised(result) and ends(result)["rank-crash"] == ("note" if is_stopped else "ruled out")


def test_the_hosts_are_those_of_the_ranks_at_fault(tmp_path):
    def hosts(log):
        return of_texts(tmp_path, log).verdicts[0].hosts

    assert hosts(CRASHES["on the second node"][0]) == ("gpu18",)
    assert hosts(labelled("gpu18: ", traceback(KEY_ERROR, 6)) + labelled("gpu17: ", lost(0))) == ("gpu18",)
    started = (
        f"gpu{rank // 2}:{rank}:9 [0] NCCL INFO comm 0x1 rank {rank} nranks 4 cudaDev 0 busId 1 - Init COMPLETE\n"
        for rank in range(4)
    )
    assert hosts("".join(started) + timeouts(0, 1, 2)) == ("gpu1",)


def test_a_file_for_each_rank_or_node(tmp_path):
    files = {f"rank{rank}.log": STEPS + (timeout(rank) if rank != 2 else "") for rank in range(4)}
    assert blamed(saved(tmp_path / "a", files)) == {"collective-hang": [2]}
    files = {
        "node0.out": lost(0, 1) + torchrun({0: 1}),
        "node1.out": traceback(KEY_ERROR, 6) + torchrun({2: 1}, base=4),
    }
    assert blamed(saved(tmp_path / "b", files)) == {"rank-crash": [6]}


@pytest.mark.parametrize(("names", "last_words"), [(("slurm-7.out", "slurm-8.out"), False), (("a", "b"), True)])
def test_the_logs_of_two_jobs_are_judged_apart(tmp_path, names, last_words):
    logs = traceback(KEY_ERROR, 2) + torchrun({2: 1}) * last_words, timeouts(0, 1, 3) + torchrun({0: -6}) * last_words
    assert blamed(saved(tmp_path, dict(zip(names, logs, strict=True)))) == {"rank-crash": [2], "collective-hang": [2]}


@pytest.mark.parametrize("summary", [True, False])
def test_each_start_of_a_job_has_its_own_first_failure(tmp_path, summary):
    first = traceback(KEY_ERROR, 2) + lost(0) + torchrun({2: 1}, summary=summary)
    second = traceback("ValueError: nan", 0) + lost(2) + torchrun({0: 1}, pids=200)
    assert sorted(one.ranks for one in of_texts(tmp_path, first + STEPS + second).verdicts) == [(0,), (2,)]


def test_a_job_that_crashes_after_it_was_requeued(tmp_path):
    log = QUIET["a preemption"] + QUIET["a normal end"] + traceback(KEY_ERROR, 2)
    assert blamed(of_texts(tmp_path, log)) == {"rank-crash": [2]}


@pytest.mark.parametrize("name", ["an exception, after echoes", "the last rank is silent"])
def test_a_log_under_any_wrapper_and_in_any_pieces(tmp_path, monkeypatch, name):
    log = STEPS + (CRASHES | HANGS)[name][0]
    clean = of_texts(tmp_path, log).verdicts[0].summary
    for wrapper, wrap in (PREFIXES | FINISHES).items():
        assert [one.summary for one in of_texts(tmp_path, wrap(log)).verdicts] == [clean], wrapper
    assert of_texts(tmp_path, prefixed("[{n}] ")(log)).verdicts[0].summary == clean
    monkeypatch.setattr(intake, "CHUNK_BYTES", 300)
    assert [one.summary for one in of_texts(tmp_path, log).verdicts] == [clean]


def test_gpus_that_spin_in_a_hang_show_in_the_plain_table(tmp_path):
    hung = shared("field/smi-table-b.txt")
    assert raised(analyzed(hung)) == {"gpu-starved"}
    assert analyzed(shared("field/smi-table-c.txt")).ruled_out == ("gpu-starved",)
    (one_card := tmp_path / "smi.txt").write_text("".join(hung.read_text().splitlines(keepends=True)[:12]))
    assert raised(analyzed(one_card)) == set()
