"""How much the whole daemon slows a real server's requests: one long run, in short slices with and without it.

One client sends requests back to back, on another CPU than the server's. So each of them meets the hooks of both sides.
"""

import argparse
import os
import random
import socket
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from pathlib import Path

from slowdown import CONFIG, describe
from switched import PREFIX, Switch

from harness import daemon
from meters import bpf_programs, timing_bpf
from stallwatch import Client
from support.model_servers import Server, llama_server, python_server
from support.stage import CPUS, Stage

# The CPUs idle while the daemon is switched, and are slow after that. So each slice begins with untimed requests.
LEAD_S, SLICE_S = 0.02, 0.05
WARM_UP_S, WARM_UP_DEADLINE_S = 5, 60
# Each with the knobs of its requests.
SERVERS: dict[str, tuple[Callable[..., Server], dict[str, int]]] = {
    "fast": (python_server, {"work": 2}),
    "slower": (python_server, {"work": 30}),
    "stream": (python_server, {"work": 10, "tokens": 8, "stream": 1}),
    "llama": (llama_server, {"tokens": 8, "stream": 1}),
}
# As Python's `requests` sends it.
HEAD = (
    "POST {} HTTP/1.1\r\nHost: localhost\r\nUser-Agent: python-requests/2.32.3\r\nAccept-Encoding: gzip, deflate\r\n"
    "Accept: */*\r\nConnection: keep-alive\r\nContent-Length: {}\r\nContent-Type: application/json\r\n\r\n"
)


def ask(client: socket.socket, message: bytes) -> float:
    """Returns a request's time. Each reply here comes with a length, or in chunks."""
    began = time.perf_counter()
    client.sendall(message)
    reply = b""
    while part := client.recv(1 << 16):
        reply += part
        head, _, body = reply.partition(b"\r\n\r\n")
        length = head.lower().partition(b"content-length:")[2].split()
        if len(body) == int(length[0]) if length else body.endswith(b"0\r\n\r\n"):
            return time.perf_counter() - began
    sys.exit("The server closed the connection.")


def run_slice(server: Server, message: bytes, keeps_alive: bool) -> list[float]:
    """Returns the times of the requests of one slice, its lead included."""
    times: list[float] = []
    end = time.monotonic() + LEAD_S + SLICE_S
    while time.monotonic() < end or len(times) < 3:
        with socket.create_connection((server.host, server.port)) as client:
            times.append(ask(client, message))
            while keeps_alive and (time.monotonic() < end or len(times) < 3):
                times.append(ask(client, message))
    return times


def pair(run: Callable[[], list[float]], switch: Switch) -> tuple[float, float]:
    """Returns the mean time of a request with the daemon, and without it."""
    means = {}
    for is_on in random.sample((True, False), 2):
        if not is_on:  # switching disturbs the machine for a while, so both kinds of slice follow it
            with switch.on():
                pass
        with switch.on() if is_on else nullcontext():
            times = run()
        means[is_on] = statistics.fmean(times[max(1, round(len(times) * LEAD_S / (LEAD_S + SLICE_S))) :])
    return means[True], means[False]


def warm_up(run: Callable[[], list[float]], switch: Switch, path: str) -> None:
    """Waits until the daemon times the server's requests."""
    deadline = time.monotonic() + WARM_UP_DEADLINE_S
    while time.monotonic() < deadline:
        with switch.on():
            end = time.monotonic() + WARM_UP_S
            while time.monotonic() < end:
                run()
            with Client(path) as client:
                if any(job.requests and job.requests.count for job in client.check().signals.jobs or ()):
                    return
    sys.exit("The daemon does not time the server's requests.")


def bpf_text(run: Callable[[], list[float]], switch: Switch, pid: int) -> str:
    """Gives the time that each BPF program takes for a request. Timing them adds to it."""
    before = bpf_programs(pid)
    with timing_bpf(), switch.on():
        count = sum(len(run()) for _ in range(20))
    each_us = {name: 1e6 * (spent - before[name][0]) / count for name, (spent, _) in bpf_programs(pid).items()}
    return ", ".join(f"{name} {us:.1f}" for name, us in sorted(each_us.items(), key=lambda one: -one[1]) if us >= 0.05)


def measure(name: str, seconds: float) -> None:
    start, knobs = SERVERS[name]
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder, Stage(Path(folder)) as stage:
        server = start(stage, cpus=CPUS[-1:])
        path, body = server.request(**knobs)
        run = partial(run_slice, server, (HEAD.format(path, len(body)) + body).encode(), start is python_server)
        with daemon(folder, "--pid", str(server.pid), settle=False, prefix=PREFIX, config=CONFIG) as pid:
            os.sched_setaffinity(0, CPUS[:1])
            switch = Switch(pid)
            switch.stop()
            warm_up(run, switch, f"{folder}/socket")
            end, pairs = time.monotonic() + seconds, []
            while time.monotonic() < end:
                pairs.append(pair(run, switch))
            print(f"{name}, {1000 * statistics.median(off for _, off in pairs):.2f} ms: {describe(pairs, 'request')}")
            print(f"  in BPF, us a request: {bpf_text(run, switch, pid)}", flush=True)
            os.sched_setaffinity(0, CPUS)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--server", choices=SERVERS, action="append")
    parser.add_argument("--seconds", type=float, default=180, help="of each server's run, after its warm-up")
    options = parser.parse_args()
    for name in options.server or SERVERS:
        measure(name, options.seconds)


if __name__ == "__main__":
    main()
