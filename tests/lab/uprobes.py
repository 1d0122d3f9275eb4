"""Checks the step probes on any kernel and architecture, with two functions of libc in place of PyTorch's."""

import ctypes
import os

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
