"""Makes verdicts of findings: opens them, keeps their cost, and closes them once they stay away."""

from collections.abc import Iterable, Mapping, Sequence

from msgspec import Struct
from msgspec.structs import replace

from stallwatch.analyzers.case import CannotTell, Finding, Outcome
from stallwatch.analyzers.jobs import label
from stallwatch.analyzers.loss import Loss, waiting_for_ranks_s
from stallwatch.config import PriceConfig, TrackerConfig
from stallwatch.ids import id_of
from stallwatch.samples import Frame
from stallwatch.text import percent
from stallwatch.verdicts import Lost, Silence, Verdict, iso_time

# Watchers hear of an open verdict again when its share has moved this far.
TELL_SHARE_STEP = 0.05
# Two culprits that take turns must not fill the journal.
TELL_NAMES_EVERY_S = 10.0
MAX_BLIND_S = 120.0


class Entry(Struct, kw_only=True):
    """A verdict and its running totals. The store keeps it, so that ids and costs survive a restart."""

    key: str
    verdict: Verdict
    last_seen_time: float
    lost_s: float = 0.0
    period_s: float = 0.0
    lost_gpu_s: float = 0.0


class _Live:
    """An entry's places on the monotonic clock, which mean nothing to another run."""

    def __init__(self, entry: Entry, seen: float) -> None:
        self.entry = entry
        self.seen = seen
        self.counted_until: float | None = None
        self.stall: Verdict | None = None
        self.stalled_at = seen
        self.told = entry.verdict
        self.quiet_until = seen
        self.carried = False
        """Open when the last run ended, and neither seen nor told closed since."""


def silence_for(verdict: Verdict, silences: Iterable[Silence], now: str) -> Silence | None:
    for silence in silences:
        job_matches = silence.job is None or silence.job in (verdict.job, (verdict.job or "").partition(":")[2])
        matches = job_matches and silence.case in (None, verdict.case) and silence.subject in (None, verdict.subject)
        if matches and silence.until > now:
            return silence
    return None


class Tracker:
    def __init__(
        self, config: TrackerConfig, host: str, earlier: Iterable[Entry] = (), price: PriceConfig | None = None
    ) -> None:
        self._config, self._host, self._price = config, host, price or PriceConfig()
        self.earlier = list(earlier)
        """Those of the last run, until the first frame."""
        self._live: dict[str, _Live] = {}
        self._blinded_at: dict[str, float] = {}

    def entries(self) -> list[Entry]:
        """The open verdicts, and the closed ones that may yet return."""
        return [live.entry for live in self._live.values()]

    def update(self, frame: Frame, outcomes: Mapping[str, Outcome], silences: Sequence[Silence] = ()) -> list[Verdict]:
        """Takes each case's outcome, and returns the verdicts that opened, changed or closed."""
        self._restore(frame)
        opened: set[str | None] = set()
        for case, outcome in outcomes.items():
            if isinstance(outcome, list):
                opened.update(self._see(frame, case, finding) for finding in outcome)
            elif isinstance(outcome, CannotTell) and outcome.blinded:
                self._blinded_at[case] = frame.clock
                for live in self._live.values():
                    if live.entry.verdict.case == case:
                        live.counted_until = None  # what was not seen is no part of the period
        changes = []
        for key, live in list(self._live.items()):
            entry, unseen_s = live.entry, frame.clock - live.seen
            if entry.verdict.state == "closed":
                if live.carried and unseen_s >= self._config.close_after_s:
                    live.carried, live.told = False, entry.verdict
                    changes.append(entry.verdict)
                elif not live.carried and unseen_s > self._config.reopen_within_s:
                    del self._live[key]
                continue
            # Time without sight does not count as calm, but no verdict is held open on no evidence for ever.
            calm_s = min(unseen_s, frame.clock - self._blinded_at.get(entry.verdict.case, live.seen))
            if calm_s >= self._config.close_after_s or unseen_s >= max(MAX_BLIND_S, self._config.close_after_s):
                entry.verdict = _closed(live.stall or entry.verdict, entry)
            if silences or entry.verdict.silenced:
                entry.verdict = replace(
                    entry.verdict, silenced=silence_for(entry.verdict, silences, iso_time(frame.time))
                )
            renamed = (entry.verdict.subject, entry.verdict.culprit) != (live.told.subject, live.told.culprit)
            if key in opened or _differs(entry.verdict, live.told) or (renamed and frame.clock >= live.quiet_until):
                live.told, live.quiet_until = entry.verdict, frame.clock + TELL_NAMES_EVERY_S
                changes.append(entry.verdict)
        return changes

    def _restore(self, frame: Frame) -> None:
        for entry in self.earlier:
            live = self._live[entry.key] = _Live(replace(entry), frame.clock)
            if entry.verdict.state == "open":  # nobody knows that it still is, until it is seen again
                live.entry.verdict, live.carried = _closed(entry.verdict, entry), True
            else:
                live.seen -= max(0.0, frame.time - entry.last_seen_time)
        self.earlier = []

    def _other_form(self, cause: str, job: str | None) -> _Live | None:
        """A risk to the node and the stall of a job that it turns into, or back from, are one verdict."""
        forms = (
            live for key, live in self._live.items() if key.startswith(cause) and bool(key[len(cause) :]) != bool(job)
        )
        return next((live for live in forms if live.entry.verdict.state == "open"), None)

    def _see(self, frame: Frame, case: str, finding: Finding) -> str | None:
        """Returns the key if the verdict opens."""
        job = finding.job.id if finding.job else None
        cause = f"{case}|{finding.subject if finding.key is None else finding.key}|"
        key = cause + (job or "")
        live = self._live.get(key)
        if live is None or live.entry.verdict.state == "closed":
            live = self._other_form(cause, job) or live
        old, carried = (live.entry.verdict, live.carried) if live else (None, False)
        easing = old and old.state == "open" and old.lost and not finding.loss
        if live and easing and frame.clock - live.stalled_at < self._config.close_after_s:
            live.seen, live.entry.last_seen_time = frame.clock, frame.time
            return None  # a stall does not turn into a risk for one good interval
        first = finding.loss.intervals[0] if finding.loss else None
        since = iso_time(frame.time - (frame.clock - first.end + first.span_s if first else 0))
        verdict = Verdict(
            id=old.id if old else id_of(self._host, key, since),
            case=case,
            kind=finding.kind,
            owner=finding.owner,
            state="open",
            since=old.since if old else since,
            count=old.count + (old.state == "closed" and not carried) if old else 1,
            subject=finding.subject,
            job=job,
            namespace=finding.job.namespace if finding.job else None,
            pod=finding.job.pod if finding.job else None,
            culprit=finding.culprit,
            ranks=finding.ranks,
            hosts=finding.hosts,
            summary=finding.what,
            evidence=finding.evidence,
            remedy=finding.remedy,
            verify=finding.verify,
            drain=case in self._config.drain_cases
            and finding.owner == "node"
            and not (finding.advice or finding.inconclusive),
        )
        if live is None:
            live = self._live[key] = _Live(Entry(key=key, verdict=verdict, last_seen_time=frame.time), frame.clock)
        elif live.entry.key != key:
            self._live[key], live.entry.key = self._live.pop(live.entry.key), key
            if job and live.stall and live.stall.job != job:  # the cost so far was another job's
                live.entry.lost_s = live.entry.period_s = live.entry.lost_gpu_s = 0.0
                live.counted_until = None
        if finding.loss and finding.job:
            lost, live.stalled_at = _account(live, finding.loss, finding.job.gpus, self._price), frame.clock
            verdict = live.stall = replace(verdict, lost=lost, summary=_summary(finding, lost, verdict.count))
        live.entry.verdict, live.entry.last_seen_time, live.seen = verdict, frame.time, frame.clock
        live.carried = False
        return None if old and old.state == "open" else key


def _closed(verdict: Verdict, entry: Entry) -> Verdict:
    return replace(
        verdict, state="closed", until=iso_time(entry.last_seen_time), count=entry.verdict.count, drain=False
    )


def _account(live: _Live, loss: Loss, gpus: int, price: PriceConfig) -> Lost:
    """Adds the intervals that are new. The calm between two bouts is part of the period."""
    entry = live.entry
    for interval in loss.intervals:
        if live.counted_until is None or interval.end > live.counted_until:
            entry.lost_s += interval.lost_s
            entry.lost_gpu_s += interval.lost_s * gpus
            entry.period_s += interval.span_s if live.counted_until is None else interval.end - live.counted_until
            live.counted_until = interval.end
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


def _whereabouts(loss: Loss) -> list[str]:
    ranks, turn = {turn.top.pid for turn in loss.turns}, loss.turns[-1]
    others_s = [waiting_for_ranks_s(rank) for rank in turn.job.ranks if rank.pid != turn.top.pid]
    alone = turn.job.lockstep and len(ranks) == 1 and min(others_s, default=0) > loss.intervals[-1].lost_s / 2
    return [f"rank PID {turn.top.pid} holds up the others"] * alone


def _summary(finding: Finding, lost: Lost, count: int) -> str:
    assert finding.job
    summary = f"{label(finding.job)} loses {percent(lost.share)} of its time {finding.what}"
    remarks = [] if finding.rest_of == "ranks" or not finding.loss else _whereabouts(finding.loss)
    remarks += [f"it has come {count} times"] * (count > 1)
    remarks += [f"lately {percent(lost.recent_share)}"] * (abs(lost.recent_share - lost.share) >= 0.1)
    return f"{summary}; {', '.join(remarks)}" if remarks else summary


def _differs(new: Verdict, old: Verdict) -> bool:
    if (new.state, new.kind, new.drain, new.silenced) != (old.state, old.kind, old.drain, old.silenced):
        return True
    return bool(new.lost and old.lost and abs(new.lost.share - old.lost.share) >= TELL_SHARE_STEP)
