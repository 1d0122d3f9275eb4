"""Builds the evidence that several cases give alike."""

from collections.abc import Callable

from stallwatch.analyzers.case import fact
from stallwatch.analyzers.loss import Loss, ThreadInterval
from stallwatch.analyzers.queries.jobs import ledger_source
from stallwatch.analyzers.window import Window
from stallwatch.samples import RdmaPort
from stallwatch.schema.verdicts import Evidence

RDMA_FOLDER = "/sys/class/infiniband"


def time_spent(window: Window, loss: Loss, state: str, part_s: Callable[[ThreadInterval], float | None]) -> Evidence:
    """Returns, as evidence, the share of its time that the stalled thread spends in a state."""
    share = loss.mean_share(lambda interval: part_s(interval) or 0.0)
    return fact(f"{loss.thread} {state}", 100 * share, "%", ledger_source(window))


def port_source(port: RdmaPort) -> str:
    return port.source or f"{RDMA_FOLDER}/{port.name.replace(':', '/ports/')}"
