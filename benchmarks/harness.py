"""What the benchmarks share: processes that are always cleaned up, and a report through pyperf."""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import pyperf

from stallwatch import Client, DaemonUnreachable

STALLWATCH = str(Path(sys.executable).with_name("stallwatch"))


@contextmanager
def running(*command: str) -> Iterator["subprocess.Popen[bytes]"]:
    process = subprocess.Popen(command, start_new_session=True, stderr=subprocess.DEVNULL)
    try:
        yield process
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


@contextmanager
def daemon(folder: str, *arguments: str, settle: bool = True) -> Iterator[int]:
    """With the default config and every probe on. Gives its PID; its socket is `folder/socket`."""
    Path(folder, "config.toml").touch()
    places = ("--socket", f"{folder}/socket", "--state-dir", folder, "--config", f"{folder}/config.toml")
    with running(STALLWATCH, "daemon", *places, *arguments) as process:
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
