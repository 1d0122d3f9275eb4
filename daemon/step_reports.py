"""Takes the steps that one client reports, for the jobs that it may report for."""

import time
from collections.abc import Sequence

from stallwatch import wire
from stallwatch.errors import StallwatchError
from stallwatch.probes.probe import Context
from stallwatch.probes.processes.table import read_stat
from stallwatch.probes.processes.targets import Target
from stallwatch.probes.steps.reported import Inbox, Inboxes
from stallwatch.probes.steps.step import Step
from stallwatch.text import printable


class StepReports:
    """Keeps an inbox for each job that a client reports for, until its connection ends."""

    def __init__(self, context: Context) -> None:
        self._host, self._all = context.host, context.shared(Inboxes)
        self._own: dict[str, Inbox] = {}

    def add(self, request: wire.ReportSteps, named: Sequence[Target]) -> Inbox:
        """Takes a report. `named` are the jobs that this client has named, which proved that they are its user's."""
        target = next((one for one in named if one.id == request.job and one.pid), None)
        if target is None:
            raise StallwatchError(f"name {printable(request.job[:80])} by its PID on this connection first")
        if (stat := read_stat(self._host, target.pid or 0)) and stat.started != target.started:
            self._close(target.id)
            raise StallwatchError(f"{target.id} has ended, and another process has its PID")
        if target.id not in self._own:
            if target.id in self._all.by_job:
                raise StallwatchError(f"another client reports the steps of {target.id}")
            self._own[target.id] = Inbox(target)
            self._all.by_job = {**self._all.by_job, target.id: self._own[target.id]}
        inbox, now = self._own[target.id], time.monotonic()
        if request.runs:
            inbox.put(request.series, (Step(now - run.ago_s, run.span_s, count=run.steps) for run in request.runs))
        return inbox

    def close(self) -> None:
        for job in list(self._own):
            self._close(job)

    def _close(self, job: str) -> None:
        if self._own.pop(job, None):
            self._all.by_job = {name: inbox for name, inbox in self._all.by_job.items() if name != job}
