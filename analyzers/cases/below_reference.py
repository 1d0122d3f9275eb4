"""Describes a throughput that is under that of a good node. `accept` raises it, from results and not from samples."""

from stallwatch.analyzers.case import Case, Limits, NotApplicable, Outcome, Page
from stallwatch.analyzers.window import Window
from stallwatch.config import Positive, Share


class ReferenceLimits(Limits, frozen=True):
    """Sets how close to the reference a result must be, and which results cannot be compared."""

    min_share: Share = 0.95
    # Repeated runs that scatter more than this neither excuse a gap nor prove one.
    max_noise: Share = 0.2
    # A node whose speedup is above this has run something else, or logs in another unit.
    max_speedup: Positive = 3.0


def judge(window: Window, limits: ReferenceLimits) -> Outcome:
    return NotApplicable()


CASE = Case(
    "below-reference",
    ReferenceLimits,
    judge,
    Page(
        title="The node is slower than a good one",
        raised="By `stallwatch accept` alone: nccl-tests' bus bandwidth at the largest size, fio's bandwidth, or a"
        " training run's steady speed is under 95% of the reference's.",
        quiet="A low average over nccl-tests' small sizes; a slow first step or a lone checkpoint; a gap within the"
        " noise of repeated runs. Unlike runs are refused, as is a node that seems over three times as fast.",
        cost="The gap to the reference. It holds the other verdicts' shares, and says how much they leave unexplained.",
        fix="Fix the causes that the result lists, and the settings that differ from the reference's.",
        proof="real file",
        proof_detail="nccl-tests logs of A100 and H100 nodes, as they are and scaled; real fio and a training-like"
        " loop, with and without a limit. Other frameworks' logs are simulated.",
        incidents=(
            "Equal hardware differed by 8-12%, and validation asks for 95% of the reference"
            " (NVIDIA Technical Blog, Exemplar Cloud, 2026).",
        ),
    ),
    needs_load=False,
    cause=lambda _: "a node slower than the reference",
)
