"""Keeps the daemon's state for its node, and passes each tick's samples to the engine and the store."""

import os
import time
from collections.abc import Collection, Sequence
from pathlib import Path

from msgspec import to_builtins
from msgspec.structs import replace

from stallwatch.analyzers.answer.builder import AnswerBuilder
from stallwatch.analyzers.case import CannotTell
from stallwatch.analyzers.cases import gpu_fault
from stallwatch.analyzers.engine.engine import Engine
from stallwatch.analyzers.engine.repeats import JournalFilter
from stallwatch.analyzers.history.playback import TickBuilder
from stallwatch.analyzers.registry import read_limits
from stallwatch.daemon.accounts import Accounts
from stallwatch.daemon.baselines import BaselineKeeper
from stallwatch.daemon.history.controls import Pause
from stallwatch.daemon.history.store import Store
from stallwatch.daemon.history.storefile import Run
from stallwatch.daemon.sampling.probe_runner import ProbeRunner
from stallwatch.daemon.sampling.rate import RateController
from stallwatch.daemon.server_baselines import ServerBaselines
from stallwatch.daemon.silences import Silences
from stallwatch.daemon.stacks import StackReader
from stallwatch.probes.gpu.state import GpuState
from stallwatch.probes.probe import Context
from stallwatch.probes.processes.targets import Target
from stallwatch.probes.system import identity
from stallwatch.samples import Frame, Jobs
from stallwatch.samples.devices import Gpus
from stallwatch.schema.status import Status
from stallwatch.schema.verdicts import Answer, Verdict
from stallwatch.version import VERSION


class Node:
    """Holds the engine, the store, the silences and the sampling rate, and answers clients from them."""

    def __init__(self, context: Context, store_path: Path | None, *, prune: bool, embedded: bool = True) -> None:
        self.context, self.gpu = context, context.shared(GpuState)
        self.rate = RateController(context, embedded=embedded)
        config, name = context.config, identity.host_name(context.host) or os.uname().nodename
        self.configuration = identity.configuration(context.host)
        full_config = replace(config, cases=to_builtins(read_limits(config)), server_metrics=())  # with no password
        run = Run(host=name, version=VERSION, config=full_config, configuration=self.configuration)
        self.store = Store(store_path, run, config.store if prune else None) if store_path else None
        self.engine = Engine(config, name, self.store.earlier if self.store else ())
        self.guard = self.engine.failures.guard
        self._tick_builder = TickBuilder([entry.verdict for entry in self.store.earlier] if self.store else ())
        self.silences = Silences(self.store)
        self.accounts = Accounts(self.store)
        self._baselines = BaselineKeeper(context, self.store)
        self._server_baselines = ServerBaselines(self.store)
        self.news = JournalFilter()
        self.stacks = StackReader(context)
        if self.store and self.store.pause:  # before any probe is opened
            boot = identity.boot_id(context.host)
            self.gpu.paused_until = self.store.pause.end_on_clock(boot, time.monotonic(), time.time())
        self.frames = 0
        self._started = time.monotonic()
        self._cpu_s_at_start = 0.0

    def step(self, frame: Frame) -> list[Verdict]:
        """Judges and stores one tick. Returns the verdicts that changed."""
        if not self.frames:
            self._started, self._cpu_s_at_start = frame.clock, time.process_time()
        self.frames += 1
        changes = self.engine.step(frame, self.silences.active())
        with self.guard("keeping the accounts of Slurm jobs"):
            self.accounts.add(self.engine)
        with self.guard("keeping the baselines of steps"):
            self._baselines.update(self.engine, frame)
        with self.guard("restoring the baselines of servers"):
            self._server_baselines.update(self.engine, frame)
        if self.store:
            with self.guard("keeping the history"):
                tick = self._tick_builder.build(self.engine, frame, changes)
                self.store.add(tick, self.engine.tracker.entries(), urgent=bool(changes))
        return changes

    def news_among(self, changes: Sequence[Verdict]) -> list[Verdict]:
        """Returns the latest step's changes with each fault only once. Call it once after each step."""
        entries = self.engine.tracker.entries()
        seen = {entry.verdict.id for entry in entries if entry.last_seen_time == self.engine.time}
        return self.news.of(changes, self.engine.open_verdicts(), seen)

    def pause_gpus(self, duration_s: float) -> None:
        """Keeps the GPU probe closed for so long from now, also over a restart. A duration of 0 ends a pause."""
        now = time.monotonic()
        self.gpu.paused_until = now + duration_s if duration_s else min(self.gpu.paused_until, now)
        if self.store and self.gpu.paused_until:
            pause = Pause(
                boot=identity.boot_id(self.context.host),
                until_clock=self.gpu.paused_until,
                until_time=time.time() + duration_s,
                duration_s=duration_s,
            )
            self.store.save_pause(pause)

    def track(self, targets: Collection[Target]) -> None:
        self.context.targets += tuple(targets)

    def untrack(self, targets: Collection[Target]) -> None:
        """Removes one mention of each target, since another client may have named the same job."""
        kept = list(self.context.targets)
        for target in targets:
            kept.remove(target)
        self.context.targets = tuple(kept)

    def frames_to_settle(self, jobs: Collection[str]) -> int:
        """Returns how many more ticks it takes before a stall of these jobs could have shown."""
        window = self.engine.window
        seen = (sum(any(job.id == name for job in sample.jobs) for sample in window.series(Jobs)) for name in jobs)
        # One frame to compare with, and one for the profile, which starts a tick after the ledger.
        return max(0, window.confirm_intervals + 2 - min([self.frames, *seen]))

    def awaits_gpus(self) -> bool:
        """Returns whether NVML is still starting or is slow, so that an answer now would say nothing of the GPUs."""
        window, outcome = self.engine.window, self.engine.outcomes[gpu_fault.CASE.id]
        if window.missing(Gpus):
            return False
        if (latest := window.latest(Gpus)) and latest.hang:
            return isinstance(outcome, CannotTell)
        spans = [sample.span_s or 0.0 for sample in window.series(Gpus) if not sample.hang]
        return sum(spans) < (window.confirm_intervals - 0.5) * window.interval_s

    def answer(self, jobs: Collection[str], signal_s: float) -> Answer:
        return self.answer_of(AnswerBuilder(jobs).add(self.engine), signal_s)

    def answer_of(self, builder: AnswerBuilder, signal_s: float) -> Answer:
        return replace(builder.answer(self.engine, self.configuration, signal_s), shedding=self.rate.shedding)

    def status(self, runners: Collection[ProbeRunner], clients: int) -> Status:
        uptime_s = time.monotonic() - self._started
        pages = (self.context.host.text("/proc/self/statm") or "").split()[1:2]
        return Status(
            host=self.engine.host,
            version=VERSION,
            pid=os.getpid(),
            uptime_s=round(uptime_s, 1),
            cpu_share=round((time.process_time() - self._cpu_s_at_start) / uptime_s, 5) if self.frames > 1 else None,
            rss_bytes=int(pages[0]) * os.sysconf("SC_PAGE_SIZE") if pages else None,
            clients=clients,
            store=str(self.store.path) if self.store else None,
            store_error=self.store.error if self.store else None,
            damaged_stores=self.store.damaged_files if self.store else (),
            probes=tuple(runner.status() for runner in runners),
            shedding=self.rate.shedding,
            failures=dict(self.engine.failures.latest),
        )

    def close(self) -> None:
        if self.store:
            with self.guard("keeping the history"):
                self.store.close(self.engine.tracker.entries())
