"""Simulated files of a job that hangs or has died: dumps, logs, RAS reports and stacks."""

import json
import pickle

from support.files import analyzed

START_NS = 1_790_000_000 * 10**9


def call(number, name="all_reduce", state="completed", *, group="0", size=1024, at_s=None, backend="nccl", **more):
    """An entry of Flight Recorder. Gloo's state never changes, and only `retired` tells that a call is over."""
    is_p2p = name.startswith(("send", "recv", "coalesced"))
    return {
        "pg_id": int(group),
        "process_group": (group, "default_pg" if group == "0" else f"group {group}"),
        "collective_seq_id": 0 if is_p2p else number,
        "p2p_seq_id": number if is_p2p else 0,
        "is_p2p": is_p2p,
        "profiling_name": f"{backend}:{name}",
        "time_created_ns": START_NS + int(10**9 * (number if at_s is None else at_s)),
        "input_sizes": [[size]],
        "input_dtypes": ["Float"],
        "state": "scheduled" if backend == "gloo" else state,
        "retired": state == "completed",
        "timeout_ms": 600_000,
    } | more


def done(last, first=1, **options):
    return [call(number, **options) for number in range(first, last + 1)]


def waiting(number, name="all_reduce", **options):
    """The entries of a rank that waits in this collective."""
    earlier = {key: options[key] for key in ("group", "backend") if key in options}
    return [*done(number - 1, max(1, number - 3), **earlier), call(number, name, "scheduled", **options)]


def dump(entries, world=4, groups=(), *, as_json=False, protocol=2):
    """`groups` has the ranks of the groups 1, 2 and so on."""
    members = enumerate([range(world), *groups])
    config = {str(at): {"name": str(at), "desc": f"group {at}", "ranks": str(list(ranks))} for at, ranks in members}
    whole = {"version": "2.10", "pg_config": config, "pg_status": {}, "entries": entries}
    return json.dumps(whole, sort_keys=True).encode() if as_json else pickle.dumps(whole, protocol)


def saved(folder, files):
    """Writes each file that is not None, and returns the answer for the folder."""
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        if content is not None:
            (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return analyzed(folder)


def dumps(*of_ranks, groups=(), **options):
    """The files of a job, given each rank's entries, or None for a rank with no dump."""
    return {
        f"trace_{rank}": None if entries is None else dump(entries, len(of_ranks), groups, **options)
        for rank, entries in enumerate(of_ranks)
    }


def blamed(result):
    """The ranks of each stall or risk, by its case."""
    alarms = [verdict for verdict in result.verdicts if verdict.alarming]
    assert not any(verdict.drain for verdict in alarms) and len({one.case for one in alarms}) == len(alarms)
    return {verdict.case: list(verdict.ranks) for verdict in alarms}


def labelled(label, text):
    return "".join(f"{label}{line}\n" for line in text.splitlines())


STEPS = "".join(f"step {step} | loss 2.{step}\n" for step in range(10, 15))
PEER_LOST = "RuntimeError: [../third_party/gloo/gloo/transport/tcp/pair.cc:534] Connection closed by peer [10.0.0.2]:5"
GLOO_TIMEOUT = "RuntimeError: [../gloo/transport/tcp/unbound_buffer.cc:81] Timed out waiting 30000ms for recv operation"
CUDA_OOM = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0 has a total capacity of 80"


def traceback(error, rank=None, collective=None):
    inner = (
        f'  File "/v/site-packages/torch/distributed/distributed_c10d.py", line 9, in {collective}\n    work.wait()\n'
    )
    text = (
        'Traceback (most recent call last):\n  File "/code/train.py", line 40, in main\n    step(batch)\n'
        f"{inner if collective else ''}{error}\n"
    )
    return text if rank is None else labelled(f"[rank{rank}]: ", text)


def _watchdog(rank, text):
    return f"[rank{rank}]:[E105 03:10:00.123456789 ProcessGroupNCCL.cpp:632] {text}\n"


def timeout(rank, number=70, name="ALLREDUCE", size=1024, *, group="0(default_pg)", in_group=None):
    own = rank if in_group is None else in_group
    work = f"WorkNCCL(SeqNum={number}, OpType={name}, NumelIn={size}, NumelOut={size}, Timeout(ms)=600000)"
    status = f"sequence id: {number} PG status: last enqueued work: {number}, last completed work: {number - 1}"
    return _watchdog(
        rank, f"[Rank {own}] Watchdog caught collective operation timeout: {work} ran for 600020 milliseconds"
    ) + _watchdog(rank, f"[PG ID {group[0]} PG GUID {group} Rank {own}]  failure detected by watchdog at work {status}")


def timeouts(*ranks, **options):
    return "".join(timeout(rank, **options) for rank in ranks)


def dump_signal(rank, enqueued, completed):
    return _watchdog(
        rank,
        f"[PG ID 0 PG GUID 0(default_pg) Rank {rank}] Received a dump signal due to a collective timeout from  rank 1."
        f" Last enqueued NCCL work: {enqueued}, last completed NCCL work: {completed}.This is most likely caused by",
    )


def launcher(text, pid=90):
    return f"W0105 03:11:00.412000 {pid} torch/distributed/elastic/multiprocessing/api.py:897] {text}\n"


def torchrun(failed, size=4, *, base=0, host="gpu17", summary=True, pids=100):
    """torchrun's last words. `failed` has the exit code of each local rank, the root cause first."""
    closed = "".join(
        launcher(f"Sending process {pids + at} closing signal SIGTERM") for at in range(size) if at not in failed
    )
    entries = [
        f"[{index}]:\n  time      : 2026-01-05_03:11:00\n  host      : {host}\n"
        f"  rank      : {base + at} (local_rank: {at})\n  exitcode  : {code} (pid: {pids + at})\n"
        "  error_file: <N/A>\n  traceback : To enable traceback see the manual\n"
        for index, (at, code) in enumerate(failed.items())
    ]
    (root, code), rule = next(iter(failed.items())), "-" * 60
    text = closed + launcher(f"failed (exitcode: {code}) local_rank: {root} (pid: {pids + root}) of binary: python")
    if not summary:
        return text
    return (
        text
        + traceback("torch.distributed.elastic.multiprocessing.errors.ChildFailedError: ")
        + f"{'=' * 60}\ntrain.py FAILED\n{rule}\nFailures:\n{''.join(entries[1:]) or '  <NO_OTHER_FAILURES>'}\n"
        + f"{rule}\nRoot Cause (first observed failure):\n{entries[0]}{'=' * 60}\n"
    )


def ras(*details, ranks=16, size=None):
    """A report in text. Each detail is a communicator's title and its lines."""
    size = size or ranks
    return (
        "NCCL version 2.26.2 compiled with CUDA 12.8\n\nJob summary\n===========\n\n"
        "  Nodes  Processes         GPUs  Processes     GPUs\n(total)   per node  per process    (total)  (total)\n"
        f"      2          8            1 {ranks:10} {ranks:8}\n\nCommunicators... (0.01s)\n=============\n\n"
        "Group     Comms     Nodes     Ranks     Ranks     Ranks    Status  Errors\n"
        f"    0 {ranks // size:9}         2         8 {size:9} {ranks:9}   RUNNING  {'MISMATCH' if details else 'OK'}\n"
        "\nErrors\n======\n\nWarnings\n========\n\n" + "".join(f"{detail}\n\n" for detail in details)
    )


def process(rank):
    return f"GPU {rank % 8} managed by process {500 + rank} on node 10.0.0.{1 + rank // 8}"


def behind(rank, count=70, others=15, *, name="ab12", of_job=None):
    return (
        f"#0-0 ({name:0>16}) MISMATCH\n  Communicator ranks have different AllReduce operation counts\n"
        f"  {others} ranks have launched up to operation {count + 1}\n"
        f"  Rank {rank} has launched up to operation {count} -- {process(rank if of_job is None else of_job)}"
    )


def ras_json(*communicators, second=0):
    """Each communicator maps the job's ranks to their count of all-reduces, or to the flag of a missing rank."""

    def of(at, rank, count):
        status = {"unresponsive": True, count: True} if isinstance(count, str) else {"init_state": 0}
        counts = {} if isinstance(count, str) else {"collective_counts": {"Broadcast": 2, "AllReduce": count}}
        return {"rank": at, "host": f"10.0.0.{1 + rank // 8}", "pid": 500 + rank, "status": status} | counts

    listed = []
    for index, counts in enumerate(communicators):
        ranks = [of(at, *one) for at, one in enumerate(counts.items())]
        present = [one for one in ranks if "collective_counts" in one]
        missing = [one for one in ranks if "collective_counts" not in one]
        listed.append({"hash": f"0xab{index}", "size": len(ranks), "ranks": present, "missing_ranks": missing})
    time = f"2026-01-05 03:{second // 60:02}:{second % 60:02}"
    return json.dumps({"nccl_version": "2.29.1", "timestamp": time, "communicators": listed}, indent=2) + "\n"


LOOP = ("train (train.py:40)", "<module> (train.py:90)")
IN_ALL_REDUCE = ("all_reduce (torch/distributed/distributed_c10d.py:2050)", "sync (train.py:20)", *LOOP)
IN_BROADCAST = ("broadcast (torch/distributed/distributed_c10d.py:1900)", "share (train.py:25)", *LOOP)
IN_BACKWARD = ("_engine_run_backward (torch/autograd/graph.py:768)", "backward (torch/_tensor.py:521)", *LOOP)
IN_LOADER = ("wait (threading.py:324)", "_try_get_data (torch/utils/data/dataloader.py:1133)", *LOOP)
IN_FORWARD = ("forward (torch/nn/modules/linear.py:117)", "forward (model.py:12)", *LOOP)
IN_SAVE = ("save (torch/serialization.py:650)", *LOOP)
IN_LOCK = ("evict (cache.py:88)", *LOOP)


def stack(frames, pid=700, state="idle", options=""):
    return (
        f"Process {pid}: python train.py {options}\nPython v3.11.4 (/usr/bin/python3.11)\n\n"
        f'Thread {pid} ({state}): "MainThread"\n'
        + "".join(f"    {frame}\n" for frame in frames)
        + f'Thread {pid + 50} (idle): "Thread-1"\n    wait (threading.py:324)\n    _bootstrap (threading.py:973)\n'
    )


def stack_json(frames, pid=700, state="idle"):
    parts = [(name, *place.strip("()").split(":")) for name, place in (frame.split() for frame in frames)]
    listed = [{"name": name, "filename": path, "line": int(line)} for name, path, line in parts]
    thread = {"pid": pid, "thread_name": "MainThread", "active": state != "idle", "owns_gil": False, "frames": listed}
    return json.dumps([thread], indent=2) + "\n"


def stacks(*of_ranks, looks=1, write=stack):
    """The files of a job, given each rank's frames. Those of a rank that runs come in a list."""
    return {
        f"rank{rank}.txt": write(frames, 700 + rank, "active" if isinstance(frames, list) else "idle") * looks
        for rank, frames in enumerate(of_ranks)
    }
