"""The declaration of a scenario."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from lab.machine import Machine

HERE = None
"""This machine, with no guest."""


@dataclass(frozen=True)
class Scenario:
    name: str
    machine: Machine | None
    job: Callable
    """Takes the rig, and returns the job's process."""
    change: Callable | None = None
    """Takes the rig, and stages the fault or its look-alike. It may return words that the verdict has to hold."""
    verdict: str | tuple[str, ...] | None = None
    """The right case, or all of them; None if the node is healthy."""
    kind: str | None = None
    """`stall`, `risk` or `note`, where only one is right."""
    words: tuple[str, ...] = ()
    """What the verdict has to hold, beside those that the change returns."""
    advice: tuple[str, ...] = ()
    """What its remedy has to hold."""
    function: str = ""
    """The Python function that it has to name. The lesser loaders read none."""
    like: str | None = None
    """The case that a healthy scenario resembles."""
    unchecked: bool = False
    """That case cannot be ruled out, as in a phase."""
    early: bool = False
    """The change is made before stallwatch starts."""
    bouts: int = 1
    """The fault comes this many times, and has to stay one verdict."""
    twin: bool = True
    """False where the machine is healthy only until the change is first made."""
    found: tuple[int, ...] = ()
    """With these, the daemon starts first and has to find the job itself, as one job with these global ranks."""
    script: str = "torch_job.py"
    """The name under which it has to be found."""
    ranks: tuple[int, ...] | None = None
    """The ranks that the verdict has to blame."""
    watch_s: float = 6.0
    """How long a healthy scenario is watched."""
    serves: bool = False
    """The job is a server under `rig.load`. The latency that the verdict says was added has to be the client's."""

    @property
    def cases(self):
        return (self.verdict,) if isinstance(self.verdict, str) else self.verdict or ()


def with_twins(*scenarios):
    """Adds the healthy twin of each fault: the same job on the same machine, and no change."""
    twins = {}
    for one in scenarios:
        if one.cases and one.change and one.twin:
            name = f"{one.name}.twin"
            twin = replace(
                one, name=name, change=None, verdict=None, kind=None, like=one.cases[0], early=False, bouts=1
            )
            twins.setdefault((one.machine, one.job), twin)
    return [*scenarios, *twins.values()]
