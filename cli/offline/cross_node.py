"""Runs the steps of `analyze` that look at all nodes and ranks together.

A case sees one node at a time. A fault that shows only between nodes, such as the one rank that never joined a
collective, needs a step: a pure function, which belongs in `analyzers/cluster/`, and its line in `STEPS`.
"""

from collections.abc import Callable, Iterable, Sequence

from stallwatch.cli.offline.file_nodes import Node
from stallwatch.config import Config
from stallwatch.schema.verdicts import Verdict

Step = Callable[[Sequence[tuple[str, Sequence[object]]], Config], Iterable[Verdict]]
"""Takes each node's name and records, of which it picks its own by their type, and gives verdicts for the answer."""

STEPS: tuple[Step, ...] = ()


def _records(node: Node) -> list[object]:
    """Returns the samples of the node's trees, and the samples and records of each of its files, with none merged."""
    records: list[object] = [sample for frame in node.frames for sample in frame.samples]
    readings = [reading for part in node.parts for _, reading in part.readings]
    for reading in readings:
        for samples in (reading.samples_among(readings), *reading.repeats):
            records += samples
        records += reading.records
    return records


def judge_across(nodes: Sequence[Node], config: Config) -> list[Verdict]:
    """Returns the verdicts of all steps. A recording is no `Node`, so the steps do not see it."""
    return [verdict for step in STEPS for verdict in step([(node.name, _records(node)) for node in nodes], config)]
