"""A DDP job over gloo in which one rank hangs, crashes, or only seems to, once the file `PANEL.go` exists.

It is run as `failing_job.py PANEL api=plain play=deadlock rank=2`. Each play is the function of its name.
"""

import asyncio
import ctypes
import fcntl
import itertools
import multiprocessing
import os
import pdb
import resource
import socket
import subprocess
import sys
import threading
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, Dataset
from training import Panel

PANEL = Path(sys.argv[1])
OPTIONS = dict(argument.split("=", 1) for argument in sys.argv[2:])
PLAY, VICTIM, SECONDS = OPTIONS["play"], int(OPTIONS.get("rank", 0)), float(OPTIONS.get("seconds", 40))
GO, BEGAN, OVER = (Path(f"{PANEL}.{suffix}") for suffix in ("go", "began", "over"))
cache_lock, index_lock = threading.Lock(), threading.Lock()
model = nn.Sequential(nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 4))


def begin():
    BEGAN.write_text(f"{time.time()} {os.getpid()}")


def for_a_while():
    end = time.monotonic() + SECONDS
    return itertools.takewhile(lambda _: time.monotonic() < end, itertools.count())


# Hangs


def prefetch():
    with index_lock:
        time.sleep(0.2)
        with cache_lock:
            pass


def deadlock():
    with cache_lock:
        threading.Thread(target=prefetch, daemon=True).start()
        time.sleep(0.1)
        with index_lock:
            pass


def wrong_collective():
    dist.barrier()


def wrong_group():
    dist.all_reduce(torch.ones(1), group=side_group)


def endless_loop():
    tries = 0
    while tries >= 0:
        tries += 1


def endless_poll():
    while not Path(f"{PANEL}.never").exists():
        print("still waiting for the manifest")
        time.sleep(0.5)


def keep_the_gil():
    ctypes.PyDLL(None).sleep(100_000)


def held_gil():
    threading.Thread(target=keep_the_gil, daemon=True).start()
    time.sleep(0.5)


def produce(queue):
    ctypes.string_at(0)


def dead_producer():
    context = multiprocessing.get_context("fork")
    queue = context.Queue()
    context.Process(target=produce, args=(queue,)).start()
    queue.get()


def hung_file():
    Path(OPTIONS["path"]).read_bytes()


def silent_peer():
    server = socket.create_server(("127.0.0.1", 4455))
    socket.create_connection(server.getsockname()).recv(1)


def file_lock():
    with open(f"{PANEL}.lock", "w") as first, open(f"{PANEL}.lock", "w") as second:
        fcntl.flock(first, fcntl.LOCK_EX)
        fcntl.flock(second, fcntl.LOCK_EX)


def stuck_child():
    subprocess.run(["sleep", "100000"])


def upload_logs(logs):
    while True:
        logs.get()


def cannot_exit():
    threading.Thread(target=upload_logs, args=(multiprocessing.Queue(),)).start()
    exception()


def never_joins():
    threading.Event().wait()


def decode():
    with cache_lock, cache_lock:
        pass


# Crashes


def exception():
    raise ValueError("a bad batch")


def segfault():
    ctypes.string_at(0)


def dumps_core():
    """Its core goes to a slow disk, as that of a large process takes minutes on any."""
    os.chdir(OPTIONS["path"])
    Path("cgroup/cgroup.procs").write_text(str(os.getpid()))
    resource.setrlimit(resource.RLIMIT_CORE, (resource.RLIM_INFINITY,) * 2)
    segfault()


def abort():
    os.abort()


def out_of_memory():
    (Path(OPTIONS["path"]) / "cgroup.procs").write_text(str(os.getpid()))
    kept = []
    while True:
        kept.append(b"x" * (16 << 20))


def early_exit():
    sys.exit(0)


# Look-alikes


def write_shards():
    with open(f"{PANEL}.shards", "wb") as file:
        for _ in for_a_while():
            file.seek(0)
            file.write(bytes(1 << 20))
            time.sleep(2)


def upload():
    script = f"for i in $(seq {int(SECONDS)}); do head -c 2000000 /dev/zero > {PANEL}.shards; sleep 1; done"
    subprocess.run(["sh", "-c", script])


def score():
    with torch.no_grad():
        for _ in for_a_while():
            model(torch.rand(2048, 16))
            time.sleep(0.1)


def long_step():
    weights = torch.rand(600, 600)
    for _ in for_a_while():
        weights @ weights


def one_sleep():
    time.sleep(SECONDS)


def download():
    server = socket.create_server(("127.0.0.1", 4455))
    script = "import socket, time\ns = socket.create_connection(('127.0.0.1', 4455))\n"
    script += f"for _ in range({int(SECONDS)}): s.send(bytes(4096)); time.sleep(1)"
    subprocess.run(["setsid", "--fork", sys.executable, "-c", script])
    connection = server.accept()[0]
    while connection.recv(1 << 16):
        pass


def compiles():
    for size in for_a_while():
        torch.compiler.reset()
        torch.compile(model)(torch.rand(size + 2, 16)).sum().backward()


def prompt():
    os.dup2(os.openpty()[1], 0)
    input("done; press Enter")


def serve():
    asyncio.run(asyncio.Event().wait())


def debugger():
    os.dup2(os.openpty()[1], 0)
    pdb.set_trace()
    return PLAY


def nothing():
    pass


IN_WORKER = {"stuck_worker": decode, "worker_dumps_core": dumps_core, "worker_out_of_memory": out_of_memory}


class Samples(Dataset):
    def __init__(self, rank):
        self.fault = IN_WORKER.get(PLAY) if rank == VICTIM else None

    def __len__(self):
        return 10**7

    def __getitem__(self, index):
        if self.fault and GO.exists():
            begin()
            self.fault()
        return torch.rand(16)


def idle_server(rank):
    """Never trains: rank 0 waits for a request, and the others for rank 0 to pass it on."""
    Panel.open(PANEL).steps = 10**6
    begin()
    serve() if rank == 0 else dist.broadcast(torch.zeros(1), 0)


def train(rank):
    global side_group
    trained = nn.parallel.DistributedDataParallel(model) if dist.is_initialized() else model
    side_group = dist.new_group() if PLAY == "wrong_group" else None
    optimizer, panel = torch.optim.SGD(model.parameters(), lr=0.01), Panel.open(PANEL)
    has_played = PLAY in (*IN_WORKER, "compiles") or BEGAN.exists()
    if PLAY == "compiles" and rank == VICTIM:
        begin()
        compiles()
        OVER.touch()
    for step, batch in enumerate(DataLoader(Samples(rank), 4, num_workers=int(PLAY in IN_WORKER))):
        optimizer.zero_grad()
        loss = trained(batch).sum()
        time.sleep(0.1)
        if rank == VICTIM and not has_played and PLAY != "finishes" and GO.exists():
            has_played = True
            begin()
            globals()[PLAY]()
            OVER.touch()
        loss.backward()
        optimizer.step()
        panel.steps += rank == 0
        if PLAY == "finishes" and step == 100:
            begin()
            break


def heartbeat():
    while True:
        time.sleep(0.25)


def main():
    threading.Thread(target=heartbeat, daemon=True).start()
    torch.set_num_threads(1)
    rank = int(os.environ.get("RANK", 0))
    if PLAY == "never_joins" and rank == VICTIM:
        begin()
        never_joins()
    if "WORLD_SIZE" in os.environ:
        # Gloo's store would keep the addresses of the ranks from before a restart.
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        store, _, world = next(dist.rendezvous("env://"))
        timeout = timedelta(seconds=float(OPTIONS.get("timeout", 1800)))
        dist.init_process_group(
            "gloo", store=dist.PrefixStore(attempt, store), rank=rank, world_size=world, timeout=timeout
        )
    try:
        idle_server(rank) if PLAY == "idle_server" else train(rank)
    finally:
        if dist.is_initialized():
            dist.destroy_process_group()


if __name__ == "__main__":
    main()
