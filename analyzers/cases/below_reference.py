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
        raised="Only `stallwatch accept` raises it, when a result is under 95% of the reference's. It compares the bus"
        " bandwidth of nccl-tests at the largest message size, the bandwidth of fio, or the steady speed of a training"
        " run.",
        quiet="A low average over the small message sizes of nccl-tests does not count. Nor does a slow first step, a"
        " single checkpoint, or a gap that is within the noise of repeated runs."
        "\nRuns with different settings are refused. So is a result over three times as fast as the reference, which"
        " probably measured something else.",
        cost="The gap to the reference. The result shows how much of the gap the other verdicts explain, and how much"
        " is left.",
        fix="Fix the causes that the result lists, and the settings that differ from the reference's.",
        proof="real file",
        proof_detail="Logs of nccl-tests from A100 and H100 nodes, both unchanged and with their figures scaled. Real"
        " runs of fio and of a loop that imitates training, with and without a resource limit. The logs of other"
        " frameworks are simulated.",
        incidents=(
            "Clusters with the same hardware differed by 8-12% in throughput, and validation requires 95% of the"
            " reference (NVIDIA Technical Blog, Exemplar Cloud, 2026).",
        ),
    ),
    needs_load=False,
    cause=lambda _: "a node slower than the reference",
)
