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
from stallwatch.schema.verdicts import Answer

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
        from stallwatch.cli.offline.results import read_runs

        if self.command:
            return self._run_command(config, log)
        with reading(*self.paths):
            runs = read_runs(self.paths, config, log)
        return runs.on_node(known) if (known := self._node_answer()) else runs

    def _run_command(self, config: Config, log: "type[TrainingLog]") -> "Runs":
        """Takes the figures that the command prints, or if it prints none, the steps that it is seen to make."""
        from stallwatch.analyzers.cluster.gate import merged_answers
        from stallwatch.cli.benchmark import run_benchmark
        from stallwatch.cli.offline.recorded_steps import step_run
        from stallwatch.cli.offline.results import NoResult, Runs, read_runs

        with scratch_folder() as folder:
            paths, answers = run_benchmark(self.command, self.repeats, self.scope, folder)
            try:
                with reading(*paths):
                    runs = read_runs(paths, config, log, f"the output of {self.command[0]}")
            except NoResult:
                if log.own or not any(job.steps for answer in answers for job in answer.signals.jobs or ()):
                    raise
                measures = tuple(step_run(self.command[0], answer)[0] for answer in answers)
                return Runs(measures, merged_answers(answers), is_watched=True)
        return runs.on_node(merged_answers(answers))

    def _node_answer(self) -> Answer | None:
        """Returns the answer that `--here` or `--node` asks for, or None if neither was given."""
        from stallwatch.cli.nodes.files import read_named_node

        if self.here:
            with look_at_node(self.scope, None, WATCH_S) as (client, seconds):
                return _job_verdicts_as_notes(client.check(seconds))
        if not self.node:
            return None
        with reading(self.node):
            return _demote_ambiguous_jobs(read_named_node(self.node))


def _job_verdicts_as_notes(answer: Answer) -> Answer:
    """Turns verdicts on jobs into notes, unless they warrant a drain: other jobs' stalls did not slow this run."""
    notes = (replace(one, kind="note", lost=None) if one.job and not one.drain else one for one in answer.verdicts)
    return replace(answer, verdicts=tuple(notes))


def _demote_ambiguous_jobs(answer: Answer) -> Answer:
    """Turns verdicts on jobs into notes if there are several jobs, since nothing tells which was the benchmark."""
    jobs = {job.id for job in answer.signals.jobs or ()} | {one.job for one in answer.verdicts if one.job}
    return answer if len(jobs) < 2 else _job_verdicts_as_notes(answer)
