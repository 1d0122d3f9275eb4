"""Sums a job's steps over a period, for the public signals."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean

from msgspec.structs import asdict, replace

from stallwatch.analyzers.queries.step_lines import UNKNOWN, LineTimes, shows_forward
from stallwatch.analyzers.queries.steps import steps_in
from stallwatch.analyzers.window import Window
from stallwatch.samples import Job, Jobs, Phases, RankSteps, StepRun, Steps
from stallwatch.schema.steps import HotLine, PhaseShares, StepSignal
from stallwatch.util import step_times

MAX_LINES_PER_PHASE, LEAST_LINE_SHARE = 3, 0.01
MAX_RANKS = 128
# With less time in stacks than this, they cannot tell a forward pass from the rest of a loop that has no DataLoader.
LEAST_SAMPLED_S = 0.5
# A rank that ends within this time of its last step was exiting. One that takes longer hung.
EXIT_S = 15.0
_TRAINING = "training"
"""The time of steps whose phases were not timed. It is split as that of the others."""


def _heaviest(lines: Iterable[HotLine]) -> tuple[HotLine, ...]:
    ranked = sorted((line for line in lines if line.share >= LEAST_LINE_SHARE), key=lambda line: -line.share)
    by_phase = ([line for line in ranked if line.phase == phase] for phase in PhaseShares.__struct_fields__)
    return tuple(line for of_phase in by_phase for line in of_phase[:MAX_LINES_PER_PHASE])


def _shares(seconds: Mapping[str, float]) -> PhaseShares | None:
    """Returns each phase's share, rounded so that they still add up to 1."""
    if not (whole_s := sum(seconds.values())):
        return None
    shares = {phase: round(seconds.get(phase, 0.0) / whole_s, 3) for phase in PhaseShares.__struct_fields__}
    largest = max(shares, key=lambda phase: shares[phase])
    shares[largest] = round(shares[largest] + 1 - sum(shares.values()), 3)
    return PhaseShares(**shares)


def _quantile_s(times: Mapping[int, int], share: float) -> float | None:
    seconds = step_times.quantile_s(times, share)
    return seconds and float(f"{seconds:.4g}")


class _RankSum:
    """Sums one rank's steps. Each second from its first step on goes to one phase."""

    def __init__(self, rank: RankSteps, start: float) -> None:
        self.latest, self.count = rank, 0
        self.times: Counter[int] = Counter()
        self.seconds: defaultdict[str, float] = defaultdict(float)
        self.last: StepRun | None = None
        self._start, self._tail_s = start, 0.0
        self._counted_until: float | None = None

    def add(self, rank: RankSteps, clock: float) -> None:
        self.latest, self.last = rank, rank.runs[-1] if rank.runs else rank.last
        if self.last is None or not self.last.count:
            return
        step_s = rank.recent.mean_s if rank.recent else self.last.training_s / self.last.count
        is_reported = rank.counted_by == "output"  # then steps may be under way that the next line will show
        if self._counted_until is None:  # the step that is under way at the start counts in full
            first = rank.runs[0] if rank.runs else None
            began = first.end - first.span_s if first else self.last.end
            was_paused = first.checkpoint_s or first.evaluation_s if first else rank.pause
            self._counted_until = (
                began if is_reported else max(began, self._start - (step_s if was_paused else 2 * step_s))
            )
        self.times.update(rank.times)
        for run in rank.runs:
            self._counted_until -= self._take_back(self._tail_s if run.phases else run.span_s - run.training_s)
            self._add_run(run, max(0.0, self._counted_until - (run.end - run.span_s)))
            self._counted_until, self._tail_s = run.end, 0.0
        overdue_s = clock - self._counted_until - (step_s if rank.pause else 2 * step_s)
        if is_reported and rank.idle_s <= 2 * step_s:
            return
        if not rank.runs and overdue_s > 0:
            self.seconds[rank.pause or "other"] += overdue_s
            self._counted_until += overdue_s
            self._tail_s += 0.0 if rank.pause else overdue_s

    def end(self) -> None:
        """Takes back the time since its last step, if that was only its exit."""
        if self._counted_until is not None and self.latest.idle_s <= EXIT_S:
            self._counted_until -= self._take_back(self._tail_s)

    def _take_back(self, most_s: float) -> float:
        """Takes out of `other` what an overdue step put there, once it is known what that was. Returns how much."""
        taken_s = min(most_s, self._tail_s)
        self.seconds["other"] = max(0.0, round(self.seconds["other"] - taken_s, 9))
        self._tail_s -= taken_s
        return taken_s

    def _add_run(self, run: StepRun, counted_s: float) -> None:
        """Adds a run, less the time at its start that is already counted, or lies before the period."""
        paused_s = run.checkpoint_s + run.evaluation_s
        pause_kept = max(0.0, 1 - counted_s / paused_s) if paused_s else 0.0
        kept = max(0.0, 1 - max(0.0, counted_s - paused_s) / run.training_s) if run.training_s > 0 else 0.0
        self.count += run.count
        self.seconds["checkpoint"] += pause_kept * run.checkpoint_s
        self.seconds["evaluation"] += pause_kept * run.evaluation_s
        for phase, seconds in asdict(run.phases).items() if run.phases else ((_TRAINING, run.training_s),):
            self.seconds[phase] += kept * seconds

    @property
    def span_s(self) -> float:
        return sum(self.seconds.values())

    def by_phase(self) -> dict[str, float]:
        """Returns the seconds of each phase. With no time in the period, they are those of the latest steps."""
        if not self.span_s and (run := self.last):
            pauses = {"checkpoint": run.checkpoint_s, "evaluation": run.evaluation_s}
            return asdict(run.phases) | pauses if run.phases else {}
        seconds = dict(self.seconds)
        if untimed_s := seconds.pop(_TRAINING, 0.0):
            timed = {phase: seconds.get(phase, 0.0) for phase in Phases.__struct_fields__}
            if not timed["backward"]:
                timed = asdict(recent.phases) if (recent := self.latest.recent) and recent.phases else {}
            if not sum(timed.values()):
                return {}
            for phase, timed_s in timed.items():
                seconds[phase] = seconds.get(phase, 0.0) + untimed_s * timed_s / sum(timed.values())
        return seconds

    def needed_s(self, idle_share: float) -> float | None:
        """Returns the time that its steps needed at the baseline pace, with no wait for input.

        A wait for input counts only as far as the job's GPUs were idle, since their queue may hide it.
        """
        if not (baseline := self.latest.baseline) or not self.span_s:
            return None
        input_s = min(baseline.pace.phases.input, idle_share * baseline.pace.mean_s) if baseline.pace.phases else 0.0
        return min(self.span_s, self.count * (baseline.pace.mean_s - input_s))


class StepTotals:
    """Sums the steps of one job and of each of its ranks, and the time of the job's own lines."""

    def __init__(self) -> None:
        self._ranks: dict[int, _RankSum] = {}
        self._lines = LineTimes()
        self._shows_forward = False
        """Its stacks tell its forward passes. On a GPU those are so short that seconds go by with no sample of one."""
        self._most_ranks, self._wall_s, self._idle_s = 1, 0.0, 0.0
        self.unknown: str | None = None
        """Why the steps, or their phases, are not known."""

    def add(self, window: Window, sample: Jobs, job: Job, idle_share: float) -> None:
        """Adds one tick, in `idle_share` of which the job's GPUs had nothing to do."""
        of_tick = window.at(Steps, sample.clock)
        if of_tick is None or (steps := steps_in(of_tick, job)) is None:
            missing = window.missing(Steps)
            self.unknown = missing.reason if missing and job.has_framework else self.unknown
            return
        stepping = [rank for rank in steps.ranks if rank.counted_by]
        if steps.ranks or steps.reason:
            self.unknown = steps.reason or (None if stepping or self._ranks else "it has made no training step")
        for rank in stepping:
            if rank.pid not in self._ranks and len(self._ranks) < MAX_RANKS:
                self._ranks[rank.pid] = _RankSum(rank, of_tick.clock - (of_tick.span_s or 0.0))
            if total := self._ranks.get(rank.pid):
                total.add(rank, of_tick.clock)
        if pids := {rank.pid for rank in stepping}:
            self._lines.add(window, sample, tids := {rank.tid for rank in job.ranks if rank.pid in pids})
            if job.gpus and not (self._shows_forward or all(rank.has_loader for rank in stepping)):
                self._shows_forward = window.per_tick(("forward", job.id), lambda: shows_forward(window, tids))
            self._most_ranks = max(self._most_ranks, len(pids))
            self._wall_s += sample.span_s or 0.0
            self._idle_s += idle_share * (sample.span_s or 0.0)

    def end(self) -> None:
        """Notes that the job has ended."""
        for rank in self._ranks.values():
            rank.end()

    def of_rank(self, pid: int) -> StepSignal | None:
        return self._signal([self._ranks[pid]], 1) if pid in self._ranks else None

    def of_job(self) -> StepSignal | None:
        """Returns the mean over the job's ranks."""
        signal = self._signal(list(self._ranks.values()), self._most_ranks)
        return signal and replace(signal, lines=self._hot_lines(signal.phases))

    def goodput(self) -> float | None:
        idle_share = self._idle_s / self._wall_s if self._wall_s else 1.0
        known = [(one, needed_s) for one in self._ranks.values() if (needed_s := one.needed_s(idle_share)) is not None]
        if not known:
            return None
        # In lockstep, one rank's wait for input is a part of the others' steps too.
        shares = [needed_s / one.span_s for one, needed_s in known]
        is_restarted = len(known) > self._most_ranks
        whole = sum(needed_s for _, needed_s in known) / sum(one.span_s for one, _ in known)
        return round(whole if is_restarted else min(shares), 3)

    def _signal(self, ranks: Sequence[_RankSum], at_once: int) -> StepSignal | None:
        if not (ranks := [rank for rank in ranks if rank.last]):
            return None
        times = sum((rank.times for rank in ranks), Counter[int]())
        lasts = [rank.last for rank in ranks if rank.last and rank.last.count]
        known = times or Counter(step_times.bucket_of(run.training_s / run.count) for run in lasts)
        count, span_s = sum(rank.count for rank in ranks), sum(rank.span_s for rank in ranks)
        seconds: defaultdict[str, float] = defaultdict(float)
        for rank in ranks:
            for phase, phase_s in self._with_forward_split(rank).items():
                seconds[phase] += phase_s
        baselines = [rank.latest.baseline.pace.median_s for rank in ranks if rank.latest.baseline]
        last_rate = sum(run.count for run in lasts) / (sum(run.span_s for run in lasts) or 1.0)
        return StepSignal(
            count=round(count / at_once),
            per_s=float(f"{count / span_s if span_s else last_rate:.4g}"),
            median_s=_quantile_s(known, 0.5),
            p99_s=_quantile_s(known, 0.99),
            baseline_s=float(f"{fmean(baselines):.4g}") if baselines else None,
            phases=_shares(seconds),
            counted_by=ranks[-1].latest.counted_by or "",
            span_s=round(span_s / at_once, 3),
            idle_s=min(rank.latest.idle_s for rank in ranks[-at_once:]),
            times=dict(sorted(times.items())),
        )

    def _with_forward_split(self, rank: _RankSum) -> dict[str, float]:
        """Returns a rank's phases. With no DataLoader, no mark ends `other`, so the stacks have to part it."""
        seconds = rank.by_phase()
        if rank.latest.has_loader or not seconds:
            return seconds
        sampled = [(line.phase, spent_s) for line, spent_s in self._lines.seconds.items() if not line.pause]
        forward_s, rest_s = (sum(s for phase, s in sampled if phase == wanted) for wanted in ("forward", UNKNOWN))
        if not (forward_s or self._shows_forward) or forward_s + rest_s < LEAST_SAMPLED_S:
            return seconds
        both_s = seconds.get("forward", 0.0) + seconds.get("other", 0.0)
        own_s = min(seconds.get("forward", 0.0), both_s * forward_s / (forward_s + rest_s))
        return seconds | {"forward": own_s, "other": both_s - own_s}

    def _hot_lines(self, phases: PhaseShares | None) -> tuple[HotLine, ...]:
        """Returns the heaviest lines. One whose phase its stack does not tell goes where more time is left over."""
        if not (self._lines.wall_s and phases):
            return ()
        left, shares = asdict(phases), defaultdict[tuple[str, str], float](float)
        ranked = sorted(self._lines.seconds.items(), key=lambda row: (row[0].phase == UNKNOWN, -row[1]))
        for line, seconds in ranked:
            phase = line.pause if line.pause and getattr(phases, line.pause) else line.phase
            if phase == UNKNOWN:
                phase = max(("other", "forward", "checkpoint"), key=lambda name: left[name])
            left[phase] -= seconds / self._lines.wall_s
            shares[phase, line.function] += seconds / self._lines.wall_s
        # Phases are timed and lines only sampled, so a phase's lines are scaled down to fit into it.
        scales = {phase: whole / (whole - left[phase]) for phase, whole in asdict(phases).items() if left[phase] < 0}
        return _heaviest(
            HotLine(phase, function, round(share * scales.get(phase, 1.0), 3))
            for (phase, function), share in shares.items()
            if function
        )


def merge_steps(parts: Sequence[StepSignal | None]) -> StepSignal | None:
    """Returns the steps of consecutive periods, oldest first, as those of one."""
    known = [part for part in parts if part]
    span_s, count = sum(part.span_s for part in known), sum(part.count for part in known)
    if not span_s:
        return known[-1] if known else None
    times = sum((Counter(part.times) for part in known), Counter[int]())
    seconds, lines = defaultdict[str, float](float), defaultdict[tuple[str, str], float](float)
    for part in known:
        for phase, share in asdict(part.phases).items() if part.phases else ():
            seconds[phase] += share * part.span_s
        for line in part.lines:
            lines[line.phase, line.function] += line.share * part.span_s / span_s
    return replace(
        known[-1],
        count=count,
        per_s=float(f"{count / span_s:.4g}"),
        median_s=_quantile_s(times, 0.5) or known[-1].median_s,
        p99_s=_quantile_s(times, 0.99) or known[-1].p99_s,
        baseline_s=next(filter(None, (part.baseline_s for part in reversed(known))), None),
        phases=_shares(seconds),
        span_s=round(span_s, 3),
        lines=_heaviest(HotLine(*key, round(share, 3)) for key, share in lines.items()),
        times=dict(sorted(times.items())),
    )
