"""How soon a verdict opens after a fault began, and closes after it ended: for a watcher, and in the health file."""

import argparse
import itertools
import os
import random
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

import psutil

from harness import daemon, report, running
from stallwatch import Client

CPUS = sorted(os.sched_getaffinity(0))
# A new job, a new client and a closed verdict keep the ticks short for a while.
UNTIL_CALM_S = 10
BUSY = "while True: pass"
TWO_WORKERS = f"import os\nif os.fork() and os.fork(): os.wait()\n{BUSY}"


@contextmanager
def quota(pid: int) -> Iterator[None]:
    v2 = Path("/sys/fs/cgroup/cgroup.controllers").exists()
    base = Path("/sys/fs/cgroup" if v2 else "/sys/fs/cgroup/cpu")
    folder = base / f"stallwatch-bench-{pid}"
    folder.mkdir()
    try:
        (folder / ("cpu.max" if v2 else "cpu.cfs_quota_us")).write_text("50000")
        (folder / "cgroup.procs").write_text(str(pid))
        yield
    finally:
        (base / "cgroup.procs").write_text(str(pid))
        folder.rmdir()


@contextmanager
def hog(pid: int) -> Iterator[None]:
    os.sched_setaffinity(pid, CPUS[-1:])
    with running("taskset", "-c", str(CPUS[-1]), "sh", "-c", "while :; do :; done"):
        yield


@contextmanager
def one_core(pid: int) -> Iterator[None]:
    workers = psutil.Process(pid).children()
    for worker in workers:
        worker.cpu_affinity(CPUS[-1:])
    yield
    for worker in workers:
        worker.cpu_affinity(CPUS)


FAULTS: dict[str, tuple[str, Callable[[int], AbstractContextManager[None]]]] = {
    "cpu-quota": (BUSY, quota),
    "cpu-contention": (BUSY, hog),
    "cpu-affinity": (TWO_WORKERS, one_core),
}


@contextmanager
def watching(folder: str, case: str, pid: int) -> Iterator[Callable[[str], object]]:
    """Gives a function that waits for a state."""
    with Client(f"{folder}/socket") as client:
        news = (v.state for v in client.watch() if (v.case, v.job) == (case, f"pid:{pid}"))
        time.sleep(UNTIL_CALM_S)
        yield lambda wanted: next(state for state in news if state == wanted)


@contextmanager
def reading(folder: str, case: str, _pid: int) -> Iterator[Callable[[str], object]]:
    def wait_for(state: str) -> None:
        while (case in Path(folder, "health").read_text()) != (state == "open"):
            time.sleep(0.02)

    time.sleep(UNTIL_CALM_S)
    yield wait_for


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("-o", "--output", help="a pyperf JSON file")
    options = parser.parse_args()

    results: defaultdict[str, list[float]] = defaultdict(list)
    with tempfile.TemporaryDirectory() as folder, daemon(folder, "--health-file", f"{folder}/health"):
        for (how, listen), (case, (script, fault)), _ in itertools.product(
            {"watched": watching, "unwatched": reading}.items(), FAULTS.items(), range(options.rounds)
        ):
            # Nobody names the job: the daemon has to find it.
            with running(sys.executable, "-c", script) as job, listen(folder, case, job.pid) as wait_for:
                time.sleep(3 * random.random())  # so that it begins anywhere within a tick
                with fault(job.pid):
                    began = time.monotonic()
                    wait_for("open")
                    results[f"{case} opens, {how}"].append(time.monotonic() - began)
                    time.sleep(random.random())
                ended = time.monotonic()
                wait_for("closed")
                results[f"{case} closes, {how}"].append(time.monotonic() - ended)
    report(results, options.output)


if __name__ == "__main__":
    main()
