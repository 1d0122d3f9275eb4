"""Gives the `Profile` sample: where the CPUs spend their time, with native and Python frames for jobs.

It samples on perf events (`cycles`, or else `cpu-clock`), through `profile.bpf.c` or the events' ring buffers.
"""

import os
import time
from collections.abc import Container, Mapping, Sequence
from contextlib import suppress

from msgspec.structs import replace

from stallwatch.errors import reason
from stallwatch.probes.bpf import perf
from stallwatch.probes.bpf.stack_maps import KernelFrames
from stallwatch.probes.probe import AS_ROOT, Context, Probe, SharedState, Unavailable
from stallwatch.probes.profiling.samplers import BpfSampler, RingSampler, Sampler, StackCount
from stallwatch.probes.symbols.cache import UNNAMED, SymbolCache
from stallwatch.probes.symbols.kallsyms import is_idle
from stallwatch.samples import Jobs, Profile, Stack

# A node with more CPUs than this samples each CPU less often, so that its total rate stays the same.
FULL_RATE_CPUS = 32
ASSUMED_KHZ = 3_000_000
LIST_CPUS_EVERY_S = 5.0


class ProfilerState(SharedState):
    """Holds what other probes and the daemon know of the profile probe, or prepare for it."""

    sees_python = False
    """Whether the profile has Python frames."""
    reserved_events: Mapping[tuple[tuple[int, int], int], int] = {}
    """The result of `perf.reserve_events`, if the daemon has given up the right to open perf events."""


class ProfileProbe(Probe):
    """Keeps a sampling event open on each CPU, and names the stacks that were counted in each tick."""

    name = "profile"
    yields = Profile
    needs = (Jobs,)

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._state = context.shared(ProfilerState)
        self._sampler = self._choose_sampler()
        self._sampler_limit, self._symbols = self.limit, context.shared(SymbolCache)
        self._cpus: frozenset[int] = frozenset()
        self._events: list[int] = []
        self._cycles_hz = 0
        self._hz = self._list_cpus_at = 0.0
        try:
            self._update_events()
            self._kernel = KernelFrames(self.host, self._sampler.addresses)
        except Exception:
            self.close()
            raise
        self._state.sees_python = bool(self._sampler.python)

    def _choose_sampler(self) -> Sampler:
        try:
            return BpfSampler(self.context)
        except Unavailable as error:
            self.limit = Unavailable(f"each sample is copied out of the kernel: {error.reason}", error.enable)
            with suppress(Unavailable):
                return RingSampler(self.context)
            raise

    def read(self, span_s: float | None) -> Profile | None:
        counts, hz = self._sampler.drain(), self._hz
        self._update_events()
        self.dropped = self._sampler.dropped + self._kernel.missed
        if self._sampler.python:
            self._sampler.python.set_layouts(self._symbols.layouts)
        if span_s is None:
            return None
        self._kernel.refresh()
        job_pids = {pid for job in self.jobs for pid in job.pids}
        stacks = self._stacks(counts, job_pids)
        unread = sorted({frame.strip("[]") for pid in job_pids for frame in self._symbols.placeholder_frames(pid)})
        self.limit = self._sampler_limit or (
            Unavailable("; ".join(unread), "use CPython 3.10 to 3.14") if unread else None
        )
        if file := self._symbols.stuck_on:
            self.limit = Unavailable(f"no new symbols: {file} cannot be read", "look for a hung mount")
        return Profile(
            source="perf cycles" if self._cycles_hz else "perf cpu-clock",
            hz=hz,
            stacks=stacks,
            sees_masked_code=bool(self._cycles_hz) and os.uname().machine == "x86_64",
            sees_python=bool(self._sampler.python),
        )

    def _stacks(self, counts: Sequence[StackCount], job_pids: Container[int]) -> tuple[Stack, ...]:
        """Names the counted stacks, and merges those that differ only in the address within a function."""
        addresses = [
            (pid, one.start_stack, one.user_address) for one in counts if (pid := one.pid_tgid >> 32) in job_pids
        ]
        natives, kernel_frames = iter(self._symbols.name(addresses)), self._kernel.of
        stacks: dict[tuple[object, ...], Stack] = {}
        for one in counts:
            frames, pid = kernel_frames(one.stack) if one.stack else (), one.pid_tgid >> 32
            native = next(natives) if pid in job_pids else UNNAMED
            if not pid and is_idle(frames):
                continue
            name = one.name if pid else "interrupts"
            key = one.pid_tgid, name, frames, native, one.python, one.collection, one.own_line
            stack = Stack(
                pid=pid,
                tid=one.pid_tgid & 0xFFFFFFFF,
                name=name,
                frames=frames,
                count=one.samples,
                library=native.library,
                symbol=native.symbol,
                python=one.python or self._symbols.placeholder_frames(pid),
                collection=one.collection,
                own_line=one.own_line,
            )
            if (known := stacks.setdefault(key, stack)) is not stack:
                stacks[key] = replace(known, count=known.count + stack.count)
        return tuple(stacks.values())

    def close(self) -> None:
        self._state.sees_python = False
        self._sampler.close()

    def _update_events(self) -> None:
        """Adapts the events to the wanted sampling rate, and to CPUs that come and go."""
        config, cpus = self.context.config.profile, self._cpus
        if time.monotonic() >= self._list_cpus_at:
            cpus, self._list_cpus_at = perf.interruptible_cpus(self.context), time.monotonic() + LIST_CPUS_EVERY_S
        if not cpus:
            raise Unavailable("no CPU may be sampled", "mount /sys, or set profile.nohz_full = true")
        rates = self.context.rates
        # A long tick takes no more samples than the maps hold of a short one.
        full_rate_cpus = FULL_RATE_CPUS / max(1.0, rates.tick_s / self.context.config.interval_s)
        hz = (config.burst_hz if rates.burst else config.hz) * min(1.0, full_rate_cpus / len(cpus))
        hz /= rates.stack_divisor
        changed, self._hz = hz != self._hz, hz
        if cpus != self._cpus:
            self._open_events(cpus)
        elif changed:
            for fd in self._events:
                perf.set_period(fd, self._period())

    def _period(self) -> int:
        return round((self._cycles_hz or 1e9) / self._hz)

    def _open_events(self, cpus: frozenset[int]) -> None:
        """Samples these CPUs on hardware cycles, or else on the CPU clock."""
        top_khz = self.host.number(f"/sys/devices/system/cpu/cpu{min(cpus)}/cpufreq/cpuinfo_max_freq")
        self._cpus, self._cycles_hz = cpus, 1000 * (top_khz or ASSUMED_KHZ)
        with suppress(OSError):
            return self._attach(perf.HARDWARE_CYCLES, "cycles")
        self._cycles_hz = 0
        try:
            return self._attach(perf.CPU_CLOCK, "cpu-clock")
        except PermissionError:
            raise Unavailable(
                "perf events are forbidden", f"{AS_ROOT}; in a container, allow perf_event_open"
            ) from None
        except OSError as error:
            raise Unavailable(
                f"no perf events: {reason(error)}", "boot a kernel built with CONFIG_PERF_EVENTS"
            ) from None

    def _attach(self, event: tuple[int, int], clock: str) -> None:
        self._sampler.detach()
        self._events, self.loader, reserved = [], f"{self._sampler.loader}, {clock}", self._state.reserved_events
        for cpu in sorted(self._cpus):
            if (event, cpu) in reserved:
                fd = os.dup(reserved[event, cpu])
                perf.set_period(fd, self._period())
            elif reserved and event == perf.CPU_CLOCK:
                continue  # it came online after we lost the right to open events
            else:
                fd = perf.open_event(event, cpu, period=self._period())
            self._sampler.attach(fd)
            self._events.append(fd)
