"""Gathers the benchmark results that `accept` judges, and the state of the node that they came from."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from msgspec.structs import replace

from stallwatch.cli.hangup import scratch_folder
from stallwatch.cli.look import look_at_node
from stallwatch.cli.options import Scope
from stallwatch.cli.progress_bar import reading
from stallwatch.config import Config
from stallwatch.schema.verdicts import Answer, worst_first

if TYPE_CHECKING:
    from stallwatch.cli.offline.results import Runs
    from stallwatch.probes.files.results.training import TrainingLog

WATCH_S = 2.0


@dataclass(frozen=True)
class ResultSource:
    """Says where the results come from (files or a command), and where the answer on their node comes from."""

    paths: Sequence[str]
    command: Sequence[str]
    repeats: int
    here: bool
    node: str | None
    scope: Scope

    def read(self, config: Config, log: "type[TrainingLog]") -> "Runs":
        """Runs the command or reads the files, and returns the measures with the answer on the node."""
        from stallwatch.cli.benchmark import run_benchmark
        from stallwatch.cli.offline.results import Runs, read_runs

        if self.command:
            with scratch_folder() as folder:
                paths, seen = run_benchmark(self.command, self.repeats, self.scope, folder)
                runs = read_runs(paths, config, log, f"the output of {self.command[0]}")
        else:
            with reading(*self.paths):
                runs = read_runs(self.paths, config, log)
            if not (known := self._node_answer()):
                return runs
            seen = known
        return Runs(runs.measures, _merge_log_verdicts(seen, runs.seen))

    def _node_answer(self) -> Answer | None:
        """Returns the answer that `--here` or `--node` asks for, or None if neither was given."""
        from stallwatch.cli.nodes.files import read_named_node

        if self.here:
            with look_at_node(self.scope, None, WATCH_S) as (client, seconds):
                return _job_verdicts_as_notes(client.check(seconds))
        return _demote_ambiguous_jobs(read_named_node(self.node)) if self.node else None


def _job_verdicts_as_notes(answer: Answer) -> Answer:
    """Turns verdicts on jobs into notes, unless they warrant a drain: other jobs' stalls did not slow this run."""
    notes = (replace(one, kind="note", lost=None) if one.job and not one.drain else one for one in answer.verdicts)
    return replace(answer, verdicts=tuple(notes))


def _demote_ambiguous_jobs(answer: Answer) -> Answer:
    """Turns verdicts on jobs into notes if there are several jobs, since nothing tells which was the benchmark."""
    jobs = {job.id for job in answer.signals.jobs or ()} | {one.job for one in answer.verdicts if one.job}
    return answer if len(jobs) < 2 else _job_verdicts_as_notes(answer)


def _merge_log_verdicts(node: Answer, logs: Answer) -> Answer:
    """Adds the verdicts found in the benchmark's output, since NCCL's lines may show what the node's probes do not."""
    known = {verdict.case for verdict in node.verdicts}
    added = [verdict for verdict in logs.verdicts if verdict.case not in known]
    raised = {verdict.case for verdict in added}
    return replace(
        node,
        verdicts=worst_first((*node.verdicts, *added)),
        ruled_out=tuple(case for case in node.ruled_out if case not in raised),
        not_applicable=tuple(case for case in node.not_applicable if case not in raised),
        unchecked=tuple(one for one in node.unchecked if one.case not in raised),
        configuration=logs.configuration | node.configuration,
    )
