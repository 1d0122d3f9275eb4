"""How fast `accept` reads each style of training log, beside a Python loop that only counts its lines."""

import argparse
import json
import sys
import tempfile
from itertools import islice
from pathlib import Path
from statistics import fmean

from commands import COUNT_LINES, MB, measured

from harness import STALLWATCH
from support.training_logs import STYLES, steps

PATTERN = ("--time-pattern", r"time ([\d.]+ms)")


def write_log(path: Path, style: str, size_bytes: int) -> float:
    """Writes 20 MB that differ, and repeats them. Returns the mean seconds of a step."""
    times, lines, written, source = list[float](), list[str](), 0, steps(STYLES[style])
    while written < min(size_bytes, 20 * MB):
        for seconds, line in islice(source, 100):
            times.append(seconds)
            lines.append(line)
            written += len(line.encode())
    with path.open("w") as file:
        file.writelines(["".join(lines)] * round(size_bytes / written))
    return fmean(times)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=300)
    parser.add_argument("--styles", nargs="+", choices=[*STYLES, "pattern"], default=[*STYLES, "pattern"])
    options, wrong = parser.parse_args(), 0
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        path = Path(folder, "log")
        command = STALLWATCH, "accept", str(path), "--save", f"{folder}/reference", "--json"
        for style in options.styles:
            step_s = write_log(path, style if style in STYLES else "nanogpt", options.megabytes * MB)
            ours = measured(*command, *(() if style in STYLES else PATTERN))
            peer = measured(sys.executable, "-c", COUNT_LINES, str(path))
            first = json.loads(ours.output)["measures"][0]
            per_step = 512 if style == "deepspeed" else 4096
            error = (first["values"][0] if first["is_time"] else per_step / first["values"][0]) / step_s - 1
            wrong += abs(error) > 0.01
            print(
                f"{style:<12}{path.stat().st_size / MB / ours.cpu_s:4.0f} MB/s, {ours.peak_mib:3.0f} MiB,"
                f" {ours.cpu_s / peer.cpu_s:4.1f} times the loop's CPU time; the step time is off by {error:+.2%}",
                flush=True,
            )
        path.write_text("step 1 time 0.25 " * (options.megabytes * MB // 17))
        ours = measured(*command, statuses=(1,))
        print(
            f"one line: {ours.cpu_s:.1f} s, {ours.peak_mib:.0f} MiB; {ours.output.rpartition('refused: ')[2]}", end=""
        )
    return wrong


if __name__ == "__main__":
    sys.exit(main())
