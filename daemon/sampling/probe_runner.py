"""Opens and reads one probe, and turns its errors into `Missing` samples."""

import logging
import time
from contextlib import suppress

from msgspec.structs import replace

from stallwatch.config import ProbeConfig
from stallwatch.errors import reason
from stallwatch.probes.probe import Absent, Context, Paused, Probe, Unavailable
from stallwatch.samples import AnySample, Missing
from stallwatch.schema.status import ProbeState, ProbeStatus

log = logging.getLogger("stallwatch")

# Looking for hardware is cheap, and an array or a port may appear at any time. Loading BPF in vain is not cheap.
RETRY_ABSENT_S = 3.0
RETRY_S = 60.0


class ProbeRunner:
    """Runs one probe, retries it after a failure, and keeps its state and overhead for `stallwatch status`."""

    def __init__(self, kind: type[Probe], context: Context) -> None:
        config = context.config.probes.get(kind.name, ProbeConfig())
        self.kind, self._context = kind, context
        self.interval_s = config.interval_s or kind.ticks * context.config.interval_s
        self.deadline_s = config.deadline_s or kind.deadline_s
        self.due = 0.0
        self.running = False
        self._enabled = config.enabled
        self._probe: Probe | None = None
        self._state: ProbeState = "starting"
        self._why: Unavailable | None = None
        self._read_at: float | None = None
        self._reported_at = self._retry_s = self.cpu_s = 0.0
        self._created_at = time.monotonic()

    def run(self, clock: float, *, read: bool = True, timed: bool = True) -> AnySample | None:
        """Opens the probe if need be, and reads it. Never raises."""
        if not self._enabled:
            why = Unavailable("turned off in the config", f"set probes.{self.kind.name}.enabled = true")
            return self._fail("off", why, clock, RETRY_S)
        try:
            if self._probe is None:
                self._probe, self._read_at = self.kind(self._context), None
                clock = time.monotonic() if self._context.host.live else clock
            return self._read(self._probe, clock, timed) if read else None
        except Absent as why:
            return self._fail("absent", why, clock, max(RETRY_ABSENT_S, self.interval_s, why.retry_s))
        except Unavailable as why:
            return self._fail("unavailable", why, clock, why.retry_s or RETRY_S)
        except Exception as error:
            if not self._retry_s:
                log.warning("the %s probe failed", self.kind.name, exc_info=True)
            self._retry_s = min(RETRY_S, 2 * self._retry_s or self._context.config.interval_s)
            return self._fail(
                "failed", Unavailable(f"the {self.kind.name} probe failed: {reason(error)}"), clock, self._retry_s
            )

    def overran(self, clock: float, deadline_s: float) -> Missing:
        """Marks the probe as hung, and returns the sample that says so. It is called while `run` is stuck."""
        why = Unavailable(
            f"the {self.kind.name} probe has not answered in {deadline_s:g} s", "see what it reads, and dmesg"
        )
        self._state, self._why = "hung", why
        return self._missing(why, clock)

    def close(self) -> None:
        probe, self._probe = self._probe, None
        if probe:
            with suppress(Exception):
                probe.close()

    @property
    def paused(self) -> bool:
        return isinstance(self._why, Paused)

    @property
    def dropped(self) -> int:
        return probe.dropped if (probe := self._probe) else 0

    def status(self) -> ProbeStatus:
        probe, why = self._probe, self._why
        cpu_s = self.cpu_s + (probe.threads_cpu_s if probe else 0.0)
        return ProbeStatus(
            name=self.kind.name,
            state=self._state,
            loader=probe.loader if probe else None,
            interval_s=self.interval_s,
            cpu_share=round(cpu_s / (time.monotonic() - self._created_at), 6) if probe else None,
            dropped=self.dropped,
            reason=why.reason if why else None,
            enable=why.enable if why else None,
        )

    def _read(self, probe: Probe, clock: float, timed: bool) -> AnySample | None:
        span_s = round(clock - self._read_at, 6) if timed and self._read_at is not None else None
        began = time.thread_time()
        sample = probe.read(span_s)
        if self._read_at is not None:  # a first reading also finds out what there is to read
            self.cpu_s += time.thread_time() - began
            self._retry_s = 0.0
        self._read_at, self.due = clock, clock + self.interval_s
        self._state, self._why = "limited" if probe.limit else "ok", probe.limit
        if sample:
            sample = replace(sample, clock=round(clock, 6), span_s=sample.span_s or span_s)
            self._context.publish(sample)
        return sample

    def _fail(self, state: ProbeState, why: Unavailable, clock: float, retry_s: float) -> Missing | None:
        """Closes the probe until its retry. Returns a `Missing` sample, unless the same one was given lately."""
        self.close()
        self.due = clock + retry_s
        # It is repeated now and then, since retention may have dropped the earlier one from the store.
        unchanged = (state, why.reason) == (self._state, self._why and self._why.reason)
        self._state, self._why = state, type(why)(why.reason, why.enable)  # the original's traceback holds the probe
        if unchanged and clock < self._reported_at + RETRY_S:
            return None
        self._reported_at = clock
        return self._missing(why, clock)

    def _missing(self, why: Unavailable, clock: float) -> Missing:
        return Missing(
            clock=clock,
            kind=self.kind.yields.__name__,
            reason=why.reason,
            enable=why.enable,
            absent=isinstance(why, Absent),
            planned=isinstance(why, Paused),
            passing=self._state in ("hung", "failed"),
        )
