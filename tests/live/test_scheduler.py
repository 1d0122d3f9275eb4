"""What the scheduler's BPF programs count, against what the kernel and the job themselves know."""

import os
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

import pytest

from stallwatch.config import Config
from stallwatch.probes.bpf.loader import load_with_btf
from stallwatch.probes.host import Host
from stallwatch.probes.jobs.accounting import bpf_slots, bpf_threads
from stallwatch.probes.jobs.accounting.bpf_threads import BpfThreads
from stallwatch.probes.probe import Context
from stallwatch.probes.processes.table import ProcessTable
from stallwatch.probes.symbols.cache import SymbolCache
from support.command import wait_for
from support.marks import needs_ebpf, needs_two_cpus
from support.stage import CPUS

pytestmark = needs_ebpf

# For each line that it reads, it prints the value of that expression. Its child answers each byte that it is
# sent: a dot at once, and anything else after 10 ms, through a pipe or over TCP.
TALKER = """
import os, select, socket, sys, time
os.sched_setaffinity(0, {int(sys.argv[1])})
(there, ping), (back, pong) = os.pipe(), os.pipe()
with socket.create_server(("127.0.0.1", 0)) as server:
    near, far = socket.create_connection(server.getsockname()), server.accept()[0]
if not os.fork():
    while order := os.read(there, 1):
        if order != b".":
            time.sleep(0.01)
        os.write(far.fileno() if order == b"t" else pong, b".")
def rally(times):
    for _ in range(times):
        os.write(ping, b"."), os.read(back, 1)
def wait(order):
    os.write(ping, order)
    began = time.monotonic()
    ready = select.select([back, near.fileno()], [], [])[0][0]
    waited = time.monotonic() - began
    os.read(ready, 1)
    return waited
for line in sys.stdin:
    print(eval(line), flush=True)
"""
# For each line that it reads, it waits on a queue. Its thread fills that after 10 ms, unless the line is empty.
# It keeps some locks each time, so that the queue's next one is at another address.
TAKER = """
import queue, sys, threading, time
orders, batches, kept = queue.Queue(), queue.Queue(), []
def fill():
    while orders.get().strip():
        time.sleep(0.01), batches.put(1)
threading.Thread(target=fill, daemon=True).start()
for line in sys.stdin:
    kept += [threading.Lock() for _ in range(50)]
    orders.put(line), print(batches.get(), flush=True)
"""


class Tracer:
    def __init__(self, stage):
        self.context, self.table = Context(Host(), Config()), ProcessTable()
        self.threads, self.symbols = BpfThreads(self.context, self.table), self.context.shared(SymbolCache)
        stage.callback(self.symbols.close)
        stage.callback(self.threads.close)

    def read(self, *job_pids):
        activity = self.threads.read()
        job = {pid: self.table.refresh(self.context.host, pid) for pid in job_pids}
        self.symbols.follow(job.values())
        self.threads.explain(activity, [job], 1.0)
        return activity


def talker(stage):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    process = stage.start(sys.executable, "-c", TALKER, CPUS[-1], **pipes)
    stage.callback(process.stdin.close)
    stage.callback(process.stdout.close)

    def run(expression):
        print(expression, file=process.stdin, flush=True)
        return [float(word) for word in process.stdout.readline().strip("[]\n").split(",") if word != "None"]

    run("rally(1)")
    return process.pid, run


def schedstat(pid):
    return [int(ns) / 1e9 for ns in Path(f"/proc/{pid}/schedstat").read_text().split()[:2]]


def with_slots(monkeypatch, slots):
    def load(context, name, sizes):
        return load_with_btf(context, name, sizes | {"free_slots": slots})

    monkeypatch.setattr(bpf_threads, "load_with_btf", load)
    monkeypatch.setattr(bpf_threads, "ThreadSlots", lambda program, _: bpf_slots.ThreadSlots(program, slots))


def test_no_more_running_time_is_counted_than_the_cpus_have(stage):
    stage.workload("workers", *["any"] * (2 * os.cpu_count()))
    tracer, began = Tracer(stage), time.monotonic()
    tracer.read()
    running_s = 0.0
    while running_s < 2 * os.cpu_count():
        time.sleep(0.2)
        running_s += sum(thread.running_s for thread in tracer.read().threads.values())
    assert running_s <= 1.03 * os.cpu_count() * (time.monotonic() - began)


def test_a_thread_that_switches_all_the_time_is_counted_as_the_kernel_counts_it(stage):
    (pid, run), tracer = talker(stage), Tracer(stage)
    tracer.read()
    before = schedstat(pid)
    run("rally(30_000)")
    running_s, waiting_s = (after - start for after, start in zip(schedstat(pid), before, strict=True))
    thread = tracer.read().threads[pid]
    assert thread.cpu_wait_s == pytest.approx(waiting_s, rel=0.1, abs=0.01)
    assert thread.running_s >= 0.9 * running_s  # the kernel leaves out interrupts and stolen time


def test_waits_at_one_place_are_told_apart_by_their_wakers_even_after_many_short_ones(stage):
    (pid, run), tracer = talker(stage), Tracer(stage)
    tracer.read(pid)
    waited = run("[rally(200) or wait(order) for order in [b'p', b't', b't'] * 10]")
    seconds = Counter()
    for cause, one in tracer.read(pid).waits[pid].items():
        seconds[cause.reason] += one.wait_s if cause.waker_pid not in (0, os.getpid()) else 0
    over_tcp_s = sum(waited) - sum(waited[::3])
    assert 0.18 <= seconds["network"] <= 1.1 * over_tcp_s
    assert seconds["thread"] >= 0.09


def test_a_wait_on_a_queue_that_has_not_ended_is_for_the_thread_that_last_filled_it(stage):
    taker = stage.start(sys.executable, "-c", TAKER, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    stage.enter_context(taker.stdin), stage.enter_context(taker.stdout)
    tracer = Tracer(stage)

    def takes_a_batch_in_python():
        print("batch", file=taker.stdin, flush=True)
        taker.stdout.readline()
        tracer.read(taker.pid)
        stacks = tracer.threads.off_cpu_stacks({taker.pid})
        return any(one.tid == taker.pid and "Queue.get" in str(one.python) for one in stacks)

    wait_for(takes_a_batch_in_python)
    print(file=taker.stdin, flush=True)
    wait_for(lambda: "futex" in Path(f"/proc/{taker.pid}/wchan").read_text())
    tracer.read(taker.pid)
    (cause,) = tracer.read(taker.pid).waits[taker.pid]
    assert (cause.reason, cause.waker_pid) == ("thread", taker.pid)


@needs_two_cpus
def test_a_thread_that_got_its_cpu_unseen_is_found_running(stage):
    tracer = Tracer(stage)
    tracer.threads._program.detach()
    pids = {stage.workload("busy", cpus=[cpu]).pid for cpu in (CPUS[0], CPUS[-1])}
    wait_for(lambda: any(one.running_s for one in tracer.read().threads.values() if one.pid in pids))


def test_the_slots_of_threads_that_end_are_used_again(stage, monkeypatch):
    with_slots(monkeypatch, 1024)
    tracer, seen = Tracer(stage), set()
    script = "import threading\nfor _ in range(300): thread = threading.Thread(); thread.start(); thread.join()"
    for _ in range(5):
        process = stage.start(sys.executable, "-S", "-c", script)
        process.wait()
        seen |= {tid for tid, one in tracer.read().threads.items() if one.pid == process.pid}
    assert len(seen) >= 1500 and not tracer.threads.dropped


def test_threads_with_no_slot_are_counted_as_dropped(stage, monkeypatch):
    with_slots(monkeypatch, 1)
    tracer = Tracer(stage)
    stage.workload("workers", "any", "any")
    wait_for(lambda: tracer.read() and tracer.threads.dropped)
    assert len(tracer.read().threads) <= 1


def test_a_process_that_ended_unseen_is_forgotten_and_one_that_sleeps_is_not(stage, monkeypatch):
    monkeypatch.setattr(bpf_threads, "EXIT_CHECK_NS", 0)
    monkeypatch.setattr(bpf_threads, "DORMANT_NS", 0)
    tracer = Tracer(stage)
    ended, sleeping = (stage.start("sleep", "600") for _ in range(2))
    pids = {ended.pid, sleeping.pid}

    def asleep():
        tracer.read()
        return pids & {entry.tid for entry in tracer.threads._threads.read() if entry.state == bpf_threads.ASLEEP}

    wait_for(lambda: asleep() == pids)
    tracer.threads._program.detach()
    ended.kill()
    ended.wait()
    assert asleep() == {sleeping.pid}
    assert [tracer.table.by_pid[one.pid].alive for one in (ended, sleeping)] == [False, True]
