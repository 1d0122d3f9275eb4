"""Checks the probes of steps and hangs on any kernel and architecture, with functions of libc in place of PyTorch's."""

import ctypes
import os
import subprocess

from stallwatch.config import Config
from stallwatch.probes.bpf import maps
from stallwatch.probes.bpf.loader import load_with_btf
from stallwatch.probes.bpf.uprobes import Uprobes
from stallwatch.probes.host import Host
from stallwatch.probes.probe import Context
from stallwatch.probes.steps.boundaries import OPTIMIZER_STEP
from support.command import wait_for

TARGETS = {"on_range": ("strverscmp",), "on_backward": ("getpagesize",)}


def counts_steps():
    """Tells whether five steps that this process acts out are counted."""
    context, libc = Context(Host(), Config()), ctypes.CDLL(None)
    load_with_btf(context, "queue", {}).close()
    program = load_with_btf(context, "steps", {})
    probes = Uprobes(context, program, os.getpid(), r"libc\.so\.6", TARGETS)
    probes.want(TARGETS)
    wait_for(lambda: len(probes.attached) == len(TARGETS), lambda: probes.error)
    batch, step = (
        ctypes.pointer(ctypes.c_char_p(name)) for name in (b"enumerate(DataLoader)#_", b"Optimizer.step#SGD")
    )
    libc.getpagesize()
    for _ in range(5):
        libc.strverscmp(batch, batch)
        libc.getpagesize()
        libc.strverscmp(step, step)
    probes.close()
    return sum(mark.kind == OPTIMIZER_STEP for _, mark in program.map(maps.MARKS).items()) == 5


def notes_collectives_and_exits():
    """Tells whether the seven arguments of an acted-out collective are read, and how a child was ended."""
    context, libc = Context(Host(), Config()), ctypes.CDLL(None)
    program, targets = load_with_btf(context, "collectives", {}), {"on_nccl_work": ("getnameinfo",)}
    probes = Uprobes(context, program, os.getpid(), r"libc\.so\.6", targets)
    probes.want(targets)
    wait_for(lambda: probes.attached, lambda: probes.error)
    libc.getnameinfo(None, ctypes.pointer(ctypes.c_char_p(b"7")), None, 0, None, 15, ctypes.c_uint64(5121))
    probes.close()
    calls = [(group.id, one.kind, one.number) for group, one in program.map(maps.GROUPS).items()]
    program = load_with_btf(context, "exits", {})
    for function in ("on_signal", "on_exit"):
        program.attach(function)
    with subprocess.Popen(["sleep", "600"]) as child:
        program.map(maps.FATES).set(child.pid, maps.Fate())
        child.terminate()
    fate = program.map(maps.FATES).get(child.pid)
    return calls == [(ord("7"), 15, 5121)] and (fate.code, fate.asked_signal, fate.sender) == (15, 15, os.getpid())
