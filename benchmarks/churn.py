"""The daemon's memory while processes, jobs, servers, stalls and clients come and go, beside the node exporter's."""

import argparse
import itertools
import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from harness import CLIENTS, connected, daemon, exporter
from meters import children_mib, memory_mib
from stallwatch import Client
from support.launchers import launch
from support.stage import Stage

SHORT_A_SECOND = 100
JOB_EVERY_S, SERVER_EVERY_S, ASK_EVERY_S = 5, 30, 10
TORCH_EVERY_S, TORCH_RUNS_S = 300, 60
# Of the small jobs, one in so many runs under a CPU quota, and so gets a verdict.
THROTTLED_EVERY, QUOTA_CPUS = 4, 0.1
PARTS = 6
# Each has a name, functions and threads that the daemon has not seen, and is busy enough to stand in for a job.
JOB = """
import random, sys, threading, time
open("/proc/self/comm", "w").write(name := f"job{sys.argv[1]}")
names = [f"{name}_{number}" for number in range(int(sys.argv[2]))]
for one in names:
    exec(f"def {one}(depth): return {one}(depth - 1) if depth else (sum(range(10**5)), time.sleep(0.01))")
end = time.monotonic() + 8
while time.monotonic() < end:
    thread = threading.Thread(target=globals()[random.choice(names)], args=(random.randrange(20),))
    thread.start()
    thread.join()
"""
# It computes for each request, and has a client of its own, which keeps it a quarter busy.
SERVER = """
import http.server, os, signal, sys, time, urllib.request
open("/proc/self/comm", "w").write(f"server{sys.argv[1]}")
class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        sum(range(10**6))
        self.send_response(200), self.end_headers()
server, child = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler), os.fork()
signal.alarm(20)
if child:
    server.serve_forever()
os.setsid(), server.server_close()
while True:
    urllib.request.urlopen(f"http://127.0.0.1:{server.server_port}/{time.time()}").read(), time.sleep(0.05)
"""


class Churn:
    """Starts what is due in each second. A `pace` above 1 gives each small job that many times the functions."""

    def __init__(self, stage: Stage, pace: int) -> None:
        self._folder, self._pace, self._quota = stage.folder, pace, stage.cgroup()
        self._quota.limit_cpu(QUOTA_CPUS)
        self._running: list[subprocess.Popen[bytes]] = []
        self._torch = stage.enter_context(ExitStack())
        stage.callback(self._end)

    def step(self, second: int) -> None:
        self._running = [process for process in self._running if process.poll() is None]
        if second % JOB_EVERY_S == 0:
            job = self._start(JOB, second, self._pace)
            if second % (THROTTLED_EVERY * JOB_EVERY_S) == 0:
                self._quota.add(job)
        if second % SERVER_EVERY_S == 0:
            self._start(SERVER, second)
        if second % TORCH_EVERY_S == 0:
            folder = self._torch.enter_context(tempfile.TemporaryDirectory(dir=self._folder))
            launch(self._torch.enter_context(Stage(Path(folder))), "torchrun")
        elif second % TORCH_EVERY_S == TORCH_RUNS_S:
            self._torch.close()
        for _ in range(SHORT_A_SECOND):
            os.waitpid(os.posix_spawnp("true", ["true"], os.environ), 0)

    def _start(self, script: str, *arguments: int) -> "subprocess.Popen[bytes]":
        command = [sys.executable, "-c", script, *map(str, arguments)]
        self._running.append(subprocess.Popen(command, start_new_session=True, stderr=subprocess.DEVNULL))
        return self._running[-1]

    def _end(self) -> None:
        for process in self._running:
            process.kill()
            process.wait()


def ask(socket: str) -> set[str]:
    """Comes and goes as a client. Returns the ids of the open verdicts."""
    with Client(socket) as client:
        client.status()
        return {verdict.id for verdict in client.check().verdicts}


def mib_an_hour(mib_by_second: list[float]) -> float:
    """Returns the slope of the second half, by least squares. In the first, the daemon's caches fill."""
    later = mib_by_second[len(mib_by_second) // 2 :]
    return 3600 * statistics.linear_regression(range(len(later)), later).slope


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=int, default=120)
    parser.add_argument("--watched", action="store_true", help=f"{CLIENTS['watched']}, and others come and go")
    parser.add_argument("--pace", type=int, default=1, help="multiplies the new functions and stacks")
    options, seconds = parser.parse_args(), itertools.count()
    rows, verdicts = list[tuple[float, float, float]](), set[str]()
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder, Stage(Path(folder)) as stage:
        ours = stage.enter_context(daemon(folder))
        stage.enter_context(connected("watched" if options.watched else None, f"{folder}/socket"))
        (peer, scrape), churn = stage.enter_context(exporter()), Churn(stage, options.pace)
        for part in range(1, PARTS + 1):
            for second in itertools.islice(seconds, part_s := 60 * options.minutes // PARTS):
                began = time.monotonic()
                churn.step(second)
                scrape()
                if options.watched and second % ASK_EVERY_S == 0:
                    verdicts |= ask(f"{folder}/socket")
                rows.append((memory_mib(ours, "VmRSS"), children_mib(ours, "VmRSS"), memory_mib(peer, "VmRSS")))
                time.sleep(max(0.0, began + 1 - time.monotonic()))
            own, children, theirs = map(statistics.median, zip(*rows[-part_s:], strict=True))
            print(
                f"to minute {options.minutes * part / PARTS:g}: stallwatch {own:.1f} MiB (peak {memory_mib(ours):.1f}),"
                f" its children {children:.1f} MiB, node exporter {theirs:.1f} MiB",
                flush=True,
            )
    own, children, theirs = (mib_an_hour(list(column)) for column in zip(*rows, strict=True))
    print(
        f"MiB an hour in the second half: stallwatch {own:+.2f}, its children {children:+.2f}, exporter {theirs:+.2f}"
    )
    print(f"At most {max(row[0] + row[1] for row in rows):.1f} MiB with children", end="")
    print(f"; {len(verdicts)} verdicts were seen" if options.watched else "")


if __name__ == "__main__":
    main()
