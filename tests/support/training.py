"""A training-like job for `workloads.py`, with knobs that a test turns while it runs, and a count of its own steps."""

import contextlib
import ctypes
import gc
import itertools
import mmap
import multiprocessing
import os
import queue
import random
import socket
import threading
import time
import zlib


class Panel(ctypes.Structure):
    """Lies in a file that the test, the job and its servers all map."""

    _fields_ = [
        (name, ctypes.c_double)
        for name in (
            *("transform_s", "extra_s", "extra_share", "collect_every", "server_s", "evaluates", "saves"),
            *("mapped_from_bytes", "kernel_s"),
            *("step_s", "slower_forward", "slower_logging", "varies", "evaluate_every", "save_every", "ranges"),
            "trial",
            *("steps", "cpu_s", "collector_s", "input_s", "extra_total_s", "loader_pid", "last_rank_pid"),
        )
    ]

    @classmethod
    def open(cls, path):
        with open(path, "a+b") as file:
            file.truncate(ctypes.sizeof(cls))
            return cls.from_buffer(mmap.mmap(file.fileno(), 0))


def _burner(name):
    """Each stage needs a function of its own, to be told from the others in a profile."""
    scope = {"time": time}
    body = "end = time.thread_time() + seconds\n while time.thread_time() < end: sum(range(1000))"
    exec(compile(f"def {name}(seconds):\n {body}", __file__, "exec"), scope)
    return scope[name]


forward, augment, log_metrics = map(_burner, ("forward", "augment", "log_metrics"))


def reader(source, reads):
    """`source` is a file or device, a port on loopback, or nothing."""
    if not source:
        return lambda: None
    if source.isdecimal():
        link = socket.create_connection(("127.0.0.1", int(source)), timeout=60)
        stream = link.makefile("rb")
        return lambda: [link.sendall(b"GET") or stream.read(1 << 16) for _ in range(reads)]
    fd, buffer = os.open(source, os.O_RDONLY | os.O_DIRECT), mmap.mmap(-1, 4096)
    return lambda: [os.preadv(fd, [buffer], 4096 * random.randrange(8192)) for _ in range(reads)]


def batches(panel, options):
    read = reader(options["source"], int(options["reads"]))
    while True:
        read()
        augment(panel.transform_s)
        yield bytes(1024)


def load(panel, options, ready):
    panel.loader_pid = threading.get_native_id()
    if options["loader_cpu"]:
        os.sched_setaffinity(0, {int(options["loader_cpu"])})
    for batch in batches(panel, options):
        ready.put(batch)


def feed(panel, options):
    if options["loader"] == "none":
        return batches(panel, options).__next__
    in_thread = options["loader"] == "thread"
    ready = queue.Queue(4) if in_thread else multiprocessing.Queue(4)
    (threading.Thread if in_thread else multiprocessing.Process)(target=load, args=(panel, options, ready)).start()
    return ready.get


def make_garbage():
    for _ in range(20_000):
        cycle = []
        cycle.append(cycle)


def evaluate(panel, next_batch):
    while panel.evaluates:
        next_batch()
        forward(0.002)


def train(panel, options, rank, meet):
    last = rank == int(options["ranks"]) - 1
    if last:
        panel.last_rank_pid = os.getpid()
    if options["cpus"]:
        os.sched_setaffinity(0, {int(options["cpus"].split(",")[rank])})
    next_batch, gpu_s = feed(panel, options), float(options["gpu_s"])
    wait_for_gpu = _spinner(options["cuda"], gpu_s) if options["cuda"] else lambda: gpu_s and time.sleep(gpu_s)
    for step in itertools.count(1):
        next_batch()
        forward(float(options["step_s"]))
        if options["garbage"]:
            make_garbage()
        if last:
            log_metrics(panel.extra_s)
        if last and panel.collect_every and step % panel.collect_every == 0:
            began = time.thread_time()
            gc.collect()
            panel.collector_s += (time.thread_time() - began) * (rank == 0)
        wait_for_gpu()
        evaluate(panel, next_batch)
        meet(step)
        if rank == 0:
            panel.steps, panel.cpu_s = step, time.thread_time()


def _spinner(library, seconds):
    """As CUDA waits, with a proxy thread as NCCL has."""
    cuda = ctypes.CDLL(library)
    threading.Thread(target=cuda.proxy, daemon=True).start()
    return lambda: cuda.spin_for(ctypes.c_double(seconds))


def _meetings(options):
    ranks = int(options["ranks"])
    if options["cuda"]:
        reached, cuda = multiprocessing.RawArray(ctypes.c_long, ranks), ctypes.CDLL(options["cuda"])
        return [lambda step, rank=rank: cuda.spin_for_all(reached, ranks, rank, step) for rank in range(ranks)]
    barrier = multiprocessing.Barrier(ranks)
    return [lambda _: barrier.wait()] * ranks


DEFAULTS = {
    "step_s": "0.02",
    "gpu_s": "0",
    "ranks": "1",
    "cpus": "",
    "cuda": "",
    "loader": "none",
    "loader_cpu": "",
    "source": "",
    "reads": "1",
    "heap": "0",
    "garbage": "",
    "background_cpu": "",
    "rival": "",
}


def in_background(cpu):
    os.sched_setaffinity(0, {cpu})
    data = os.urandom(1 << 20)
    while True:
        zlib.compress(data)  # without the interpreter's lock


def main(path, *pairs):
    with contextlib.suppress(RuntimeError):
        multiprocessing.set_start_method("fork")
    panel, options = Panel.open(path), DEFAULTS | dict(pair.split("=", 1) for pair in pairs)
    gc.disable()
    heap = [[number] for number in range(int(options["heap"]))]
    gc.collect()
    gc.enable()
    if options["background_cpu"]:
        threading.Thread(target=in_background, args=(int(options["background_cpu"]),)).start()
    if options["rival"]:
        threading.Thread(target=log_metrics, args=(1e9,)).start()
    if options["ranks"] == "1":
        train(panel, options, 0, lambda _: None)
    for rank, meet in enumerate(_meetings(options)):
        multiprocessing.Process(target=train, args=(panel, options, rank, meet)).start()
    os.wait()
    return heap
