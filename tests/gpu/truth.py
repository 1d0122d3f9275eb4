"""Reads a job's own measurements: CUDA events, and the trace of PyTorch's profiler."""

import json
from statistics import mean, median
from typing import NamedTuple

GPU_WORK = ("kernel", "gpu_memcpy", "gpu_memset")


class Figures(NamedTuple):
    step_s: float | None = None
    idle: float | None = None


def by_events(path, began, ended):
    """Takes the steps that ended in a period. The GPU idles for what a step takes beyond one that was queued whole."""
    measured = json.loads(path.read_text()) if path.exists() else {"steps": []}
    if not (times_s := [seconds for at, seconds in measured["steps"] if began <= at <= ended]):
        return Figures()
    work_s = measured["work_s"]
    return Figures(median(times_s), None if work_s is None else max(0.0, 1 - work_s / mean(times_s)))


def by_trace(trace, steps):
    """Idle means no kernel, copy or memset on any stream, between the first and the last."""
    events = [one for one in trace["traceEvents"] if one.get("ph") == "X"]
    work = sorted((one["ts"], one["ts"] + one["dur"]) for one in events if one.get("cat") in GPU_WORK)
    if not work:
        return Figures()
    idle_us, busy_until = 0.0, work[0][0]
    for start, end in work:
        idle_us, busy_until = idle_us + max(0.0, start - busy_until), max(busy_until, end)
    span_us = busy_until - work[0][0]
    return Figures(span_us / 1e6 / steps, idle_us / span_us)
