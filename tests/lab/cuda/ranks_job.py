"""One rank of a job over NCCL, in which a rank fails once a file exists: `ranks_job.py FILE PLAY RANK`."""

import ctypes
import os
import sys
import threading
import time
from pathlib import Path

import torch
import torch.distributed as dist

go, play, victim = Path(sys.argv[1]), sys.argv[2], int(sys.argv[3])


def deadlock():
    lock = threading.Lock()
    with lock, lock:
        pass


def endless_kernel():
    ctypes.CDLL(None).rig_launch(ctypes.c_uint64(10**15))
    torch.cuda.synchronize()


def lost_link():
    ctypes.c_int.in_dll(ctypes.CDLL(None), "rig_link_is_down").value = 1


def checkpoint():
    for _ in range(35):
        go.with_suffix(".shard").write_bytes(bytes(1 << 20))
        time.sleep(1)


def train():
    dist.init_process_group("nccl")
    model = torch.nn.Linear(64, 64, bias=False).cuda()
    optimizer, has_played = torch.optim.SGD(model.parameters(), lr=0.01), int(os.environ["RANK"]) != victim
    while True:
        loss = model(torch.ones(8, 64, device="cuda")).sum()
        loss.backward()
        time.sleep(0.05)
        if not has_played and go.exists():
            has_played = True
            globals()[play]()
        dist.all_reduce(model.weight.grad)
        optimizer.step()
        loss.item()


train()
