"""The jobs that the tests watch: `workloads.py NAME KIND [ARGUMENT...]`. Each starts when its input closes."""

import ctypes
import importlib
import itertools
import mmap
import os
import random
import signal
import socket
import struct
import sys
import threading
import time
import zlib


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


def busy_until_signalled(kind, *arguments):
    signal.signal(signal.SIGUSR1, lambda *_: globals()[kind](*arguments))
    busy()


def asleep():
    signal.pause()


def compute(seconds):
    end = time.thread_time() + float(seconds)
    while time.thread_time() < end:
        sum(range(1000))


def half_busy(seconds=0.02):
    while True:
        compute(seconds)
        time.sleep(float(seconds))


def draw_random():
    while True:
        os.getrandom(1 << 16)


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


def _heap(mib):
    memory = mmap.mmap(-1, int(mib) << 20, flags=mmap.MAP_PRIVATE)
    memory.madvise(mmap.MADV_NOHUGEPAGE)
    memory[::4096] = b"x" * (len(memory) // 4096)
    return memory


def _touch(memory):
    while True:
        start = 4096 * random.randrange(len(memory) // 4096 - 16)
        sum(memory[start : start + 16 * 4096 : 4096] * 10)


def touch_memory(mib):
    # NUMA balancing leaves the local pages of a process with one thread alone.
    threading.Thread(target=asleep, daemon=True).start()
    memory = _heap(mib)
    ready()
    _touch(memory)


def touch_file(path):
    _touch(mmap.mmap(os.open(path, os.O_RDONLY), 0, prot=mmap.PROT_READ))


def renew_memory(mib_per_s):
    while True:
        _heap(1).close()
        time.sleep(1 / float(mib_per_s))


def _kib(path, name):
    with open(path) as file:
        return int(file.read().partition(f"{name}:")[2].split()[0])


def fill_node(node):
    kept = [_heap(_kib(f"/sys/devices/system/node/node{node}/meminfo", "MemFree") >> 10)]
    ready()
    signal.pause()
    return kept


def take_memory(more_mib):
    """Locks all that the node has, and more. Only for a guest."""
    size = (_kib("/proc/meminfo", "MemAvailable") << 10) + (int(more_mib) << 20)
    kept = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | 0x2000)  # MAP_LOCKED
    ready()
    signal.pause()
    return kept


def scan_file(path):
    buffer = bytearray(1 << 16)
    with open(path, "rb", buffering=0) as file:
        while True:
            if not file.readinto(buffer):
                file.seek(0)
            sum(buffer[::16])


def _direct(path, size=4096):
    return os.open(path, os.O_RDWR | os.O_DIRECT), mmap.mmap(-1, size)


def read_disk(path, pause_s=0):
    fd, buffer = _direct(path)
    while True:
        os.preadv(fd, [buffer], 4096 * random.randrange(8192))
        if pause_s:
            time.sleep(float(pause_s))


def read_some(path, reads):
    fd, buffer = _direct(path)
    for block in range(int(reads)):
        os.preadv(fd, [buffer], 4096 * block)


def write_disk(path):
    fd, buffer = _direct(path, 1 << 16)
    while True:
        os.pwritev(fd, [buffer], len(buffer) * random.randrange(512))


def dirty_pages(path, mib):
    fd, data = os.open(path, os.O_WRONLY), bytes(1 << 20)
    for at in itertools.cycle(range(64, int(mib))):
        os.pwrite(fd, data, at << 20)


def read_deep(path, depth, kib=4):
    """Keeps `depth` reads in flight with the kernel's AIO, in batches of half as many."""
    setup, submit, reap = (0, 2, 4) if os.uname().machine == "aarch64" else (206, 209, 208)
    libc, depth, size = ctypes.CDLL(None), int(depth), int(kib) << 10

    def call(*arguments):
        result = libc.syscall(*map(ctypes.c_long, arguments))
        assert result >= 0
        return result

    (fd, buffer), context = _direct(path, size), ctypes.c_ulong()
    call(setup, depth, ctypes.addressof(context))
    target = ctypes.addressof(ctypes.c_char.from_buffer(buffer))
    # Far enough apart that the kernel does not merge them.
    places = (n * 2 * size % (32 << 20) for n in random.sample(range(depth), depth))
    blocks = [ctypes.create_string_buffer(struct.pack("=20xIQQQ16x", fd, target, size, at)) for at in places]
    batch, events = (ctypes.c_void_p * depth)(*map(ctypes.addressof, blocks)), (ctypes.c_uint64 * (4 * depth))()
    done = depth
    while True:
        call(submit, context.value, done, ctypes.addressof(batch))
        done = call(reap, context.value, depth // 2, depth, ctypes.addressof(events), 0)
        batch[:done] = events[1 : 4 * done : 4]


def train(path, step_s=0.03):
    """A step reads its batch, and computes."""
    fd, buffer = _direct(path)
    while True:
        for _ in range(20):
            os.preadv(fd, [buffer], 4096 * random.randrange(8192))
        compute(step_s)


def checkpoints(path, mib, every_s):
    data = os.urandom(1 << 20)
    while True:
        busy(every_s)
        with open(path, "wb", buffering=0) as file:
            for _ in range(int(mib)):
                file.write(data)
            os.fsync(file.fileno())


def send_packets(address, batch):
    """The kernel cuts each send into `batch` packets."""
    sender, data = socket.socket(type=socket.SOCK_DGRAM), bytes(64 * int(batch))
    sender.setsockopt(socket.SOL_UDP, 103, 64)  # UDP_SEGMENT
    while True:
        sender.sendto(data, (address, 9))


def decode(size):
    return sum(range(size))


def normalise(size):
    total = 0
    for number in range(size // 6):
        total += number * number
    return total


def größe(size):
    return zlib.crc32(bytes(size))


def three_functions():
    while True:
        for function in (decode, normalise, größe):
            function(random.randrange(20_000, 60_000))


def long_nap():
    time.sleep(0.3)


def short_nap():
    time.sleep(0.02)


def two_naps():
    while True:
        long_nap()
        for _ in range(5):
            short_nap()


def replace_with(*command):
    os.execv(command[0], command)


def fork_storm(*command):
    """Its children take turns at running Python for a moment, and at becoming the command."""
    while True:
        for work in (lambda: decode(50_000), lambda: replace_with(*command)):
            if not os.fork():
                work()
                os._exit(0)
            os.wait()


def with_pid(pid, *command):
    """By clone3, which changes no setting of the machine."""
    wanted = ctypes.c_int(int(pid))
    arguments = (ctypes.c_uint64 * 10)(0, 0, 0, 0, signal.SIGCHLD, 0, 0, 0, ctypes.addressof(wanted), 1)
    if not ctypes.PyDLL(None).syscall(435, arguments, ctypes.sizeof(arguments)):
        replace_with(*command)
    os.wait()


def trains(*arguments):
    importlib.import_module("training").main(*arguments)


def serve(kind, panel, *arguments):
    server = getattr(importlib.import_module("servers"), kind)
    server(importlib.import_module("training").Panel.open(panel), *arguments, ready)


def ready():
    print("ready", flush=True)


SLOW_TO_START = ("touch_memory", "fill_node", "take_memory", "serve")

if __name__ == "__main__":
    name, kind, *arguments = sys.argv[1:]
    with open("/proc/self/comm", "w") as comm:
        comm.write(name)
    sys.stdin.read()
    if kind not in SLOW_TO_START:
        ready()
    globals()[kind](*arguments)
