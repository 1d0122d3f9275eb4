"""Chooses which uprobes stay attached to a rank, so that they never slow it by more than about 0.4%.

A worker that a rank forks inherits them until they are detached. It is not counted, and hits one only if it opens named
ranges itself. A library that has only its exported symbols still gives steps, but no phases.
"""

import time

from stallwatch.probes.bpf import maps
from stallwatch.probes.bpf.program import BpfProgram
from stallwatch.probes.bpf.uprobes import NotLoaded, Uprobes
from stallwatch.probes.probe import Context, Unavailable

_PROFILER = "_ZN5torch8autograd8profiler"
TORCH_LIBRARY = r"libtorch_cpu\.so"
# The ends come first, so that nothing is seen to begin and never to end.
TORCH_TARGETS = {
    "on_range_end": (f"{_PROFILER}L24record_function_exit_new", f"{_PROFILER}24record_function_exit_new"),
    "on_backward_end": ("_ZN5torch8autograd5utils19DelayWarningHandler15replay_warningsE",),
    "on_backward": ("_ZN5torch8autograd6Engine7executeE",),
    "on_range": (f"{_PROFILER}25record_function_enter_new",),
    "on_save": ("_ZN6caffe29serialize19PyTorchStreamWriter14writeEndOfFileE",),
}
JAX_LIBRARY = r"libjax_common\.so|xla_extension\.so"
JAX_TARGETS = {"on_execution": ("_ZN3xla4ifrt20PjRtLoadedExecutable7ExecuteE",)}

# A hit takes about 2 µs. That on the end of a range takes 10 µs where the kernel has to single-step it, as on arm64.
# With more ranges than this, their ends are probed only part of the time.
MAX_TIMED_RANGES_PER_S = 300.0
MAX_RANGES_PER_S, MAX_PASSES_PER_S = 2000.0, 1000.0
# A burst lasts for at least so many steps, of which the first is not whole.
BURST_STEPS, LONGEST_BURST_S = 3, 60.0
FIRST_BACKOFF_S, LAST_BACKOFF_S = 15.0, 960.0


class RateGuard:
    """Turns a probe off when it fires too often, and on again after a time that doubles."""

    def __init__(self, most_per_s: float) -> None:
        self._most_per_s, self._backoff_s, self._off_until = most_per_s, FIRST_BACKOFF_S, 0.0
        self.is_on = True
        self.per_s = 0.0
        """The rate that turned it off."""

    def update(self, per_s: float, now: float) -> None:
        if self.is_on and per_s > self._most_per_s:
            self.per_s, self._off_until = per_s, now + self._backoff_s
            self._backoff_s = min(LAST_BACKOFF_S, 2 * self._backoff_s)
        self.is_on = now >= self._off_until


class Attachment:
    """Keeps the step probes on one rank, as far as its libraries have the symbols and the rate guards allow."""

    def __init__(self, context: Context, program: BpfProgram, pid: int) -> None:
        self._pid, self._timed = pid, program.map(maps.TIMED)
        self._torch = Uprobes(context, program, pid, TORCH_LIBRARY, TORCH_TARGETS)
        self._jax = Uprobes(context, program, pid, JAX_LIBRARY, JAX_TARGETS)
        self._ranges, self._passes = RateGuard(MAX_RANGES_PER_S), RateGuard(MAX_PASSES_PER_S)
        self._is_timed = False
        self._burst_s = self._burst_ranges = self._next_burst = 0.0
        self._burst_steps = 0

    @property
    def is_watching(self) -> bool:
        return "on_backward" in self._torch.attached or bool(self._jax.attached)

    def update(self, hits: maps.Hits | None, steps: int, span_s: float, *, trains_in_torch: bool) -> None:
        """Takes a tick's hits and steps, and attaches or detaches probes."""
        now, ranges, passes = time.monotonic(), hits.ranges if hits else 0, hits.passes if hits else 0
        self._ranges.update(ranges / max(span_s, 0.1), now)
        self._passes.update(passes / max(span_s, 0.1), now)
        if self._is_timed:
            self._count_burst(ranges, steps, span_s, now)
        unwanted = set() if self._ranges.is_on else {"on_range", "on_range_end"}
        if now < self._next_burst or "on_backward_end" in self._torch.absent:
            unwanted.add("on_range_end")
        wanted = [name for name in TORCH_TARGETS if name not in unwanted] if self._passes.is_on else []
        if "on_backward" in self._torch.absent:
            wanted = []
        self._set_timed("on_range_end" in wanted and "on_range_end" in self._torch.attached)
        self._torch.want(wanted)
        self._jax.want(JAX_TARGETS if self._passes.is_on and not trains_in_torch else ())

    def _count_burst(self, ranges: int, steps: int, span_s: float, now: float) -> None:
        """Puts off the next burst for so long that the mean rate of timed ranges stays within its limit."""
        self._burst_s, self._burst_ranges = self._burst_s + span_s, self._burst_ranges + ranges
        self._burst_steps += steps
        if self._burst_steps >= BURST_STEPS or self._burst_s >= LONGEST_BURST_S:
            self._next_burst = now + self._burst_ranges / MAX_TIMED_RANGES_PER_S - self._burst_s
            self._burst_s = self._burst_ranges = self._burst_steps = 0

    def _set_timed(self, is_timed: bool) -> None:
        if is_timed and not self._is_timed:
            self._timed.set(self._pid, 1)
        elif self._is_timed and not is_timed:
            self._timed.delete(self._pid)
        self._is_timed = is_timed

    @property
    def sees_ranges(self) -> bool:
        return "on_range" in self._torch.attached

    @property
    def limit(self) -> Unavailable | None:
        """Why the rank's steps, or their phases, are not seen."""
        if not self._passes.is_on:
            return Unavailable(f"{self._passes.per_s:,.0f} passes a second are too many to probe without slowing it")
        if not self._ranges.is_on:
            return Unavailable(f"{self._ranges.per_s:,.0f} named ranges a second are too many to time its phases")
        for library, needed in ((self._torch, "on_backward"), (self._jax, "on_execution")):
            if library.absent - {"on_save"}:
                what = "steps" if needed in library.absent else "phases"
                return Unavailable(f"{library.name} lacks the symbols for {what}", "use a build that is not stripped")
            if library.error and not isinstance(library.error, NotLoaded):
                return library.error
        if isinstance(self._torch.error, NotLoaded) and isinstance(self._jax.error, NotLoaded):
            return Unavailable("it uses neither PyTorch nor JAX", "start it with `stallwatch run --steps`")
        return None if self.is_watching else Unavailable("its probes are still being attached", "watch for longer")

    def close(self) -> None:
        self._set_timed(False)
        self._torch.close()
        self._jax.close()
