"""The jobs that the tests watch: `workloads.py NAME KIND [ARGUMENT...]`. Each starts when its input closes."""

import mmap
import os
import random
import sys
import threading
import time


def busy(seconds="inf"):
    end = time.monotonic() + float(seconds)
    while time.monotonic() < end:
        sum(range(1000))


def workers(*cpus):
    """A launcher that only waits, and a busy child for each argument: a CPU to pin it to, or `any`."""
    for cpu in cpus:
        if not os.fork():
            if cpu != "any":
                os.sched_setaffinity(0, {int(cpu)})
            busy()
    os.wait()


def in_thread():
    thread = threading.Thread(target=busy)
    thread.start()
    thread.join()


def half_busy():
    while True:
        start = time.thread_time()
        while time.thread_time() < start + 0.02:
            pass
        time.sleep(0.02)


def yielding():
    while True:
        os.sched_yield()


def short_children():
    """Like a build: a busy parent, and children that live for a few milliseconds."""
    while True:
        if not os.fork():
            busy("0.01")
            os._exit(0)
        busy("0.01")
        os.wait()


def churn_memory():
    while True:
        with mmap.mmap(-1, 1 << 20, flags=mmap.MAP_PRIVATE) as memory:
            memory[::4096] = bytes(256)


def fill_memory():
    """Keeps every page that it touches, as a job does while it starts. It takes up to 2 GiB."""
    kept = []
    for _ in range(2048):
        kept.append(mmap.mmap(-1, 1 << 20, flags=mmap.MAP_PRIVATE))
        kept[-1][::4096] = bytes(256)
    time.sleep(3600)


def copy(path):
    with open(path, "rb", buffering=0) as file:
        while True:
            file.read(1 << 16)


def read_disk(path):
    fd, buffer = os.open(path, os.O_RDONLY | os.O_DIRECT), mmap.mmap(-1, 4096)
    while True:
        os.preadv(fd, [buffer], 4096 * random.randrange(8192))


if __name__ == "__main__":
    name, kind, *arguments = sys.argv[1:]
    with open("/proc/self/comm", "w") as comm:
        comm.write(name)
    sys.stdin.read()
    print("ready", flush=True)
    globals()[kind](*arguments)
