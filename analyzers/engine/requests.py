"""Joins each server's stalls with its requests: a delay is a stall only if it explains a rise in their latency."""

import math
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from statistics import median

from msgspec import structs

from stallwatch.analyzers.case import CannotTell, Finding, Outcome, fact, symptom_of
from stallwatch.analyzers.engine.apportion import Stall, stalls_by_job, with_finding
from stallwatch.analyzers.gpu_idle import read_idle_share
from stallwatch.analyzers.loss import LARGE_SHARE, Interval, Loss, sparing
from stallwatch.analyzers.registry import CASES
from stallwatch.analyzers.serving.baseline import Baseline
from stallwatch.analyzers.serving.onset import since_last_jump
from stallwatch.analyzers.serving.servers import Comparison, compare, is_server, servers_of
from stallwatch.analyzers.serving.totals import Totals
from stallwatch.analyzers.serving.workload import clients_of, growths_of
from stallwatch.analyzers.window import KEEP_S, Window

# A cause that returns within this time is the same trouble.
SAME_TROUBLE_S = 20.0
# The mean latency has risen if it is up by this share of the baseline's, and by so many standard errors.
LEAST_RISE, LEAST_ERRORS = 0.15, 3.0
# A large delay is harmless if the rise is so many standard errors short of what it would add.
SURE_ERRORS = 2.0
# Where the logarithms of the times vary by more than this, one giant request can raise the mean by many errors.
WIDE_SPREAD = 0.6
# A cause that accounts for this part of a rise by the queueing model is taken to explain it: the model is rough.
EXPLAINS = 1 / 3
# The model's wait in the queue grows without bound as a server fills up, and one that batches is always busy.
MOST_BUSY = 0.9
# With no baseline, a large delay has to last this long, and add this much to a request.
UNMEASURED_S, UNMEASURED_ADDED_S = 5.0, 0.001
# A tick confirms a delay if it lost at least this part of what the worst tick lost.
CONFIRMS = 0.2
SOURCE = "TCP sockets"
TOO_EARLY = CannotTell("a server is delayed, and what that costs its requests is not yet known", "watch for longer")


@dataclass
class _Delay:
    """Remembers what one case has found of one server."""

    since: float = 0.0
    seen: float = -math.inf
    harmless: deque[tuple[float, float]] = field(default_factory=lambda: deque(maxlen=128))
    """The clock and the share of each delay that slowed no request."""
    is_unmeasured: bool = False
    """It was large before there was a baseline, so any that is learnt later may include it."""
    ticks: dict[float, Interval] = field(default_factory=dict)
    """What each recent tick lost, by its clock, oldest first."""

    def note(self, loss: Loss, start: float) -> None:
        if start - self.seen > SAME_TROUBLE_S:
            self.since, self.is_unmeasured = start, False
        self.seen = loss.intervals[-1].end
        ticks = {one.end: one for one in loss.intervals} | self.ticks  # a loss cuts its first tick short
        self.ticks = {clock: ticks[clock] for clock in sorted(ticks) if clock > self.seen - KEEP_S}

    def grown_at(self, loss: Loss, tick_s: float) -> float:
        """Returns the clock at which the delay reached the size of its latest loss."""
        ticks = [one for one in self.ticks.values() if one.end > self.since]
        latest = since_last_jump(ticks, len(loss.intervals))
        return latest[0].end - tick_s / 2 if len(latest) < len(ticks) else self.since

    def is_one_hiccup(self, loss: Loss, needed: int) -> bool:
        """Tells whether fewer than `needed` ticks come near the worst one of a loss.

        On a server that is hardly busy, the slightest waits are a share of its time, and would confirm any hiccup.
        """
        least_s = CONFIRMS * max(one.lost_s for one in loss.intervals)
        return sum(one.lost_s >= least_s for one in self.ticks.values()) < needed

    def usual_share(self) -> float:
        """Returns the share that it takes from the healthy server too. The latest may be the start of a stall."""
        earlier = [share for clock, share in self.harmless if clock < self.seen - UNMEASURED_S]
        return median(earlier) if len(earlier) > 2 else 0.0


@dataclass
class _Trouble:
    """Remembers when the causes of a server last explained most of its rise, and which was the largest."""

    explained_at: float = -math.inf
    case: str = ""
    undecided_at: float = -math.inf
    """When a large delay last had a cost that was not yet known."""


def _delay(window: Window, job: str, case: str) -> _Delay:
    return window.learnt(job, "delays", dict[str, _Delay]).setdefault(case, _Delay())


def _trouble(window: Window, job: str) -> _Trouble:
    return window.learnt(job, "slow requests", _Trouble)


def _stalls_by_server(window: Window, outcomes: Mapping[str, Outcome]) -> dict[str, list[Stall]]:
    by_job = stalls_by_job(outcomes) if servers_of(window) else {}
    return {job: stalls for job, stalls in by_job.items() if is_server(window, job)}


def _causes_among(stalls: Sequence[Stall]) -> list[Stall]:
    return [one for one in stalls if not one.finding.is_slowdown]


def drop_harmless(
    window: Window, judge: Callable[[str], Outcome], outcomes: Mapping[str, Outcome]
) -> dict[str, Outcome]:
    """Returns the outcomes without the delays that slowed no request.

    A fault of the node is there all the same. So `judge` runs its case again, with no loss on those servers.
    """
    kept, spared = dict(outcomes), dict[str, set[str]]()
    for job, stalls in _stalls_by_server(window, outcomes).items():
        has_risen = any(one.finding.is_slowdown for one in stalls)
        for stall in _causes_among(stalls):
            if (slows := _slows_requests(window, job, stall, has_risen=has_risen)) is True:
                continue
            if slows is TOO_EARLY:
                _trouble(window, job).undecided_at = stall.loss.intervals[-1].end
            if CASES[stall.case].of_node:
                spared.setdefault(stall.case, set()).add(job)
            kept[stall.case] = with_finding(kept[stall.case], stall.finding, None) or slows or []
    for case, jobs in spared.items():
        with sparing(jobs):
            kept[case] = judge(case)
    return kept


def _start_of(window: Window, loss: Loss) -> float:
    return loss.intervals[0].end - window.ticks_s(1) / 2


def _comparison(window: Window, job: str, since: float) -> Comparison | None:
    """Compares the requests since a delay began. Its first tick is only partly slow, so it is left out once it can."""
    later = compare(window, job, since + window.ticks_s(1))
    return later if later and later.now.count else compare(window, job, since)


def _slows_requests(window: Window, job: str, stall: Stall, *, has_risen: bool) -> bool | CannotTell:
    """`has_risen` says that `request-latency` is sure of a rise. Its tests allow for the sizes of requests."""
    delay, share = _delay(window, job, stall.case), stall.loss.share
    start = _start_of(window, stall.loss)
    delay.note(stall.loss, start)
    is_open = window.is_open(stall.case, job)
    leniency = 0.5 if is_open else 1.0
    is_large = share >= leniency * LARGE_SHARE
    if not is_open and not is_large:  # a small delay may have been there for long before the latency rose
        delay.since = max(delay.since, min(start, delay.seen - 2 * UNMEASURED_S))
    elif not is_open:
        delay.since = delay.grown_at(stall.loss, window.ticks_s(1))
    compared = _comparison(window, job, delay.since)
    if share < LARGE_SHARE and _is_silent(window, job, compared):
        return False
    if not is_open and delay.is_one_hiccup(stall.loss, window.confirm_intervals):
        return is_large and TOO_EARLY
    if compared is None or compared.baseline is None or delay.is_unmeasured:
        if is_large and not CASES[stall.case].is_always_some:
            return _is_plain_without_baseline(window, stall, delay, compared)
        delay.harmless.append((delay.seen, share))
        return False
    if compared.rise_s is None or compared.error_s is None:  # no request has ended since
        return is_large and (is_open or TOO_EARLY)
    is_sure = has_risen or _typical_has_risen(compared.baseline, compared.now, leniency)
    if not (is_large and is_sure):
        if compared.rise_s < leniency * LEAST_RISE * compared.baseline.mean_s:
            # A few requests of very different sizes may be quick by chance, and must not excuse a delay for good.
            if is_large and compared.rise_s + SURE_ERRORS * compared.error_s > share * compared.baseline.mean_s:
                return TOO_EARLY
            delay.harmless.append((delay.seen, share))
            return False
        may_be_a_giant = compared.baseline.log_spread > WIDE_SPREAD and not is_sure
        if may_be_a_giant or compared.rise_s < leniency * LEAST_ERRORS * compared.error_s:
            return is_large and TOO_EARLY
    new_share = share - delay.usual_share()
    if _asks_more(compared):  # every small delay grows then, and so does the queue behind it
        return new_share >= leniency * LARGE_SHARE and not CASES[stall.case].is_always_some
    is_plausible = _modelled_s(compared, new_share) >= leniency * EXPLAINS * compared.rise_s
    return new_share >= leniency * (window.min_loss_share if is_plausible else LARGE_SHARE)


def _typical_has_risen(baseline: Baseline, now: Totals, leniency: float) -> bool:
    """Tests the logarithms of the requests' times, which a few very long requests do not drown."""
    usual = baseline.log_latency
    return now.log_mean - usual.mean >= leniency * max(math.log1p(LEAST_RISE), LEAST_ERRORS * usual.error(now.count))


def _is_silent(window: Window, job: str, compared: Comparison | None) -> bool:
    """Tells whether a server has sent nothing for far longer than its requests take. No small delay explains that."""
    usual_s = compared.baseline.p99_s if compared and compared.baseline else 0.0
    return servers_of(window)[job].silent_s > max(UNMEASURED_S, 2 * usual_s)


def _asks_more(compared: Comparison) -> bool:
    """Tells whether the clients send more requests, or longer ones, than at the baseline."""
    return compared.load == "more" or bool(compared.baseline and growths_of(compared.baseline, compared.now))


def _is_plain_without_baseline(
    window: Window, stall: Stall, delay: _Delay, compared: Comparison | None
) -> bool | CannotTell:
    """Tells whether a large delay is a stall although no rise can be measured. A GPU's queue may hide it."""
    last = stall.loss.threads[-1]
    idle_share = read_idle_share(window, last.job, last.clock)
    if idle_share is not None and idle_share < LARGE_SHARE:
        return False
    if compared and compared.now.count and stall.loss.share * compared.now.mean_s < UNMEASURED_ADDED_S:
        return False
    if delay.seen - delay.since < UNMEASURED_S:
        return TOO_EARLY
    delay.is_unmeasured = True
    return True


def _modelled_s(compared: Comparison, share: float) -> float:
    """Returns what the mean request would save without a delay of this share, in a queue with one server (M/M/1).

    The queue cannot grow if a fixed set of clients waits for its replies.
    """
    busy, share = min(MOST_BUSY, compared.now.busy_share), min(1.0, max(0.0, share))
    if clients_of(compared.now):
        return compared.now.mean_s * share
    return compared.now.mean_s * (1 - (1 - share) * (1 - busy) / (1 - busy + busy * share))


def join_requests(window: Window, outcomes: Mapping[str, Outcome]) -> dict[str, Outcome]:
    """Returns the outcomes with the latency on each stall of a server, and without a rise that those explain."""
    joined = dict(outcomes)
    for job, stalls in _stalls_by_server(window, outcomes).items():
        trouble, now, causes = _trouble(window, job), stalls[0].loss.intervals[-1].end, _causes_among(stalls)
        explained = _fit_causes(window, job, causes, joined) if causes else 0.0
        if 2 * explained >= 1:
            trouble.explained_at, trouble.case = now, max(causes, key=lambda one: one.loss.share).case
        for slowdown in (one for one in stalls if one.finding.is_slowdown):
            # The queue that a cause has built up outlasts it, and so does the stretch over which a rise is judged.
            is_explained = now - trouble.explained_at < SAME_TROUBLE_S
            # A delay shows only in the ticks with requests, so one that may explain the rise gets time to return.
            is_early = now - trouble.undecided_at < UNMEASURED_S and not window.is_open(slowdown.case, job)
            rest = None if is_explained or is_early else _rest_of(window, job, slowdown, 1 - explained)
            others = with_finding(joined[slowdown.case], slowdown.finding, rest)
            joined[slowdown.case] = others or (symptom_of(trouble.case) if is_explained else TOO_EARLY)
    return joined


def _rest_of(window: Window, job: str, slowdown: Stall, part: float) -> Finding:
    """Returns a rise in latency with only this part of its cost."""
    finding, change = slowdown.finding, slowdown.finding.requests
    if change and change.added_s:
        change = structs.replace(change, added_s=float(f"{part * change.added_s:.3g}"))
    compared = _comparison(window, job, _start_of(window, slowdown.loss))
    load = finding.load or (compared.load if compared and change and change.cause != "load" else None)
    return replace(finding, loss=slowdown.loss.scaled(part), requests=change, load=load)


def _fit_causes(window: Window, job: str, causes: Sequence[Stall], outcomes: dict[str, Outcome]) -> float:
    """Shares the rise among the causes, in `outcomes`. Returns the part of it that they explain."""
    delays = [_delay(window, job, one.case) for one in causes]
    largest = max(causes, key=lambda one: one.loss.share)
    since = _delay(window, job, largest.case).grown_at(largest.loss, window.ticks_s(1))
    if (compared := _comparison(window, job, since)) is None:
        return 1.0
    share = sum(one.loss.share for one in causes)
    added_s, change, explained, factor = _modelled_s(compared, share), compared.change, 1.0, 1.0
    if compared.rise_s and compared.rise_s > 0 and not all(one.is_unmeasured for one in delays):
        is_all = not _asks_more(compared) and added_s >= EXPLAINS * compared.rise_s
        added_s = compared.rise_s if is_all else min(added_s, compared.rise_s)
        explained = added_s / compared.rise_s
        factor = min(1.0, max(window.min_loss_share, added_s / compared.now.mean_s) / share)
    elif compared.now.count:
        if compared.now.busy_share > MOST_BUSY:  # it may be full or only batch, and no rise tells which
            added_s = compared.now.mean_s * min(1.0, share)
        change = structs.replace(change, before_p50_s=None, before_p99_s=None, before_per_s=None)
    for stall in causes:
        own_s = float(f"{added_s * stall.loss.share / share:.3g}") if compared.now.count else None
        own = structs.replace(change, added_s=own_s, cause="host", replicas_help=CASES[stall.case].replicas_help)
        finding = replace(stall.finding, loss=stall.loss.scaled(factor), requests=own, load=compared.load)
        outcomes[stall.case] = with_finding(outcomes[stall.case], stall.finding, _with_evidence(finding, compared))
    return explained


def _with_evidence(finding: Finding, compared: Comparison) -> Finding:
    has_before = compared.baseline and finding.requests and finding.requests.before_p50_s
    before_s = compared.baseline.mean_s if compared.baseline and has_before else 0.0
    times = (("the mean request takes", compared.now.mean_s), ("it took, at the baseline", before_s))
    facts = (fact(name, 1000 * seconds, "ms", SOURCE) for name, seconds in times if seconds)
    return replace(finding, evidence=(*finding.evidence, *facts))
