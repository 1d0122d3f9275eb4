"""How much latency the requests probe adds to a real server: pairs of short runs of one server, with and without it."""

import argparse
import os
import socket
import statistics
import tempfile
import time
from collections import Counter
from pathlib import Path

from harness import median_with_interval
from meters import bpf_s, timing_bpf
from stallwatch.config import Config
from stallwatch.probes.bpf import maps
from stallwatch.probes.host import Host
from stallwatch.probes.probe import Context
from stallwatch.probes.requests.tracer import Tracer
from support.model_servers import llama_server, python_server
from support.stage import CPUS, Stage

RUN_S = 0.05


def ask(client: socket.socket, message: bytes) -> float:
    """Returns a request's time. Each reply here comes with a length, or in chunks."""
    began = time.perf_counter()
    client.sendall(message)
    reply = b""
    while True:
        reply += client.recv(1 << 16)
        head, _, body = reply.partition(b"\r\n\r\n")
        length = head.lower().partition(b"content-length:")[2].split()
        if len(body) == int(length[0]) if length else body.endswith(b"0\r\n\r\n"):
            return time.perf_counter() - began


def other_traffic_s(count: int) -> float:
    """Returns the BPF time for each message between two sockets of no server."""
    with socket.create_server(("127.0.0.1", 0)) as listener, socket.create_connection(listener.getsockname()) as one:
        with listener.accept()[0] as other:
            before = bpf_s(os.getpid())
            for _ in range(count // 2):
                for sender, receiver in ((one, other), (other, one)):
                    sender.send(b"x")
                    receiver.recv(1)
        return (bpf_s(os.getpid()) - before) / count


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, default=400)
    parser.add_argument("--rate", type=float, default=1000, help="the most requests a second")
    parser.add_argument("--work", type=int, default=2, help="sets the length of a request to uvicorn")
    parser.add_argument("--tokens", type=int, default=1, help="with more than one, the reply is streamed")
    parser.add_argument("--llama", action="store_true", help="use llama.cpp's server instead of uvicorn")
    options = parser.parse_args()
    os.sched_setaffinity(0, CPUS[:1])
    with tempfile.TemporaryDirectory() as folder, Stage(Path(folder)) as stage:
        server = (
            llama_server(stage, cpus=CPUS[-1:])
            if options.llama
            else python_server(stage, cpus=CPUS[-1:], work=options.work)
        )
        path, body = server.request(tokens=options.tokens, stream=int(options.tokens > 1))
        message = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
        tracer = Tracer(Context(Host(), Config()))
        address = int.from_bytes(socket.inet_aton(server.host), "little")
        tracer.watch({maps.Endpoint(os.stat("/proc/self/ns/net").st_ino, address, server.port)})

        counts: Counter[str] = Counter()

        def run(probed: bool) -> list[float]:
            tracer.attach() if probed else tracer.program.detach()
            times: list[float] = []
            time.sleep(0.01)  # the same pause before each run
            with socket.create_connection((server.host, server.port)) as client:
                began = time.monotonic()
                while time.monotonic() < began + RUN_S or len(times) < 3:
                    times.append(ask(client, message))
                    time.sleep(max(0, began + len(times) / options.rate - time.monotonic()))
            counts["sent"] += probed * len(times)
            counts["runs"] += probed
            if probed and not counts["runs"] % round(1 / RUN_S):  # as the daemon does, once for each second of load
                counts["timed"] += sum(sum(one.times.values()) for one in tracer.read().values())
                assert counts["timed"] == counts["sent"], counts
            tracer.program.detach()
            return times

        run(False)
        pairs = [{probed: run(probed) for probed in (n % 2 == 0, n % 2 == 1)} for n in range(options.pairs)]
        with timing_bpf():
            count = sum(len(run(True)) for _ in range(20))
            each_s = bpf_s(os.getpid()) / count
            tracer.attach()
            other_s = other_traffic_s(20_000)
    medians = [{probed: statistics.median(times) for probed, times in pair.items()} for pair in pairs]
    middle, low, high = (ratio - 1 for ratio in median_with_interval([pair[True] / pair[False] for pair in medians]))
    print(
        f"requests of {1000 * statistics.median(pair[False] for pair in medians):.2f} ms,"
        f" {statistics.median(len(pair[False]) for pair in pairs) / RUN_S:.0f} a second: median {middle:+.2%}"
        f" (95% interval {low:+.2%} to {high:+.2%}), {len(pairs)} pairs\n"
        f"in BPF: {1e6 * each_s:.1f} us a request, and {1e6 * other_s:.2f} us a message of other traffic"
    )


if __name__ == "__main__":
    main()
