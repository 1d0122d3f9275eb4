"""Runs every case on each tick's samples. The daemon, `check --root` and a replay all go through here."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial

from stallwatch.analyzers.case import CannotTell, Finding, Outcome, Unjudgeable, lacks
from stallwatch.analyzers.engine.apportion import apportion_loss
from stallwatch.analyzers.engine.bounds import mark_upper_bounds
from stallwatch.analyzers.engine.charges import Charges
from stallwatch.analyzers.engine.failures import Failures, check_outcome
from stallwatch.analyzers.engine.progress import join_progress
from stallwatch.analyzers.engine.repeats import overlaps_among
from stallwatch.analyzers.engine.requests import drop_harmless, join_requests
from stallwatch.analyzers.engine.symptoms import suppress_symptoms, trace_causes
from stallwatch.analyzers.engine.tracker import Entry, Tracker
from stallwatch.analyzers.findings.job_errors import findings_of_job
from stallwatch.analyzers.findings.matches import matched_findings, with_matches
from stallwatch.analyzers.loss import watch_losses
from stallwatch.analyzers.queries.jobs import current_jobs
from stallwatch.analyzers.registry import CASES, read_limits
from stallwatch.analyzers.serving.servers import baseline_of, servers_of
from stallwatch.analyzers.window import TooFewSamples, Window
from stallwatch.config import Config
from stallwatch.samples import Frame
from stallwatch.schema.history import UsualRequests
from stallwatch.schema.verdicts import Silence, Verdict


class Engine:
    """Turns samples into verdicts: it fills the window, runs the cases, and passes their findings to the tracker."""

    def __init__(self, config: Config, host: str, earlier: Iterable[Entry] = (), *, snapshots: bool = False) -> None:
        self.host = host
        self.window = Window(config, snapshots=snapshots)
        self.charges = Charges()
        self.tracker = Tracker(config.tracker, host, earlier, config.price, self.charges)
        self.price = config.price
        self.outcomes: dict[str, Outcome] = dict.fromkeys(CASES, CannotTell("nothing has been sampled yet", idle=True))
        self.time = 0.0
        self.losses: set[tuple[str, str]] = set()
        """The case and the job of each loss that was measured in the latest tick, even one that is no stall yet."""
        self._limits = read_limits(config)
        self._matched: dict[str, list[Finding]] | None = None
        """By case, the findings of its signatures in this tick."""
        self.failures = Failures()

    def step(self, frame: Frame, silences: Sequence[Silence] = ()) -> list[Verdict]:
        """Returns the verdicts that opened, changed or closed. It never raises: a case that fails is unchecked."""
        self.time, self._matched = frame.time, None
        self.charges.begin_step(frame.clock)
        try:
            self.window.add(frame, [(one.case, one.job, one.subject) for one in self.open_verdicts() if one.lost])
            self._judge_all()
            for combine in self._weighings():
                with self.failures.guard("weighing the causes against each other"):  # else each stands by itself
                    self.outcomes = combine(self.outcomes)
            overlaps = overlaps_among(current_jobs(self.window))
            return self.tracker.update(frame, self.outcomes, silences, overlaps, self._mark_failed)
        except Exception as error:
            self.outcomes = dict.fromkeys(CASES, self._failed("judging a tick", error))
            return []

    @property
    def losing_jobs(self) -> set[str]:
        return {job for _, job in self.losses}

    def verdicts(self) -> Sequence[Verdict]:
        """Returns the open verdicts, and the closed ones that may yet reopen."""
        return [entry.verdict for entry in self.tracker.entries()]

    def open_verdicts(self) -> list[Verdict]:
        return [verdict for verdict in self.verdicts() if verdict.state == "open"]

    def baselines(self) -> dict[str, UsualRequests]:
        """Returns the baseline of each server that has one, by job."""
        found = {}
        with self.failures.guard("learning the servers' baselines"):
            for job in servers_of(self.window):
                if usual := baseline_of(self.window, job):
                    figures = usual.p50_s, usual.p99_s, usual.per_s.mean
                    found[job] = UsualRequests(*(float(f"{value:.4g}") for value in figures))
        return found

    def needs_more_samples(self) -> bool:
        """Tells whether more samples of the kernel could settle a case."""
        return any(isinstance(outcome, CannotTell) and outcome.look_closer for outcome in self.outcomes.values())

    def _weighings(self) -> list[Callable[[dict[str, Outcome]], dict[str, Outcome]]]:
        """Returns the steps that weigh findings against each other. With no finding, only those that learn are left."""
        window = self.window
        learning = [partial(join_progress, window), partial(join_requests, window)]
        if not any(isinstance(outcome, list) and outcome for outcome in self.outcomes.values()):
            return [*learning, trace_causes]
        return [
            partial(drop_harmless, window, self._judge),
            suppress_symptoms,
            partial(apportion_loss, window),
            *learning,
            partial(mark_upper_bounds, window),
            trace_causes,
        ]

    def _judge_all(self) -> None:
        outcomes, self.losses = {}, set()
        with watch_losses() as losing:
            for name in CASES:
                outcomes[name] = self._judge(name)
                while losing:
                    self.losses.add((name, losing.pop()))
        self.outcomes = outcomes

    def _judge(self, name: str) -> Outcome:
        if not self._limits[name].enabled:
            return CannotTell("turned off in the config", f"set cases.{name}.enabled = true")
        try:
            if self._matched is None:
                self._matched = findings_of_job(self.window) | matched_findings(self.window)
            outcome = self._judge_samples(name)
            if name in self._matched:
                outcome = with_matches(outcome, self._matched[name])
            check_outcome(outcome)
        except Exception as error:
            return self._failed(f"the case {name}", error)
        return outcome

    def _judge_samples(self, name: str) -> Outcome:
        try:
            return CASES[name].judge(self.window, self._limits[name])
        except TooFewSamples as early:
            return lacks(self.window, early.kind)
        except Unjudgeable as early:
            return early.outcome

    def _mark_failed(self, case: str, error: Exception) -> None:
        self.outcomes = trace_causes(self.outcomes | {case: self._failed(f"the case {case}", error)})

    def _failed(self, part: str, error: Exception) -> CannotTell:
        """Logs a bug of ours, and returns an outcome that holds verdicts open: the fault may still be there."""
        self.failures.note(part, error)
        reason = f"stallwatch failed on it ({type(error).__name__}: {error})"
        return CannotTell(reason, "please report this", probe_down=True)
