"""What the benchmarks share: processes that are always cleaned up, and a report through pyperf."""

import http.client
import itertools
import math
import os
import signal
import socket
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import pyperf

from stallwatch import Client, DaemonUnreachable

STALLWATCH = str(Path(sys.executable).with_name("stallwatch"))
CLIENTS = {
    "watched": "`stallwatch watch` is connected",
    "followed": "a client takes a whole answer on every tick, as `top` does",
}
FOLLOWER = "import sys, stallwatch\nfor _ in stallwatch.Client(sys.argv[1]).follow(): pass"


@contextmanager
def running(*command: str, stdout: int | None = None) -> Iterator["subprocess.Popen[bytes]"]:
    process = subprocess.Popen(command, start_new_session=True, stdout=stdout, stderr=subprocess.DEVNULL)
    try:
        yield process
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


@contextmanager
def connected(kind: str | None, socket_path: str) -> Iterator[None]:
    """Runs one of the `CLIENTS`, or none for any other `kind`."""
    commands = {"watched": (STALLWATCH, "watch", "--socket"), "followed": (sys.executable, "-c", FOLLOWER)}
    if kind not in commands:
        yield
        return
    with running(*commands[kind], socket_path, stdout=subprocess.DEVNULL) as client:
        yield
        if client.poll() is not None:
            sys.exit("The client ended early.")


@contextmanager
def daemon(
    folder: str, *arguments: str, settle: bool = True, prefix: Sequence[str] = (), config: str = ""
) -> Iterator[int]:
    """With every probe on. Gives its PID; its socket is `folder/socket`."""
    Path(folder, "config.toml").write_text(config)
    places = ("--socket", f"{folder}/socket", "--state-dir", folder, "--config", f"{folder}/config.toml")
    with running(*prefix, STALLWATCH, "daemon", *places, *arguments) as process:
        while process.poll() is None:
            with suppress(DaemonUnreachable), Client(f"{folder}/socket") as client:
                if settle:
                    client.check()
                loaders = {probe.name: probe.loader or "" for probe in client.status().probes}
                if not all(loaders[name].startswith("ebpf") for name in ("jobs", "block", "profile")):
                    sys.exit("The benchmarks need eBPF: run them as root.")
                break
            time.sleep(0.1)
        else:
            sys.exit("The daemon did not start.")
        yield process.pid


@contextmanager
def exporter() -> Iterator[tuple[int, Callable[[], None]]]:
    """Debian's node exporter. Gives its PID, and a function that scrapes it as Prometheus does."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    connection = http.client.HTTPConnection("127.0.0.1", port)

    def scrape() -> None:
        connection.request("GET", "/metrics", headers={"Accept-Encoding": "gzip"})
        response = connection.getresponse()
        if not response.read() or response.status != 200:
            sys.exit("The node exporter gave no metrics.")

    with running("prometheus-node-exporter", f"--web.listen-address=127.0.0.1:{port}") as process:
        while connection.sock is None and process.poll() is None:
            time.sleep(0.1)
            with suppress(ConnectionRefusedError):
                connection.connect()
        scrape()
        yield process.pid, scrape


def median_with_interval(values: Sequence[float]) -> tuple[float, float, float]:
    """Of 95%, by the sign test. Now and then the hypervisor takes a large bite out of one run, which swamps a mean."""
    size, ordered = len(values), sorted(values)
    tails = itertools.accumulate(math.comb(size, below) / 2**size for below in range(size))
    skipped = max(0, sum(tail <= 0.025 for tail in tails) - 1)
    return statistics.median(ordered), ordered[skipped], ordered[-1 - skipped]


def report(results: dict[str, list[float]], output: str | None) -> None:
    """Each value is in seconds. `output` takes the suite, for `python -m pyperf stats`."""
    runs = (pyperf.Run(values, metadata={"name": name}, collect_metadata=False) for name, values in results.items())
    suite = pyperf.BenchmarkSuite([pyperf.Benchmark([run]) for run in runs])
    for benchmark in suite.get_benchmarks():
        mean, deviation, most = benchmark.format_values(
            [benchmark.mean(), benchmark.stdev(), max(benchmark.get_values())]
        )
        print(f"{benchmark.get_name():<40} {mean} +- {deviation}, at most {most}")
    if output:
        suite.dump(output, replace=True)
