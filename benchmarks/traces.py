"""Measures `analyze` on a profiler's traces, beside Holistic Trace Analysis (HTA): CPU time, memory and the figures.

With no trace, it reads a simulated one of 1,000 MB, of nothing but short events. Do not give that one to HTA, which
is very slow on so many steps.
"""

import argparse
import gzip
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

from harness import STALLWATCH
from support.trace_files import Job, small_kernels

MB = 10**6
PEER = """
import json, sys
from hta.trace_analysis import TraceAnalysis
analysis = TraceAnalysis(trace_files={0: sys.argv[1]}, trace_dir="/", include_last_profiler_step=True)
row = analysis.get_temporal_breakdown(visualize=False).iloc[0]
print(json.dumps([float(row[f"{part}_time_pctg"]) for part in ("compute", "non_compute", "idle")]))
"""


class Run(NamedTuple):
    cpu_s: float
    mib: float
    output: str


def measured(*command: str) -> Run:
    """CPU time with the start and any children, and the peak of resident memory."""
    before, peak = os.times(), 0.0
    with tempfile.TemporaryFile("w+") as out:
        with subprocess.Popen(command, stdout=out, stderr=subprocess.DEVNULL) as process:
            while process.poll() is None:  # getrusage would count our own memory, from before the exec
                words = Path(f"/proc/{process.pid}/status").read_text().partition("VmHWM:")[2].split()
                peak = int(words[0]) / 1024 if words else peak
                time.sleep(0.02)
        out.seek(0)
        return Run(sum(os.times()[2:4]) - sum(before[2:4]), peak, out.read() if process.returncode in (0, 3) else "")


def _shifted(event: dict[str, Any], turn: int, span_us: float, ids: int) -> dict[str, Any]:
    args = {
        key: value + turn * ids if key in ("correlation", "External id") else value
        for key, value in event.get("args", {}).items()
    }
    name, _, step = event["name"].partition("ProfilerStep#")
    name += f"ProfilerStep#{int(step) + 100 * turn}" if step else ""
    return event | {"name": name, "ts": round(event["ts"] + turn * span_us, 3), "args": args}


def write_repeated(trace: dict[str, Any], path: Path, size_bytes: int) -> None:
    """Writes the trace's events again and again, each time later and with new ids."""
    events = [event for event in trace.pop("traceEvents") if event["ph"] != "M" and event.get("cat") != "Trace"]
    timed = [event for event in events if "dur" in event]
    span_us = max(one["ts"] + one["dur"] for one in timed) - min(one["ts"] for one in timed)
    ids = 1 + max(one.get("args", {}).get("correlation", 0) for one in timed)
    with path.open("w") as file:
        written, turn = file.write(f'{json.dumps(trace)[:-1]}, "traceEvents": ['), 0
        while written < size_bytes:
            lines = (json.dumps(_shifted(event, turn, span_us, ids)) for event in events)
            written, turn = written + file.write(("," if turn else "") + "\n" + ",\n".join(lines)), turn + 1
        file.write("\n]}\n")


def compare(path: Path, peer: str | None) -> str:
    ours = measured(STALLWATCH, "analyze", "--json", str(path))
    facts = json.loads(ours.output)["inputs"][0]["facts"] if ours.output else sys.exit(f"{path} was not read")
    line = f"{ours.cpu_s:.1f} s, {ours.mib:.0f} MiB"
    if not peer or "idle_percent" not in facts:
        return line
    theirs = measured(peer, "-c", PEER, str(path.resolve()))
    if not theirs.output:
        return f"{line}; HTA fails"
    split = [facts["compute_percent"], facts["exposed_communication_percent"] + facts["copy_percent"]]
    split.append(facts["idle_percent"])
    pairs = list(zip(split, json.loads(theirs.output.splitlines()[-1]), strict=True))
    return (
        f"{line}; HTA takes {theirs.cpu_s / ours.cpu_s:.1f} times the CPU time and {theirs.mib / ours.mib:.1f} times"
        f" the memory; compute, other work and idle: {', '.join(f'{a:.1f} ({b:.1f})' for a, b in pairs)}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("traces", nargs="*", type=Path)
    parser.add_argument("--peer", help="a Python that has HolisticTraceAnalysis")
    parser.add_argument("--megabytes", type=int, help="repeat each trace's events up to this size")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        for source in options.traces or [None]:
            path = source
            if source is None or options.megabytes:
                data = source.read_bytes() if source else Job().steps(small_kernels, 99).text().encode()
                trace = json.loads(gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data)
                write_repeated(trace, path := Path(folder, "trace.json"), (options.megabytes or 1000) * MB)
            print(f"{source or 'simulated'}: {compare(path, options.peer)}", flush=True)


if __name__ == "__main__":
    main()
