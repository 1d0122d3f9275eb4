"""The store's bytes a sample beside atop's; then the CPU time and memory of each command on a week of history.

The week is built from two minutes that are recorded of a real PyTorch job; `week.py` says how. Its peer is a bare
Python loop that decompresses and parses each of its digests.
"""

import argparse
import json
import os
import signal
import sqlite3
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack, closing
from pathlib import Path

import psutil
import week
import zstandard

from cost import JOB, SLOW_TRANSFORM_S
from harness import STALLWATCH, daemon, running
from stallwatch.config import Config, StoreConfig
from stallwatch.daemon.history import retention
from stallwatch.daemon.history.past_steps import past_baselines
from stallwatch.daemon.history.reader import open_history
from stallwatch.daemon.history.store import Store
from stallwatch.daemon.history.storefile import STORE_NAME, Run
from support.launchers import launch
from support.stage import Stage

COMMANDS = {
    "report": "report WEEK -o OUT.html",
    "export": "export WEEK -o OUT.rec",
    "redact": "export WEEK --redact -o OUT.rec",
    "timeline": "export WEEK -o OUT.json",
    "flame": "flame WEEK -o OUT.svg",
    "diff": "diff WEEK WEEK",
}
# The command runs as a child of this small process, since a child's peak memory begins at that of its parent.
METER = """
import os, sys
_, status, usage = os.wait4(os.posix_spawnp(sys.argv[1], sys.argv[1:], os.environ), 0)
print(os.waitstatus_to_exitcode(status), usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024)
"""


def stored(folder: str) -> tuple[int, int]:
    """The file's whole size, and its ticks."""
    with open_history(Path(folder)) as history:
        return os.path.getsize(history.path), sum(len(history.ticks(segment)) for segment in history.segments)


def beside_atop(folder: str, seconds: int) -> None:
    Path(folder, "data").write_bytes(os.urandom(16 << 20))
    with ExitStack() as stack:
        job = stack.enter_context(running(sys.executable, "-c", JOB, f"{folder}/data"))
        ours = psutil.Process(stack.enter_context(daemon(folder, "--pid", str(job.pid), settle=False)))
        # An empty ATOPACCT keeps atop from turning the kernel's process accounting on.
        subprocess.run(
            ["atop", "-w", f"{folder}/atop", "1", str(seconds)], env={**os.environ, "ATOPACCT": ""}, check=True
        )
        ours.send_signal(signal.SIGTERM)
        ours.wait()
    (size_bytes, ticks), theirs = stored(folder), os.path.getsize(f"{folder}/atop") / seconds
    print(
        f"bytes a sample: stallwatch {size_bytes / ticks:.0f}, atop {theirs:.0f}; ratio"
        f" {size_bytes / ticks / theirs:.2f}"
    )


def record(folder: str) -> None:
    """Records a healthy minute of two ranks under torchrun, and then a minute in which they wait for input."""
    with Stage(Path(folder)) as stage:
        job = launch(stage, "torchrun").wait_for_steps()
        with daemon(folder, settle=False) as pid:
            for transform_s, seconds in ((0.0, 60), (SLOW_TRANSFORM_S, 60), (0.0, 14)):
                job.panel.transform_s = transform_s
                time.sleep(seconds)
            (ours := psutil.Process(pid)).send_signal(signal.SIGTERM)
            ours.wait()


def bare_loop_s(store: Path) -> float:
    began = time.process_time()
    with closing(sqlite3.connect(store)) as database:
        for (blob,) in database.execute("SELECT digest FROM digests"):
            json.loads(zstandard.decompress(blob))
    return time.process_time() - began


def run(program: str, command: str, store: Path) -> tuple[float, float]:
    """Returns the CPU seconds and the peak MiB of a command."""
    with tempfile.TemporaryDirectory(dir=store.parent) as folder:
        words = [word.replace("WEEK", str(store)).replace("OUT", f"{folder}/out") for word in command.split()]
        done = subprocess.run([sys.executable, "-c", METER, program, *words], capture_output=True, text=True)
    status, cpu_s, peak_mib = done.stdout.split()[-3:]
    if int(status):
        sys.exit(f"{program} {command}: {done.stderr}")
    return float(cpu_s), float(peak_mib)


def time_commands(store: Path, names: Sequence[str], programs: Sequence[str]) -> None:
    peer_s = bare_loop_s(store)
    print(f"{store.stat().st_size / 2**20:.0f} MiB of history; the bare loop takes {peer_s:.1f} s of CPU")
    for name in names:
        for program in programs:
            cpu_s, peak_mib = run(program, COMMANDS[name], store)
            whose = "" if program == STALLWATCH else f" ({program})"
            print(
                f"{name}{whose}: {cpu_s:.1f} s, {cpu_s / peer_s:.2f} of the bare loop; {peak_mib:.0f} MiB", flush=True
            )


def time_daemon(store: Path) -> None:
    """Prints what the week adds to the daemon's start, and what retention costs in each minute."""
    began = time.process_time()
    opened = Store(store, Run(host="", version="", config=Config()), StoreConfig())
    opened.read(lambda history: past_baselines(history, opened.own_runs, None)).result()
    started = time.process_time()
    for _ in range(10):
        opened.ask(lambda database: retention.prune(database, StoreConfig())).result()
    print(f"the daemon: {started - began:.2f} s to start; {100 * (time.process_time() - started):.1f} ms for retention")
    opened.close(())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=int, default=180, help="beside atop; 0 leaves that out")
    parser.add_argument("--recorded", type=Path, help="two such minutes, as any version recorded them")
    parser.add_argument("--minutes", type=int, default=week.MINUTES)
    parser.add_argument("--commands", nargs="*", choices=COMMANDS, default=list(COMMANDS))
    parser.add_argument("--other", action="append", default=[], help="the program of another version, to compare")
    options = parser.parse_args()
    if options.seconds:
        with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
            beside_atop(folder, options.seconds)
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        if not options.recorded:
            record(folder)
        (store := Path(folder, "week", STORE_NAME)).parent.mkdir()
        week.build(options.recorded or Path(folder), store, options.minutes)
        time_commands(store, options.commands, [STALLWATCH, *options.other])
        time_daemon(store)


if __name__ == "__main__":
    main()
