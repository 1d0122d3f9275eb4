"""The store's bytes a sample beside atop's, over the same seconds; then the time and size of long reports."""

import argparse
import os
import random
import signal
import sqlite3
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack, closing
from itertools import cycle, islice, product
from pathlib import Path

import psutil
from msgspec.structs import replace

from cost import JOB
from harness import STALLWATCH, daemon, running
from stallwatch.daemon.history.reader import open_history
from stallwatch.daemon.history.store import Store
from stallwatch.daemon.history.storefile import Run, pack, put_whole
from stallwatch.samples import Profile, Stack
from stallwatch.schema.history import Tick

HOUR = 3600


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


def widened(tick: Tick, dice: random.Random) -> Tick:
    """With a simulated profile of 64 busy CPUs: 600 stacks a tick, out of 20,000."""
    numbers = (int(20_000 ** dice.random()) for _ in range(600))
    stacks = tuple(
        Stack(
            pid=n % 64,
            tid=n % 64,
            name="python",
            frames=(),
            python=tuple(f"function_{n % (2 + depth**3)} (model/layer_{depth}.py:1)" for depth in range(24)),
            count=2,
        )
        for n in numbers
    )
    samples = (replace(one, stacks=stacks) if isinstance(one, Profile) else one for one in tick.frame.samples)
    return replace(tick, frame=replace(tick.frame, samples=tuple(samples)))


def repeat(path: Path, run: Run, ticks: Sequence[Tick], seconds: int) -> None:
    """The recorded ticks, round and round."""
    store = Store(path, run, None)
    for second, tick in enumerate(islice(cycle(ticks), seconds)):
        samples = tuple(replace(sample, clock=float(second)) for sample in tick.frame.samples)
        frame = replace(tick.frame, time=ticks[0].frame.time + second, clock=float(second), samples=samples)
        store.add(replace(tick, frame=frame, carried=()), (), urgent=False)
        if second % 60 == 0:
            store.ask(sqlite3.Connection.commit).result()
    store.close(())


def lengthen(path: Path, hours: int) -> None:
    """Adds later copies of its hour. They have digests alone, which is all that a long report reads."""
    with open_history(path) as history:
        parts = [(part.segment, part.digest) for part in history.parts() if part.digest]
    with closing(sqlite3.connect(path)) as database, database:
        for hour, (segment, digest) in product(range(1, hours), parts):
            later = {
                name: getattr(segment, name) + hour * HOUR
                for name in ("first_time", "last_time", "first_clock", "last_clock")
            }
            times = tuple(moment + hour * HOUR for moment in digest.times)
            moved = replace(digest, first_time=later["first_time"], last_time=later["last_time"], times=times)
            put_whole(database, segment._replace(id=segment.id + hour * len(parts), **later), b"", pack(moved))


def report(path: Path) -> tuple[float, float]:
    """The least of three times, start included, and the page's MB."""
    seconds, page = [], path.with_suffix(".html")
    for _ in range(3):
        began = time.monotonic()
        subprocess.run([STALLWATCH, "report", str(path), "-o", str(page)], check=True)
        seconds.append(time.monotonic() - began)
    return min(seconds), page.stat().st_size / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=int, default=180, help="beside atop")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        beside_atop(folder, options.seconds)
        with open_history(Path(folder)) as history:
            run, ticks = history.run(history.segments[0]), [t for one in history.segments for t in history.ticks(one)]
        dice = random.Random(1)
        for name, some in (("as recorded", ticks), ("wide profile", [widened(tick, dice) for tick in ticks])):
            repeat(hour := Path(folder, f"{name}.rec"), run, some, HOUR)
            one_s, one_mb = report(hour)
            lengthen(hour, 10)
            ten_s, ten_mb = report(hour)
            print(
                f"report, {name}: one hour {one_s:.2f} s, {one_mb:.2f} MB; ten hours {ten_s:.2f} s, {ten_mb:.2f} MB;"
                f" ratio {ten_s / one_s:.1f}"
            )


if __name__ == "__main__":
    main()
