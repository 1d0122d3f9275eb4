"""Hot kernel stacks, sampled on perf events."""

import os
import time
from collections import Counter
from contextlib import suppress

from stallwatch.errors import reason
from stallwatch.probes import perf
from stallwatch.probes.kallsyms import UNKNOWN, shared_symbols
from stallwatch.probes.libraries import Libraries
from stallwatch.probes.probe import AS_ROOT, Context, Probe, Unavailable
from stallwatch.probes.samplers import BpfSampler, RingSampler, Sampler
from stallwatch.samples import Profile, Stack

# Samples a second on the whole node, as a multiple of the configured rate: wide nodes sample each CPU less often.
FULL_RATE_CPUS = 32
CACHED_STACKS = 4096
RELOAD_SYMBOLS_AFTER_S = 30.0
ASSUMED_KHZ = 3_000_000

# The idle task is busy only while it serves an interrupt. The bare entry and the timer are what wakes it.
_INTERRUPT_WORK = ("handle_irq_event", "handle_softirqs", "__do_softirq", "__softirqentry_text_start")


class ProfileProbe(Probe):
    name = "profile"
    yields = Profile

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._sampler = self._choose_sampler()
        self._frames: dict[int, tuple[str, ...]] = {}
        self._libraries = Libraries(self.host)
        self._cpus: frozenset[int] = frozenset()
        self._events: list[int] = []
        self._cycles_hz = 0
        self._hz = 0.0
        try:
            self._tune()
            self._symbols, self._symbols_at = shared_symbols(self.host), time.monotonic()
        except Exception:
            self.close()
            raise

    def _choose_sampler(self) -> Sampler:
        try:
            return BpfSampler(self.context)
        except Unavailable as why:
            sampler = None
            with suppress(Unavailable):
                sampler = RingSampler(self.context)
            if sampler is None:
                raise
            self.limit = Unavailable(f"each sample is copied out of the kernel: {why.reason}", why.enable)
            return sampler

    def read(self, span_s: float | None) -> Profile | None:
        counts, hz = self._sampler.drain(), self._hz
        self._tune()
        self.dropped = self._sampler.dropped
        if span_s is None:
            return None
        if time.monotonic() > self._symbols_at + RELOAD_SYMBOLS_AFTER_S:
            symbols, self._symbols_at = shared_symbols(self.host), time.monotonic()
            if symbols is not self._symbols:
                self._symbols, self._frames = symbols, {}
        job_pids = {pid for job in self.context.jobs for pid in job.pids}
        self._libraries.keep_only(job_pids)
        totals: Counter[tuple[int, str, tuple[str, ...], str | None]] = Counter()
        for stack_hash, user_page, pid_tgid, name, count in counts:
            frames, pid = self._resolve(stack_hash), pid_tgid >> 32
            if pid or any(frame.startswith(_INTERRUPT_WORK) for frame in frames):
                library = self._libraries.name(pid, user_page) if pid in job_pids else None
                totals[pid_tgid, name if pid else "interrupts", frames, library] += count
        stacks = tuple(
            Stack(pid=ids >> 32, tid=ids & 0xFFFFFFFF, name=name, frames=frames, library=library, count=count)
            for (ids, name, frames, library), count in totals.items()
        )
        source = "perf cycles" if self._cycles_hz else "perf cpu-clock"
        nmi = bool(self._cycles_hz) and os.uname().machine == "x86_64"
        return Profile(source=source, hz=hz, stacks=stacks, sees_masked_code=nmi)

    def close(self) -> None:
        self._sampler.close()

    def _resolve(self, stack_hash: int) -> tuple[str, ...]:
        if not stack_hash:
            return ()
        if (frames := self._frames.get(stack_hash)) is None:
            addresses = self._sampler.addresses(stack_hash)
            if not addresses:
                return (UNKNOWN,)
            frames = self._symbols.frames(addresses)
            if len(self._frames) >= CACHED_STACKS:
                self._frames.clear()
            self._frames[stack_hash] = frames
        return frames

    def _tune(self) -> None:
        """Follows the wanted rate, and CPUs that come and go."""
        config, cpus = self.context.config.profile, perf.interruptible_cpus(self.context)
        if not cpus:
            raise Unavailable("no CPU may be sampled", "mount /sys, or set profile.nohz_full = true")
        hz = (config.burst_hz if self.context.burst else config.hz) * min(1.0, FULL_RATE_CPUS / len(cpus))
        changed, self._hz = hz != self._hz, hz
        if cpus != self._cpus:
            self._open_events(cpus)
        elif changed:
            for fd in self._events:
                perf.set_period(fd, self._period())

    def _period(self) -> int:
        return round((self._cycles_hz or 1e9) / self._hz)

    def _open_events(self, cpus: frozenset[int]) -> None:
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
        self._events, self.loader, reserved = [], f"{self._sampler.loader}, {clock}", self.context.reserved_events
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
