"""Gathers the runs that `accept` judges."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from msgspec.structs import replace

from stallwatch.cli.connect import open_daemon
from stallwatch.cli.hangup import scratch_folder
from stallwatch.cli.options import Scope
from stallwatch.cli.progress_bar import reading, watching
from stallwatch.config import Config
from stallwatch.errors import StallwatchError, reason
from stallwatch.schema.verdicts import Answer, worst_first
from stallwatch.util.times import Range

if TYPE_CHECKING:
    from stallwatch.cli.offline.results import Runs
    from stallwatch.probes.files.results.training import TrainingLog

LOOK_S = 2.0


@dataclass(frozen=True)
class RunSource:
    """Where the results come from, and what tells of their node."""

    paths: Sequence[str]
    command: Sequence[str]
    repeats: int
    here: bool
    node: str | None
    scope: Scope

    def runs(self, config: Config, log: "type[TrainingLog]") -> "Runs":
        from stallwatch.cli.offline.results import Runs, read_runs
        from stallwatch.cli.trials import run_trials

        if self.command:
            with scratch_folder() as folder:
                paths, seen = run_trials(self.command, self.repeats, self.scope, folder)
                runs = read_runs(paths, config, log, f"the output of {self.command[0]}")
        else:
            with reading(*self.paths):
                runs = read_runs(self.paths, config, log)
            if not (known := self._node()):
                return runs
            seen = known
        return Runs(runs.measures, _with_logs(seen, runs.seen))

    def _node(self) -> Answer | None:
        from stallwatch.cli.nodes.files import read_node

        if self.here:
            with open_daemon(self.scope, look_s=LOOK_S) as daemon:
                seconds = 0.0 if daemon.socket else LOOK_S
                with watching(seconds):
                    return _without_jobs(daemon.client.check(seconds))
        try:
            return _of_one_job(read_node(self.node, Range())[0]) if self.node else None
        except (OSError, ValueError) as error:
            raise StallwatchError(f"{self.node}: {reason(error)}") from None


def _without_jobs(answer: Answer) -> Answer:
    """What stalls other jobs did not slow this run."""
    notes = (replace(one, kind="note", lost=None) if one.job and not one.drain else one for one in answer.verdicts)
    return replace(answer, verdicts=tuple(notes))


def _of_one_job(answer: Answer) -> Answer:
    """Where it has several, nothing tells which was the run."""
    jobs = {job.id for job in answer.signals.jobs or ()} | {one.job for one in answer.verdicts if one.job}
    return answer if len(jobs) < 2 else _without_jobs(answer)


def _with_logs(node: Answer, logs: Answer) -> Answer:
    """NCCL's own lines may show what the node's probes do not."""
    known = {verdict.case for verdict in node.verdicts}
    more = [verdict for verdict in logs.verdicts if verdict.case not in known]
    raised = {verdict.case for verdict in more}
    return replace(
        node,
        verdicts=worst_first((*node.verdicts, *more)),
        ruled_out=tuple(case for case in node.ruled_out if case not in raised),
        not_applicable=tuple(case for case in node.not_applicable if case not in raised),
        unchecked=tuple(one for one in node.unchecked if one.case not in raised),
        configuration=logs.configuration | node.configuration,
    )
