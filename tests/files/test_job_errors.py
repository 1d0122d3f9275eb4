"""The first cause in the logs of jobs, servers and their libraries. All are simulated."""

import pytest

from stallwatch.signatures.jobs import BY_ID
from support.files import dmesg, ends, nccl, of_texts, raised
from support.job_errors import EXAMPLES, completion, of_vllm, port_event, started, warning
from support.job_files import CUDA_OOM, PEER_LOST, STEPS, blamed, labelled, saved, timeouts, torchrun, traceback

KEY_ERROR = "KeyError: 'boxes'"
REMOTE = "torch.distributed.DistBackendError: NCCL error: remote process exited or there was a network error"
SYSTEM_ERROR = (
    "torch.distributed.DistBackendError: NCCL error in: ProcessGroupNCCL.cpp:1333, unhandled system error\n"
    "ncclSystemError: System call (e.g. socket, malloc) or external library call failed or device error.\nLast error:\n"
)
ENGINE_DEAD = of_vllm("APIServer pid=1", traceback("vllm.v1.engine.exceptions.EngineDeadError: See above."))
CHATTER = "".join(f"loading shard {letter}\n" for letter in "abcdefghijklmnopqrstuvwxyz0123")
JAX_FOLLOWS = "F0309 02:41:17.594200 1044 client.h:77] Terminating process because the JAX distributed service detected"
JAX_FOLLOWS += " fatal errors.\n"

NO_SHM = "Unexpected bus error encountered in worker. This might be caused by insufficient shared memory (shm)."
WORKER_ENDED = "RuntimeError: DataLoader worker (pid 9) is killed by signal: Terminated."
CANCELLED = "slurmstepd: error: *** JOB 7 ON gpu17 CANCELLED AT 2026-01-05T03:11:00 ***\n"


def steps(first):
    return "".join(f"step {step} | loss 2.1\n" for step in range(first, first + 4))


def flaps(*pids):
    return "".join(port_event(event, pid=pid) for event in ("port error", "port active") for pid in pids)


FAILED = {
    "a traceback alone": (traceback(KEY_ERROR), "rank-crash", [], "The job failed, with KeyError"),
    "an error with no traceback": (f"{CUDA_OOM}\n", "hbm-pressure", [], "2.00 GiB"),
    "an error that was caught and logged": (STEPS + f"ERROR - failed: {CUDA_OOM}\n", "hbm-pressure", [], "2.00 GiB"),
    "before wandb's last words": (traceback(KEY_ERROR) + labelled("wandb: ", CHATTER), "rank-crash", [], "KeyError"),
    "before the ranks redraw their bars": (
        traceback(KEY_ERROR, 1) + "Epoch 0:   9%|#  | 9/99 [00:09<01:30]\n" * 4,
        "rank-crash",
        [1],
        "KeyError",
    ),
    "after one that was handled": (
        traceback("ImportError: apex") + CHATTER[:200] + "\n" + traceback(KEY_ERROR),
        "rank-crash",
        [],
        "KeyError",
    ),
    "drawn by rich": (
        "\u256d\u2500 Traceback (most recent call last) \u2500\u256e\n" + "\u2502 x \u2502\n" * 90 + f"{KEY_ERROR}\n",
        "rank-crash",
        [],
        "KeyError",
    ),
    "in a bug report": (f"```\n{traceback(KEY_ERROR)}```\n### Versions\n{CHATTER}", "rank-crash", [], "KeyError"),
    "a worker's message, then its rank's": (
        f"ERROR: {NO_SHM}\n" + traceback(f"RuntimeError: {NO_SHM}", 1),
        "rank-crash",
        [1],
        "/dev/shm",
    ),
    "after a requeue": (
        f"{CANCELLED}Resuming from step 90\n{STEPS}{traceback(CUDA_OOM, 2)}",
        "hbm-pressure",
        [2],
        "Rank 2",
    ),
    "two tasks at once": ("srun: error: gpu17: tasks 2-3: Killed\n", "rank-crash", [2, 3], "Ranks 2-3 were ended"),
    "a node fails": ("srun: error: Node failure on gpu18\n", "rank-crash", [], "part on gpu18 has died"),
    "the last rank only prints": ("[rank3]: no more data\n" + timeouts(0, 1, 2), "collective-hang", [3], "rank 3"),
    "a shell's report": (STEPS + "run.sh: line 5:  4242 Killed      python train.py\n", "rank-crash", [], "SIGKILL"),
    "the fault handler": (labelled("[rank2]: ", "Fatal Python error: Segmentation fault"), "rank-crash", [2], "SEGV"),
    "in a child process": (
        "Process SpawnProcess-1:\n" + traceback(KEY_ERROR) + traceback("RuntimeError: Engine process failed to start"),
        "rank-crash",
        [],
        "KeyError",
    ),
    "a worker of vLLM": (ENGINE_DEAD + of_vllm("Worker_TP2 pid=7", traceback(CUDA_OOM)), "hbm-pressure", [2], "Rank 2"),
    "the engine of vLLM": (
        of_vllm("EngineCore_DP0 pid=7", traceback(KEY_ERROR)) + ENGINE_DEAD,
        "rank-crash",
        [],
        "EngineCore_DP0 (PID 7) failed, with KeyError",
    ),
    "only vLLM's last words": (ENGINE_DEAD, "rank-crash", [], "only its supervisor's report"),
    "a task of Ray": (
        traceback("ray.exceptions.RayTaskError(OutOfMemoryError): ray::Worker.step() (pid=9, ip=10.0.0.3)")
        + f'  File "/code/actor.py", line 7, in step\n    loss.backward()\n{CUDA_OOM}\n',
        "hbm-pressure",
        [],
        "actor.py:7",
    ),
    "a task of JAX is silent": (
        "UNAVAILABLE: The following tasks are unhealthy (stopped sending heartbeats):\n"
        f"/job:jax_worker/replica:0/task:3\n{JAX_FOLLOWS}",
        "rank-crash",
        [3],
        "Rank 3 has died",
    ),
    "a task of JAX 0.10 is silent": (
        f"{JAX_FOLLOWS[:-1]} The following tasks are unhealthy (stopped sending heartbeats):\n2\n{JAX_FOLLOWS}",
        "rank-crash",
        [2],
        "Rank 2 has died",
    ),
    "horovodrun": (
        "Tue Jun 15 12:25:59 2021[1]<stderr>:Segmentation fault (core dumped)\nProcess 1 exit with status code 139.\n"
        + traceback("RuntimeError: Horovod detected that one or more processes exited with non-zero status"),
        "rank-crash",
        [1],
        "SIGSEGV",
    ),
    "Ray's monitor": (
        "(raylet) A worker died or was killed while executing a task by an unexpected system error.\n"
        "(raylet) node_manager.cc:3277: 2 Workers (tasks / actors) killed due to memory pressure (OOM), 0 Workers\n",
        "memory-pressure",
        [],
        "host's memory",
    ),
    "JAX under srun": (
        labelled("0: ", JAX_FOLLOWS) + labelled("2: ", traceback(KEY_ERROR)),
        "rank-crash",
        [2],
        "KeyError",
    ),
    "a fault of ROCm's runtime": (
        "HW Exception by GPU node-4 (Agent handle: 0x1eb) reason :GPU Hang\n" + torchrun({2: -6}),
        "rank-crash",
        [2],
        "GPU Hang",
    ),
    "NCCL's last error": (
        traceback(SYSTEM_ERROR + "Duplicate GPU detected : rank 0 and rank 1", 0) + torchrun({0: 1}),
        "nccl-init-failure",
        [],
        "two ranks use one GPU",
    ),
    "a last error with no signature": (
        traceback(SYSTEM_ERROR + "Message truncated", 0),
        "rank-crash",
        [0],
        "truncated",
    ),
    "NCCL runs out of device memory": (
        started(1) + warning("Cuda failure 2 'out of memory'", pid=301) + traceback(SYSTEM_ERROR, 1),
        "hbm-pressure",
        [1],
        "Rank 1",
    ),
    "a refused connection after a crash": (
        EXAMPLES["nccl-connect"][0] + traceback(KEY_ERROR, 2),
        "rank-crash",
        [2],
        "KeyError",
    ),
    "retries after a crash": (traceback(CUDA_OOM, 2) + completion(), "hbm-pressure", [2], "Rank 2"),
    "retries, and a kill that is reported late": (completion() + torchrun({2: -9}), "rank-crash", [2], "SIGKILL"),
    "retries after a timeout": (timeouts(0, 1, 3) + completion(), "collective-hang", [2], "rank 2"),
    "retries, then timeouts": (completion() + timeouts(0, 1, 2, 3), "rdma-link", [], "Ranks 0-3 failed only because"),
    "retries in an old version": (
        warning("NET/IB : Got completion with error 12, opcode 1, len 11155, vendor err 129"),
        "rdma-link",
        [],
        "from a port on gpu17 to its peer",
    ),
    "a port goes down, then retries": (
        port_event("port error", "gpu18") + completion() + traceback(REMOTE, 0),
        "rdma-link",
        [],
        "mlx5_4:1 on gpu18",
    ),
    "a port flaps": (flaps(300, 301) + steps(0) + flaps(300, 301) + steps(9), "rdma-link", [], "went down 2 times"),
    "a plugin fails, and TCP is used": (
        warning("NET/OFI aws-ofi-nccl initialization failed", "node-a") + nccl("Using network Socket") + STEPS,
        "nccl-socket-fallback",
        [],
        "plugin fails to start",
    ),
}
WENT_ON = {
    "a batch is skipped": "[rank2]: CUDA out of memory. Tried to allocate 2.00 GiB, skipping batch\n",
    "the autotuner": "[rank0]:E0105 03:00:00.1 77 torch/_inductor/select_algorithm.py:21] CUDA out of memory. Tried\n",
    "a helper is killed": "run.sh: line 9:  4242 Killed      nvidia-smi dmon > gpu.log\n",
    "a metric": "[rank0]: RelativeError: 0.0312\n",
    "a folder on NFS cannot be removed": "Traceback (most recent call last):\n"
    '  File "/usr/lib/python3.10/multiprocessing/util.py", line 300, in _run_finalizers\n'
    "OSError: [Errno 16] Device or resource busy: '.nfs01'\n",
    "a cancel reaches a worker first": traceback(WORKER_ENDED, 1) + CANCELLED,
    "a smaller batch": traceback(CUDA_OOM) + "trying a batch of 16\n",
    "much else follows": traceback(KEY_ERROR) + CHATTER,
    "a bar comes to its end": traceback(CUDA_OOM) + " 9%|#  | 9/99 [00:09<01:30]\r100%|###| 99/99 [01:39<00:00]\n",
    "a warning of vLLM": of_vllm("APIServer pid=1", traceback("ImportError: triton"), "WARNING"),
    "a bad request": traceback(KEY_ERROR) + 'INFO:     10.0.0.1:51 - "POST /v1/completions HTTP/1.1" 400 Bad Request\n',
    "two steps follow": traceback(KEY_ERROR) + "step 15 | loss 2.1\nstep 16 | loss 2.0\n",
    "a thread of a logger": "Exception in thread Thread-3:\n" + traceback("BrokenPipeError: [Errno 32] Broken pipe"),
    "NCCL starts all the same": EXAMPLES["nccl-nvls"][0] + started(0),
    "steps follow a warning": EXAMPLES["nccl-registration"][0] + steps(0),
    "NCCL tries again": warning("socketPollConnect: connect returned Connection refused, retrying (1/34)"),
    "a new subnet manager": port_event("client reregistration") + port_event("GID table change"),
    "a plugin fails, and verbs are used": warning("NET/OFI aws-ofi-nccl initialization failed", "node-a")
    + nccl("Using network IB"),
    "retries after a cancel": CANCELLED + completion(),
    "the words in a config": "on_error: 'skip when CUDA is out of memory or No space left on device'\n",
}


def test_every_signature_has_an_example():
    assert EXAMPLES.keys() == BY_ID.keys()


@pytest.mark.parametrize("name", EXAMPLES)
def test_a_signature(tmp_path, name):
    log, words = EXAMPLES[name]
    (verdict,) = of_texts(tmp_path, STEPS + log).verdicts
    assert (verdict.case, verdict.kind, verdict.drain) == (BY_ID[name].case, "risk", False)
    assert words in verdict.summary and verdict.remedy == BY_ID[name].remedy
    assert verdict.evidence[0].source == f"{tmp_path}/file0:{(STEPS + log).count(chr(10))}"


@pytest.mark.parametrize("name", FAILED)
def test_the_first_cause(tmp_path, name):
    log, case, ranks, words = FAILED[name]
    result = of_texts(tmp_path, log)
    assert blamed(result) == {case: ranks}
    assert words in result.verdicts[0].summary


@pytest.mark.parametrize("name", WENT_ON)
def test_a_job_that_went_on(tmp_path, name):
    assert not raised(of_texts(tmp_path, STEPS + WENT_ON[name]))


def test_an_end_with_no_traceback_shows_the_error_before_it(tmp_path):
    log = STEPS + "*** An error occurred in MPI_Init_thread\nsrun: error: gpu17: task 0: Exited with exit code 1\n"
    evidence = of_texts(tmp_path, log).verdicts[0].evidence[1]
    assert (evidence.value, evidence.source) == ("*** An error occurred in MPI_Init_thread", f"{tmp_path}/file0:6")


@pytest.mark.parametrize("log", ["{'loss': 1.25, 'epoch': 0.1}", " 9%|# | 9/99 [00:09<01:30, 1.05s/it]", ":::MLLOG {}"])
def test_a_healthy_log_is_known_by_its_progress(tmp_path, log):
    result = of_texts(tmp_path, f"starting\n{log}\n")
    assert [one.kind for one in result.inputs] == ["job log"] and not result.verdicts and result.collect


def test_a_traceback_in_a_system_log_is_no_jobs(tmp_path):
    log = dmesg("Linux version 6.8.0 (gcc)", "eth0: link up") + traceback("OSError: [Errno 28] No space left on device")
    assert [one.kind for one in of_texts(tmp_path, log).inputs] == ["kernel log"]


def test_a_port_that_flapped_is_told_beside_a_later_crash(tmp_path):
    result = of_texts(tmp_path, flaps(300) + steps(0) + traceback(KEY_ERROR, 2) + traceback(PEER_LOST, 0))
    assert blamed(result) == {"rdma-link": [], "rank-crash": [2]}


def test_submitit_names_a_log_after_its_task(tmp_path):
    logs = {f"77_{task}_log.err": traceback(CUDA_OOM if task == 2 else PEER_LOST) for task in range(4)}
    assert blamed(saved(tmp_path, logs)) == {"hbm-pressure": [2]}


@pytest.mark.parametrize("line", ["Killed\n", "(Worker pid={}) Traceback (most recent call last):\n"])
def test_a_log_past_the_limit_says_how_far_it_was_read(tmp_path, monkeypatch, line):
    monkeypatch.setattr("stallwatch.probes.files.jobs.job_log.MAX_EVENTS", 50)
    result = of_texts(tmp_path, traceback(KEY_ERROR, 2) + "".join(map(line.format, range(1, 200))))
    assert blamed(result) == {"rank-crash": [2]} and "read only to line" in str(result.skipped)


def test_a_kernel_log_past_the_limit_says_so(tmp_path):
    servers = (f"nfs: server filer{number} not responding, still trying" for number in range(40))
    assert "some were left out" in str(of_texts(tmp_path, dmesg(*servers)).skipped)


def test_only_a_completed_start_rules_a_failed_one_out(tmp_path):
    assert ends(of_texts(tmp_path, started(0) + traceback(KEY_ERROR, 0)))["nccl-init-failure"] == "ruled out"
    assert ends(of_texts(tmp_path, traceback(KEY_ERROR, 0)))["nccl-init-failure"] == "unchecked"
