"""Turns findings into verdicts: opens them, adds up their lost time, and closes them once the findings stop."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence

from msgspec import Struct
from msgspec.structs import replace

from stallwatch.analyzers.case import CannotTell, Finding, Outcome
from stallwatch.analyzers.engine.charges import Charge, Charges
from stallwatch.analyzers.engine.request_words import summary_of
from stallwatch.analyzers.loss import Loss, waiting_for_ranks_s
from stallwatch.analyzers.queries.jobs import label
from stallwatch.analyzers.queries.steps import LEAST_GROWTH
from stallwatch.analyzers.window import KEEP_S
from stallwatch.config import PriceConfig, TrackerConfig
from stallwatch.samples import Frame, Job, Rank
from stallwatch.schema.signals import rank_label
from stallwatch.schema.verdicts import Lost, Silence, Verdict, iso_time
from stallwatch.text import percent, step_time
from stallwatch.util.ids import id_of

# Watchers hear of an open verdict again when its share has moved this far.
REPORT_SHARE_STEP = 0.05
# A new subject or culprit is reported at most this often, so that two that alternate do not fill the journal.
REPORT_NAMES_EVERY_S = 10.0
MAX_PROBE_DOWN_S = 120.0


class Entry(Struct, kw_only=True):
    """Holds a verdict and its running totals. The store keeps it, so that ids and costs survive a restart."""

    key: str
    verdict: Verdict
    last_seen_time: float
    lost_s: float = 0.0
    period_s: float = 0.0
    lost_gpu_s: float = 0.0


class _Live:
    """Holds an entry's state in this run. Its times are on the monotonic clock, so they are not stored."""

    def __init__(self, entry: Entry, seen: float) -> None:
        self.entry = entry
        self.seen = seen
        self.counted_until: float | None = None
        self.probe_down_s = 0.0
        """The time since `counted_until` in which its case's probe was down. That is no part of its period."""
        self.stall: Verdict | None = None
        self.stalled_at = seen
        self.reported = entry.verdict
        self.quiet_until = seen
        self.restored = False
        """It was open when the last run ended, and has been neither seen nor reported closed since."""


def silence_for(verdict: Verdict, silences: Iterable[Silence], now: str) -> Silence | None:
    """Returns the first silence that matches the verdict and still holds, if any."""
    jobs = [name for job in (verdict.job or "", *verdict.overlaps) for name in (job, job.partition(":")[2])]
    for silence in silences:
        job_matches = silence.job is None or silence.job in jobs
        matches = job_matches and silence.case in (None, verdict.case) and silence.subject in (None, verdict.subject)
        if matches and silence.until > now:
            return silence
    return None


class Tracker:
    """Follows each verdict from tick to tick, and reports when it opens, changes or closes."""

    def __init__(
        self, config: TrackerConfig, host: str, earlier: Iterable[Entry], price: PriceConfig, charges: Charges
    ) -> None:
        self._config, self._host, self._price = config, host, price
        self.earlier = list(earlier)
        """The entries of the last run, until the first frame restores them."""
        self._live: dict[str, _Live] = {}
        self._probe_down_at: dict[str, float] = {}
        self._counted_until: dict[str, float] = {}
        """By key, for verdicts that were forgotten while the window still holds the intervals that they counted."""
        self._last_clock: float | None = None
        self._charges = charges

    def entries(self) -> list[Entry]:
        """Returns the open verdicts, and the closed ones that may yet return."""
        return [live.entry for live in self._live.values()]

    def update(
        self,
        frame: Frame,
        outcomes: Mapping[str, Outcome],
        silences: Sequence[Silence],
        overlaps: Mapping[str, tuple[str, ...]],
        on_failure: Callable[[str, Exception], None],
    ) -> list[Verdict]:
        """Takes each case's outcome, and returns the verdicts that opened, changed or closed.

        `on_failure` is told of each case whose findings could not be made into verdicts.
        """
        self._restore(frame)
        tick_s = 0.0 if self._last_clock is None else frame.clock - self._last_clock
        self._last_clock = frame.clock
        opened: set[str | None] = set()
        for case, outcome in outcomes.items():
            if isinstance(outcome, list):
                try:
                    opened.update(self._apply_finding(frame, case, finding, overlaps) for finding in outcome)
                except Exception as error:
                    on_failure(case, error)
                    self._note_probe_down(case, frame.clock, tick_s)
            elif isinstance(outcome, CannotTell) and outcome.probe_down:
                self._note_probe_down(case, frame.clock, tick_s)
        changes = []
        for key, live in list(self._live.items()):
            entry, unseen_s = live.entry, frame.clock - live.seen
            if entry.verdict.state == "closed":
                if live.restored and unseen_s >= self._config.close_after_s:
                    live.restored, live.reported = False, entry.verdict
                    changes.append(entry.verdict)
                elif not live.restored and unseen_s > self._config.reopen_within_s:
                    self._forget(key, frame.clock)
                continue
            # While the probe is down, keep the verdict open, for at most `MAX_PROBE_DOWN_S`.
            healthy_s = min(unseen_s, frame.clock - self._probe_down_at.get(entry.verdict.case, live.seen))
            if healthy_s >= self._config.close_after_s or unseen_s >= max(MAX_PROBE_DOWN_S, self._config.close_after_s):
                entry.verdict = _closed(live.stall or entry.verdict, entry)
            if silences or entry.verdict.silenced:
                entry.verdict = replace(
                    entry.verdict, silenced=silence_for(entry.verdict, silences, iso_time(frame.time))
                )
            renamed = (entry.verdict.subject, entry.verdict.culprit) != (live.reported.subject, live.reported.culprit)
            if key in opened or _differs(entry.verdict, live.reported) or (renamed and frame.clock >= live.quiet_until):
                live.reported, live.quiet_until = entry.verdict, frame.clock + REPORT_NAMES_EVERY_S
                changes.append(entry.verdict)
        return changes

    def _note_probe_down(self, case: str, clock: float, tick_s: float) -> None:
        self._probe_down_at[case] = clock
        for live in self._live.values():
            if live.entry.verdict.case == case:
                live.probe_down_s += tick_s

    def _forget(self, key: str, clock: float) -> None:
        ends = self._counted_until | {key: self._live.pop(key).counted_until}
        self._counted_until = {name: end for name, end in ends.items() if end is not None and end >= clock - KEEP_S}

    def _restore(self, frame: Frame) -> None:
        """Takes over the last run's entries on the first frame."""
        for entry in self.earlier:
            live = self._live[entry.key] = _Live(replace(entry), frame.clock)
            if entry.verdict.state == "open":  # nobody knows that it still is, until it is seen again
                live.entry.verdict, live.restored = _closed(entry.verdict, entry), True
            else:
                live.seen -= max(0.0, frame.time - entry.last_seen_time)
        self.earlier = []

    def _other_form(self, cause: str, job: str | None) -> _Live | None:
        """Returns the open verdict on the same cause in its other form, if there is one.

        A risk to the node and the stall of a job that it turns into, or back from, are one verdict.
        """
        forms = (
            live for key, live in self._live.items() if key.startswith(cause) and bool(key[len(cause) :]) != bool(job)
        )
        return next((live for live in forms if live.entry.verdict.state == "open"), None)

    def _apply_finding(
        self, frame: Frame, case: str, finding: Finding, overlaps: Mapping[str, tuple[str, ...]]
    ) -> str | None:
        """Opens or updates the verdict for a finding. Returns its key if the verdict opens."""
        job = finding.job.id if finding.job else None
        cause = f"{case}|{finding.subject if finding.key is None else finding.key}|"
        key = cause + (job or "")
        live = self._live.get(key)
        if live is None or live.entry.verdict.state == "closed":
            live = self._other_form(cause, job) or live
        old, restored = (live.entry.verdict, live.restored) if live else (None, False)
        easing = old and old.state == "open" and old.lost and not finding.loss
        if live and easing and frame.clock - live.stalled_at < self._config.close_after_s:
            live.seen, live.entry.last_seen_time = frame.clock, frame.time
            return None  # a stall does not turn into a risk for one good interval
        if live is None and finding.loss and key in self._counted_until:
            finding = _after(finding, finding.loss, self._counted_until[key])
        if old and old.state == "open" and old.job == job and finding.loss and not finding.steps:
            finding = dataclasses.replace(finding, steps=old.steps)  # no step has ended in this tick
        first = finding.loss.intervals[0] if finding.loss else None
        late_rank = _late_rank(finding)
        late_numbers: tuple[int, ...] = (late_rank.rank,) if late_rank and late_rank.rank is not None else ()
        if (
            old
            and finding.loss
            and not finding.is_slowdown
            and not finding.halts
            and {interval.owning_rank.rank for interval in finding.loss.threads} == set(old.ranks)
        ):
            late_numbers = old.ranks  # the others may wait too little for a moment, as at the job's end
        since = iso_time(frame.time - (frame.clock - first.end + first.span_s if first else 0))
        is_node_fault = finding.owner == "node" and not (finding.advice or finding.inconclusive)
        verdict = Verdict(
            id=old.id if old else id_of(self._host, key, since),
            case=case,
            kind=finding.kind,
            owner=finding.owner,
            state="open",
            since=old.since if old else since,
            count=old.count + (old.state == "closed" and not restored) if old else 1,
            subject=finding.subject,
            job=job,
            namespace=finding.job.namespace if finding.job else None,
            pod=finding.job.pod if finding.job else None,
            culprit=finding.culprit,
            ranks=finding.ranks or late_numbers,
            hosts=finding.hosts,
            overlaps=overlaps.get(job, ()) if job else (),
            steps=finding.steps,
            requests=finding.requests,
            stacks=finding.stacks,
            summary=finding.what,
            evidence=finding.evidence,
            remedy=finding.remedy,
            verify=finding.verify,
            drain=case in self._config.drain_cases and is_node_fault,
        )
        if live is None:
            live = self._live[key] = _Live(Entry(key=key, verdict=verdict, last_seen_time=frame.time), frame.clock)
        elif live.entry.key != key:
            self._live[key], live.entry.key = self._live.pop(live.entry.key), key
            if job and live.stall and live.stall.job != job:  # the cost so far was another job's
                live.entry.lost_s = live.entry.period_s = live.entry.lost_gpu_s = 0.0
                live.counted_until = None
        if finding.loss and finding.job:
            self._charge(live, finding.loss, finding.job)
            lost, live.stalled_at = _lost(live.entry, finding.loss, self._price), frame.clock
            summary = _summary(finding, lost, verdict.count, late_rank)
            verdict = live.stall = replace(verdict, lost=lost, summary=summary)
        live.entry.verdict, live.entry.last_seen_time, live.seen = verdict, frame.time, frame.clock
        live.restored = False
        return None if old and old.state == "open" else key

    def _charge(self, live: _Live, loss: Loss, job: Job) -> None:
        """Adds the new intervals to a verdict's totals. The healthy time between two bouts is part of its period.

        A server's period is only its time with requests in flight.
        """
        entry = live.entry
        for interval in loss.intervals:
            if live.counted_until is None or (loss.is_of_server and interval.end > live.counted_until):
                entry.period_s += interval.span_s
            elif interval.end > live.counted_until:
                passed_s = interval.end - live.counted_until
                entry.period_s += max(passed_s - live.probe_down_s, min(passed_s, interval.span_s))
            else:
                continue
            live.counted_until, live.probe_down_s = interval.end, 0.0
            entry.lost_s += interval.lost_s
            entry.lost_gpu_s += interval.lost_s * job.gpus
            if interval.lost_s:
                tick = self._charges.tick_of(interval.end)
                self._charges.add(Charge(entry.verdict.id, job.id, tick, interval.lost_s, job.gpus))


def _closed(verdict: Verdict, entry: Entry) -> Verdict:
    return replace(
        verdict, state="closed", until=iso_time(entry.last_seen_time), count=entry.verdict.count, drain=False
    )


def _after(finding: Finding, loss: Loss, clock: float) -> Finding:
    """Returns the finding without the intervals that ended by `clock`."""
    later = tuple(interval for interval in loss.intervals if interval.end > clock)
    return dataclasses.replace(finding, loss=dataclasses.replace(loss, intervals=later or loss.intervals[-1:]))


def _lost(entry: Entry, loss: Loss, price: PriceConfig) -> Lost:
    share = min(1.0, entry.lost_s / entry.period_s)
    gpu_hours = round(entry.lost_gpu_s / 3600, 6) if entry.lost_gpu_s else None
    money = price.of(gpu_hours)
    return Lost(
        share=round(share, 3),
        seconds=round(entry.lost_s, 1),
        recent_share=round(loss.share, 3),
        gpu_hours=gpu_hours,
        money=money,
        currency=None if money is None else price.currency,
    )


def _late_rank(finding: Finding) -> Rank | None:
    """Returns the one rank of a lockstep job that a loss falls on, if the other ranks wait for it."""
    if not (loss := finding.loss) or finding.is_slowdown or finding.in_pauses or finding.halts:
        return None
    pids, last = {interval.owning_rank.pid for interval in loss.threads}, loss.threads[-1]
    others_s = [waiting_for_ranks_s(rank) for rank in last.job.ranks if rank.pid != last.owning_rank.pid]
    others_wait = min(others_s, default=0) > loss.intervals[-1].lost_s / 2
    return last.owning_rank if last.job.lockstep and len(pids) == 1 and others_wait else None


def _summary(finding: Finding, lost: Lost, count: int, late_rank: Rank | None) -> str:
    assert finding.job
    if finding.halts:
        return finding.what
    if finding.requests and (of_server := summary_of(finding, finding.requests)):
        return of_server
    summary = f"{label(finding.job)} loses {percent(lost.share)} of its time {finding.what}"
    remarks = []
    if late_rank and finding.rest_of != "ranks":  # a straggler's finding says so itself
        remarks.append(f"{rank_label(late_rank.rank, late_rank.pid)} holds up the others")
    if (steps := finding.steps) and steps.before_s and steps.now_s > (1 + LEAST_GROWTH) * steps.before_s:
        remarks.append(f"steps take {step_time(steps.now_s)}, up from {step_time(steps.before_s)}")
    if count > 1:
        remarks.append(f"it has come {count} times")
    if abs(lost.recent_share - lost.share) >= 0.1:
        remarks.append("it has got worse" if lost.recent_share > lost.share else "it has eased")
    return f"{summary}; {', '.join(remarks)}" if remarks else summary


def _differs(new: Verdict, old: Verdict) -> bool:
    """Tells whether a verdict has changed enough to be reported again."""
    if (new.state, new.kind, new.drain, new.silenced) != (old.state, old.kind, old.drain, old.silenced):
        return True
    return bool(new.lost and old.lost and abs(new.lost.share - old.lost.share) >= REPORT_SHARE_STEP)
